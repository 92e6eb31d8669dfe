import pytest
from msgspec.structs import replace

from protocol.ledger import Check, CheckPhase, Commitment, Phase, Seat, Task
from protocol.money import COIN
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF
from protocol.v1 import pay as pay_v1
from protocol.v1.objections import objection
from protocol.votes import Ballot, Judgement, Verdict
from tests.protocol.samples import SEED, SPEC

TERMS = pay_v1.fair_terms(SPEC, DEVNET_TARIFF, DEVNET_RULES, "requester", 1, recheck=False)
BOND = pay_v1.appeal_bond_wei(TERMS, DEVNET_RULES)
HELPFUL, USELESS = (Ballot(Verdict.ACCEPTED, 0, 0, 10**6, after) for after in (10**5, 10**6))
UNMEASURED, WITHHELD = Ballot(Verdict.ACCEPTED, 0), Ballot(Verdict.WITHHELD, 0)


def check(*ballots, judgement=Judgement.UNPAID, appellant=None):
    seats = tuple(Seat("", False, True, ballot, judgement) for ballot in ballots)
    return Check(CheckPhase.DECIDED, 0, 0, seats, verdict=Verdict.ACCEPTED, appellant=appellant)


def objects(*checks, room_wei=BOND, price_wei=COIN, audited=True):
    """Whether the requester appeals each group, with so much of its budget to spare."""
    terms = replace(TERMS, groups=len(checks), audited=audited)
    terms = replace(terms, budget_wei=pay_v1.most_wei(terms, DEVNET_RULES, price_wei) + room_wei)
    task = Task(SEED, terms, 1, Phase.CHECKING, price_wei=price_wei, checks=checks)
    task = replace(task, commitment=Commitment(SEED, SEED, SPEC.steps))
    return [objection(task, group, DEVNET_RULES) is not None for group in range(len(checks))]


@pytest.mark.parametrize(
    ("votes", "is_appealed"),
    [
        (check(HELPFUL, HELPFUL, HELPFUL), False),
        (check(HELPFUL, HELPFUL, None), False),
        (check(HELPFUL, HELPFUL, Ballot(Verdict.UNDECIDED, 0)), False),
        (check(HELPFUL, HELPFUL, WITHHELD), True),
        (check(HELPFUL, HELPFUL, Ballot(Verdict.FORGED, 0)), True),
        (check(HELPFUL, HELPFUL, Ballot(Verdict.FORGED, 0), judgement=Judgement.LIED), False),
        (check(UNMEASURED, UNMEASURED, USELESS), True),
        (check(UNMEASURED, UNMEASURED, HELPFUL), False),
        (check(UNMEASURED, UNMEASURED, UNMEASURED), False),
    ],
)
def test_which_votes_are_worth_an_appeal(votes, is_appealed):
    assert objects(votes) == [is_appealed]


def test_a_bonus_is_appealed_only_if_it_is_more_than_the_appeal_costs():
    votes = check(UNMEASURED, UNMEASURED, USELESS)
    assert objects(votes, price_wei=4 * BOND) == [False]
    assert objects(votes, price_wei=4 * BOND + 4) == [True]
    assert objects(votes, price_wei=BOND, audited=False) == [True]  # All of the pay is at stake.


def test_appeals_stay_within_the_budget():
    doubted = check(HELPFUL, HELPFUL, WITHHELD)
    assert objects(doubted, room_wei=BOND - 1) == [False]
    assert objects(doubted, doubted, doubted, room_wei=2 * BOND) == [True, True, False]
    assert objects(doubted, replace(doubted, appellant="requester"))[0] is False
    assert objects(replace(doubted, appellant="a seat"), doubted)[1] is True
