import pytest
from msgspec.structs import replace

from protocol.ledger import Check, CheckPhase, Phase, Seat, Task
from protocol.messages import Item, Want
from protocol.pay import MIN_GAIN_PPM
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF
from protocol.v1.access import forfeited_held_out_rows, is_entitled
from protocol.v1.pay import fair_terms
from protocol.votes import Ballot, Verdict
from tests.protocol.samples import SPEC

PEOPLE = ("requester", "trainer", "first", "second", "stranger")
TERMS = fair_terms(SPEC, DEVNET_TARIFF, DEVNET_RULES, "requester", 1, recheck=False)
ACCEPTED, FORGED = Verdict.ACCEPTED, Verdict.FORGED


def task_in(phase, *checks, outcome=None, audited=True):
    """Its two groups each have one seat, held by "first" and "second"."""
    checks = tuple(
        replace(check, seats=(replace(check.seats[0], holder=holder),))
        for check, holder in zip(checks, ("first", "second"), strict=False)
    )
    trainer = None if phase == Phase.OPEN else "trainer"
    terms = replace(TERMS, audited=audited)
    return Task(bytes(32), terms, 1, phase, trainer=trainer, checks=checks, outcome=outcome)


def check(phase=CheckPhase.DECIDED, verdict=ACCEPTED, gain_ppm=0):
    ballot = verdict and Ballot(verdict, 0, 0, 10**6, 10**6 - gain_ppm)
    return Check(phase, 0, 0, (Seat("", False, ballot=ballot),), verdict=verdict)


def entitled(task):
    """Who may have each file, other than the announcement."""
    wants = {item.value: Want(task.id, item) for item in Item if item != Item.ANNOUNCEMENT}
    wants["second opening"] = Want(task.id, Item.OPENING, 1)
    found = {
        name: " ".join(who for who in PEOPLE if is_entitled(task, who, want))
        for name, want in wants.items()
    }
    return {name: people for name, people in found.items() if people}


VOTING = check(CheckPhase.COMMITTING, None)
SEATS = {
    "held-out rows": "first",
    "start adapter": "first second",
    "adapter": "first second",
    "opening": "first",
    "second opening": "second",
}
REPORTS = {"report": "requester trainer"}


@pytest.mark.parametrize("phase", Phase)
def test_anyone_may_have_the_announcement(phase):
    assert is_entitled(task_in(phase), "stranger", Want(bytes(32), Item.ANNOUNCEMENT))


@pytest.mark.parametrize("phase", [Phase.OPEN, Phase.ASSIGNED])
def test_nothing_is_served_before_the_bond_is_locked(phase):
    assert entitled(task_in(phase)) == {}


def test_a_bonded_trainer_gets_the_training_rows_and_never_the_held_out_ones():
    expected = {"training rows": "trainer", "start adapter": "trainer"}
    assert entitled(task_in(Phase.TRAINING)) == expected


@pytest.mark.parametrize("first", [VOTING, check()], ids=["no verdict", "one verdict of two"])
def test_while_any_group_votes_only_seats_are_served_and_each_its_own_opening(first):
    assert entitled(task_in(Phase.CHECKING, first, VOTING)) == SEATS


def test_an_appeal_suspends_the_requesters_access():
    assert entitled(task_in(Phase.CHECKING, check(), check(CheckPhase.COMMITTING))) == SEATS


def test_once_every_group_accepts_the_requester_may_repeat_the_checks():
    payable = {
        name: f"requester {SEATS[name]}" for name in ("adapter", "opening", "second opening")
    }
    payable["step roots"] = "requester"
    assert entitled(task_in(Phase.CHECKING, check(), check())) == SEATS | REPORTS | payable


@pytest.mark.parametrize("verdict", [FORGED, Verdict.UNDECIDED, Verdict.WITHHELD])
def test_a_requester_that_is_to_be_refunded_gets_no_adapter(verdict):
    checks = (check(), check(verdict=verdict))
    assert entitled(task_in(Phase.CHECKING, *checks)) == SEATS | REPORTS
    assert entitled(task_in(Phase.CLOSED, *checks, outcome=verdict)) == REPORTS


def test_after_settlement_only_the_parties_are_served():
    payable = dict.fromkeys(("adapter", "opening", "second opening", "step roots"), "requester")
    assert entitled(task_in(Phase.CLOSED, check(), check(), outcome=ACCEPTED)) == REPORTS | payable


def test_an_unaudited_adapter_that_will_go_unpaid_is_not_served_before_settlement_either():
    def adapter_goes_to(gain_ppm):
        return entitled(task_in(Phase.CHECKING, check(gain_ppm=gain_ppm), audited=False))["adapter"]

    assert adapter_goes_to(MIN_GAIN_PPM) == "requester first"
    assert adapter_goes_to(MIN_GAIN_PPM - 1) == "first"


def test_an_unhelpful_adapter_is_not_served():
    task = task_in(Phase.CLOSED, check(), outcome=Verdict.UNHELPFUL, audited=False)
    assert entitled(task) == REPORTS


def test_a_cancelled_task_serves_nothing():
    assert entitled(task_in(Phase.CLOSED, outcome=Verdict.CANCELLED)) == {}


UNMEASURED, WITHHELD = Ballot(ACCEPTED, 0), Ballot(Verdict.WITHHELD, 0)
HELPFUL, USELESS = (Ballot(ACCEPTED, 0, 0, 10**6, after) for after in (10**5, 10**6))


def unaudited(*ballots, phase=CheckPhase.DECIDED):
    seats = tuple(Seat("", False, ballot=ballot) for ballot in ballots)
    checks = (Check(phase, 0, 0, seats, verdict=ACCEPTED),)
    return replace(task_in(Phase.CHECKING, audited=False), checks=checks)


@pytest.mark.parametrize(
    ("task", "is_served"),
    [
        (unaudited(UNMEASURED, UNMEASURED, UNMEASURED), False),
        (unaudited(UNMEASURED, UNMEASURED, USELESS), False),
        (unaudited(UNMEASURED, UNMEASURED, HELPFUL), True),
        (unaudited(UNMEASURED, UNMEASURED, phase=CheckPhase.FINAL), True),
        (replace(unaudited(UNMEASURED, UNMEASURED), waived=("requester",)), True),
        (replace(unaudited(UNMEASURED, UNMEASURED), waived=("trainer",)), False),
        (replace(unaudited(UNMEASURED, UNMEASURED), outcome=ACCEPTED), True),
    ],
)
def test_an_unaudited_adapter_is_not_served_while_an_appeal_could_void_its_pay(task, is_served):
    assert is_entitled(task, "requester", Want(task.id, Item.ADAPTER)) == is_served


@pytest.mark.parametrize("third", [UNMEASURED, USELESS, WITHHELD])
def test_two_seats_cannot_make_an_appeal_ignore_the_held_out_rows(third):
    task = unaudited(UNMEASURED, UNMEASURED, third)
    assert forfeited_held_out_rows(task) == (third == UNMEASURED)
