"""Whatever the real contracts settle is accepted, and nothing one wei away from it."""

import random

import pytest
from msgspec.structs import replace

from protocol.ledger import CheckPhase, Lapse
from protocol.rules import MAX_BONUS_PPM, MAX_CHALLENGES, MAX_PHASE_S, TRAINERS
from protocol.v1.settlement import fault_in_settlement
from protocol.votes import Verdict
from tests.contracts.ballots import (
    ACCEPT,
    FORGED,
    LAZY,
    MALFORMED,
    UNDECIDED,
    UNMEASURED,
    WITHHELD,
    gaining,
)
from tests.contracts.job import FEE, Job
from tests.contracts.network import RULES, shared_network


@pytest.fixture
def net():
    with shared_network().rewound() as network:
        yield network


def voted(net, *ballots, **terms):
    return Job(net, **terms).train().vote(*ballots)


def appealed(job, by, *ballots):
    return job.appeal(job.holders[by] if isinstance(by, int) else getattr(job, by)).vote(*ballots)


def cancelled(net):
    job = Job(net).assign()
    net.send(job.requester, job.calls.cancel(job.terms))
    return job


def after_failed_trainers(net):
    job = Job(net).assign().lapse().assign().accept().back_out().assign().accept().lapse()
    job.assign().decline().assign().accept().challenge().lapse()
    return job.assign(50).accept().back_out().assign(FEE).accept().back_out()


def in_two_groups(net, *second):
    return voted(net, ACCEPT, ACCEPT, ACCEPT, groups=2).vote(*second, group=1)


SCENARIOS = {
    "accepted": lambda net: voted(net, gaining(33_333), gaining(33_400), gaining(33_500)),
    "diverged": lambda net: Job(net).train(steps_done=37).vote(ACCEPT, ACCEPT, ACCEPT),
    "open recipe": lambda net: voted(
        net, *[gaining(33_333)] * 3, base_steps=7, bonus_ppm=MAX_BONUS_PPM, budget_wei=2000 * FEE
    ),
    "committed under a challenge": lambda net: (
        Job(net).assign().accept().challenge().commit().vote(ACCEPT, ACCEPT, ACCEPT)
    ),
    "held-out rows withheld": lambda net: voted(net, UNMEASURED, UNMEASURED, ACCEPT),
    "one seat skips the quality": lambda net: voted(net, UNMEASURED, ACCEPT, ACCEPT),
    "one lazy seat": lambda net: voted(net, LAZY, ACCEPT, ACCEPT),
    "one absent seat": lambda net: voted(net, None, ACCEPT, ACCEPT),
    "replacements": lambda net: voted(net, None, None, ACCEPT).vote(ACCEPT, ACCEPT),
    "unhelpful": lambda net: voted(net, *[gaining(9_999)] * 3, audited=False),
    "forged": lambda net: voted(net, FORGED, ACCEPT, FORGED),
    "malformed": lambda net: voted(net, MALFORMED, MALFORMED, WITHHELD),
    "withheld": lambda net: voted(net, WITHHELD, FORGED, ACCEPT),
    "undecided": lambda net: voted(net, UNDECIDED, None, ACCEPT),
    "undrawn": lambda net: Job(net).train().lapse_check(),
    "expired": lambda net: Job(net),
    "cancelled": cancelled,
    "failed trainers": lambda net: after_failed_trainers(net).train().vote(ACCEPT, ACCEPT, ACCEPT),
    "two groups accept": lambda net: in_two_groups(net, ACCEPT, None, ACCEPT),
    "one group of two rejects": lambda net: in_two_groups(net, FORGED, FORGED, FORGED),
    "rejection overturned": lambda net: appealed(
        voted(net, FORGED, FORGED, ACCEPT), "trainer", *[ACCEPT] * 4
    ),
    "acceptance overturned": lambda net: appealed(
        voted(net, ACCEPT, ACCEPT, FORGED), 2, *[FORGED] * 4
    ),
    "overturned with nobody slashed": lambda net: appealed(
        voted(net, UNDECIDED, UNDECIDED, FORGED), 2, *[FORGED] * 4
    ),
    "lazy seats caught": lambda net: appealed(voted(net, LAZY, LAZY, ACCEPT), 2, *[ACCEPT] * 4),
    "appeal lost": lambda net: appealed(
        voted(net, ACCEPT, ACCEPT, ACCEPT), "requester", *[ACCEPT] * 4
    ),
}


def with_one_wei_moved(task):
    """Between each two neighbouring payments, so that the money still adds up."""
    for at in range(len(task.payments) - 1):
        first, second = task.payments[at : at + 2]
        moved = (
            replace(first, amount_wei=first.amount_wei - 1),
            replace(second, amount_wei=second.amount_wei + 1),
        )
        yield replace(task, payments=task.payments[:at] + moved + task.payments[at + 2 :])


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_only_the_contracts_own_payments_are_possible(net, scenario):
    task = SCENARIOS[scenario](net).finish().task
    assert fault_in_settlement(task, net.rules) is None
    for changed in with_one_wei_moved(task):
        assert fault_in_settlement(changed, net.rules) is not None


@pytest.mark.parametrize(
    ("lapse", "actions", "least_s"),
    [
        (Lapse.DECLINED, [Job.decline], 0),
        (Lapse.NOT_ACCEPTED, [Job.lapse], RULES.accept_s + 1),
        (Lapse.WITHDREW, [Job.accept, Job.back_out], 0),
        (Lapse.TIMED_OUT, [Job.accept, Job.lapse], 5001),
        (Lapse.STALLED, [Job.accept, Job.challenge, Job.lapse], RULES.accept_s + 1),
    ],
    ids=lambda value: value.name if isinstance(value, Lapse) else "",
)
def test_an_attempt_cannot_be_edited_into_one_that_could_not_happen(net, lapse, actions, least_s):
    job = Job(net).assign().decline().assign()
    for action in actions:
        action(job)
    task = job.finish().task
    first, second = task.attempts
    assert second.lapse == lapse

    def fault(**changes):
        return fault_in_settlement(
            replace(task, attempts=(first, replace(second, **changes))), net.rules
        )

    assert fault(time=first.time + least_s) is None
    assert "earlier attempt" in fault(time=first.time + least_s - 1)
    assert "closed before" in fault(time=task.closed_at + 1)
    assert "earlier attempt" in fault(trainer=job.requester)
    for other in Lapse:
        if other.was_bonded != lapse.was_bonded or (other != lapse == Lapse.WITHDREW):
            assert fault(lapse=other) is not None


def test_a_trainer_cannot_have_stalled_where_no_challenge_was_possible(net):
    task = Job(net, train_s=RULES.accept_s).assign().accept().lapse().finish().task
    stalled = replace(task.attempts[0], lapse=Lapse.STALLED)
    assert "earlier attempt" in fault_in_settlement(replace(task, attempts=(stalled,)), net.rules)


def test_the_record_of_training_stops_at_its_limits(net):
    job = Job(net).assign().decline().assign().accept()
    bonded_at = net.chain.head.time
    task = job.challenge().commit().vote(ACCEPT, ACCEPT, ACCEPT).finish().task
    (declined,), committed_at = task.attempts, bonded_at + task.trained_s
    ended = [(replace(declined, time=bonded_at + late_s),) for late_s in (0, 1)]
    for field, limit, beyond, fault in [
        ("challenges", 1, 0, "challenges"),
        ("challenges", MAX_CHALLENGES, MAX_CHALLENGES + 1, "challenges"),
        ("trained_s", task.deadline - bonded_at, task.deadline - bonded_at + 1, "does not fit"),
        ("closed_at", committed_at, committed_at - 1, "does not fit"),
        ("attempts", *ended, "does not fit"),
    ]:
        assert fault_in_settlement(replace(task, **{field: limit}), net.rules) is None
        assert fault in fault_in_settlement(replace(task, **{field: beyond}), net.rules)


@pytest.mark.parametrize("field", ["challenges", "cut_s", "trained_s"])
def test_a_task_with_no_result_has_no_record_of_training(net, field):
    task = replace(cancelled(net).task, **{field: 1})
    assert "record of training" in fault_in_settlement(task, net.rules)


def test_a_cancelled_task_cannot_be_called_expired(net):
    task = replace(cancelled(net).task, outcome=Verdict.EXPIRED)
    assert "before its time" in fault_in_settlement(task, net.rules)


@pytest.mark.parametrize(
    ("field", "limit", "beyond"),
    [
        ("steps", 2**24 - 1, 2**24),
        ("base_steps", 1, 0),
        ("base_steps", 100, 101),
        ("bonus_ppm", MAX_BONUS_PPM, MAX_BONUS_PPM + 1),
        ("train_s", MAX_PHASE_S, MAX_PHASE_S + 1),
        ("check_s", RULES.min_check_s, RULES.min_check_s - 1),
        ("appeal_s", RULES.min_appeal_s, RULES.min_appeal_s - 1),
        ("pool", (1).to_bytes(32), TRAINERS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_terms_that_the_market_refuses_are_impossible(net, field, limit, beyond):
    task = Job(net).finish().task
    fits, does_not = (
        replace(task, terms=replace(task.terms, **{field: value})) for value in (limit, beyond)
    )
    assert fault_in_settlement(fits, net.rules) is None
    assert "could not have been posted" in fault_in_settlement(does_not, net.rules)


@pytest.mark.parametrize("tasks", [6, pytest.param(200, marks=pytest.mark.full)])
def test_random_votes_and_appeals_settle_as_the_rules_expect(tasks):
    choices = [ACCEPT, FORGED, LAZY, MALFORMED, UNDECIDED, UNMEASURED, WITHHELD, gaining(9), None]
    chance = random.Random(1)

    def vote(job):
        while job.check.phase == CheckPhase.DRAWING:
            usual = chance.choice(choices)
            wanted = job.net.read("Court", "check_of", job.id, 0).pending
            job.vote(*(chance.choice([usual, chance.choice(choices)]) for _ in range(wanted)))
        if not job.check.is_decided:  # A seat that committed before its replacements never reveals.
            job.lapse_check()

    for _ in range(tasks):
        with shared_network().rewound() as net:
            job = Job(net, audited=chance.random() < 0.7).train(chance.choice([1, 50 * FEE]))
            vote(job)
            if chance.random() < 0.7:
                vote(job.appeal(chance.choice([job.requester, job.trainer])))
            assert fault_in_settlement(job.finish().task, net.rules) is None
