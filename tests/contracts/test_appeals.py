"""Who may appeal, and what it pays."""

import pytest

from protocol.v1.deadlines import DeadlineCall, due_calls
from protocol.votes import Verdict
from tests.contracts.ballots import ACCEPT, FORGED, LAZY, UNMEASURED, WITHHELD, at_distance, gaining
from tests.contracts.job import BUDGET, FEE, FULL_BONUS, PRICE, Job, fees
from tests.contracts.network import ON_BOTH_EVMS, POOL, STAKE, refused

TRAINER_PAID = {"trainer base": PRICE, "trainer bonus": FULL_BONUS, "trainer bond": PRICE}
REFUND_BEFORE_FEES = BUDGET - PRICE - FULL_BONUS


@ON_BOTH_EVMS
def test_a_majority_that_rejects_honest_work_is_overturned_and_slashed(net):
    job = Job(net).train().vote(FORGED, FORGED, ACCEPT)
    assert job.judgements == "paid paid lied"
    job.appeal(job.trainer).vote(*[ACCEPT] * 4).advance()
    assert job.task.outcome == Verdict.ACCEPTED
    assert job.payments == {
        **TRAINER_PAID,
        **fees(2, 3, 4, 5, 6),
        "trainer compensation": 8 * FEE + 3 * FEE,
        "burn": 2 * STAKE - 11 * FEE,
        "requester refund": REFUND_BEFORE_FEES - FEE,
    }
    assert [net.calls.stake_wei(POOL, holder) for holder in job.holders[:3]] == [0, 0, STAKE]


def test_a_majority_that_accepts_forged_work_is_overturned_and_slashed(net):
    job = Job(net).train().vote(ACCEPT, ACCEPT, FORGED)
    job.appeal(job.holders[2]).vote(*[FORGED] * 4).advance()
    assert job.task.outcome == Verdict.FORGED
    assert job.payments == {
        **fees(2, 3, 4, 5, 6),
        "seat 2 compensation": 8 * FEE,
        "burn": 2 * STAKE - 11 * FEE,
        "requester compensation": PRICE - FEE + 3 * FEE,
        "requester refund": BUDGET,
    }
    assert job.profit(job.holders[2]) == 5 * FEE


@ON_BOTH_EVMS
def test_a_failed_appeal_pays_the_new_seats_from_the_appellants_bond(net):
    job = Job(net).train().vote(ACCEPT, ACCEPT, ACCEPT)
    job.appeal(job.requester).vote(*[ACCEPT] * 4).advance()
    assert job.payments == {
        **TRAINER_PAID,
        **fees(*range(7)),
        "requester refund": REFUND_BEFORE_FEES - 3 * FEE,
    }


def test_a_liar_that_appeals_loses_its_stake_and_its_bond(net):
    job = Job(net).train().vote(ACCEPT, ACCEPT, FORGED)
    job.appeal(job.holders[2]).vote(*[ACCEPT] * 4).advance()
    assert job.profit(job.holders[2]) == -STAKE - 4 * FEE


def test_two_lazy_seats_cannot_profit_by_outvoting_an_honest_one(net):
    job = Job(net).train().vote(LAZY, LAZY, ACCEPT)
    assert job.judgements == "paid paid unpaid"
    job.appeal(job.holders[2]).vote(*[ACCEPT] * 4).advance()
    assert job.payments == {
        **TRAINER_PAID,
        **fees(2, 3, 4, 5, 6),
        "seat 2 compensation": 8 * FEE,
        "trainer compensation": 3 * FEE,
        "burn": STAKE - 11 * FEE,
        "requester refund": REFUND_BEFORE_FEES - FEE,
    }
    assert [job.profit(holder) for holder in job.holders[:3]] == [-STAKE // 2, -STAKE // 2, 5 * FEE]


def test_a_requester_can_appeal_against_three_lazy_seats(net):
    job = Job(net).train().vote(LAZY, LAZY, LAZY)
    job.appeal(job.requester).vote(*[ACCEPT] * 4).advance()
    assert job.profit(job.requester) == 4 * FEE - PRICE - FULL_BONUS


def test_an_inflated_gain_is_corrected_on_appeal(net):
    honest = gaining(10_000)
    job = Job(net).train().vote(ACCEPT, ACCEPT, honest)
    job.appeal(job.requester).vote(*[honest] * 4).advance()
    assert job.task.quality_ppm == 0
    assert job.judgements.startswith("lazy lazy paid")


def test_seats_that_skip_the_held_out_rows_lose_their_fee_on_appeal(net):
    job = Job(net).train().vote(UNMEASURED, UNMEASURED, ACCEPT)
    job.appeal(job.requester).vote(*[ACCEPT] * 4).advance()
    assert [job.profit(holder) for holder in job.holders[:3]] == [0, 0, FEE]


def test_a_trainer_that_will_not_open_on_appeal_loses_its_bond_which_repays_the_appellant(net):
    job = Job(net).train().vote(ACCEPT, ACCEPT, FORGED)
    job.appeal(job.holders[2]).vote(*[WITHHELD] * 4).advance()
    assert job.task.outcome == Verdict.WITHHELD
    assert job.payments == {
        **fees(2, 3, 4, 5, 6),
        "seat 2 compensation": 4 * FEE,
        "requester compensation": PRICE - 5 * FEE,
        "requester refund": BUDGET,
    }


def test_repaying_an_appellant_never_reaches_into_the_refund(net):
    job = Job(net).train(price_wei=1).vote(ACCEPT, ACCEPT, FORGED)
    job.appeal(job.holders[2]).vote(*[WITHHELD] * 4).advance()
    assert job.payments["seat 2 compensation"] == 2 * FEE
    assert job.profit(job.requester) == 0


def test_a_false_claim_of_withholding_is_overturned_and_forfeits_its_fees(net):
    job = Job(net).train().vote(WITHHELD, WITHHELD, ACCEPT)
    job.appeal(job.trainer).vote(*[ACCEPT] * 4).advance()
    assert job.payments == {
        **TRAINER_PAID,
        **fees(2, 3, 4, 5, 6),
        "trainer compensation": 2 * FEE,
        "requester refund": REFUND_BEFORE_FEES - 3 * FEE,
    }


def test_a_borderline_verdict_is_overturned_without_a_slash(net):
    job = Job(net).train().vote(at_distance(1100), at_distance(1050), at_distance(950))
    job.appeal(job.trainer).vote(*[at_distance(900)] * 4).advance()
    assert job.payments == {
        **TRAINER_PAID,
        **fees(*range(7)),
        "requester refund": REFUND_BEFORE_FEES - 3 * FEE,
    }


@ON_BOTH_EVMS
@pytest.mark.parametrize("why", ["empty pool", "lapsed draw"])
def test_an_appeal_that_cannot_be_heard_is_refunded_and_slashes_nobody(net, why):
    pool = net.small_pool(net.verifiers[:3])
    job = Job(net, pool=pool).train().vote(ACCEPT, ACCEPT, FORGED)
    job.appeal(job.holders[2])
    (job.draw if why == "empty pool" else job.lapse_check)()
    assert job.advance().payments == {
        **TRAINER_PAID,
        **fees(0, 1),
        "seat 2 appeal_bond": 4 * FEE,
        "requester refund": REFUND_BEFORE_FEES - 2 * FEE,
    }


@pytest.mark.parametrize(("excess_wei", "judgement"), [(0, "lied"), (1, "unpaid")])
def test_the_first_round_slashes_only_if_an_appeal_costs_at_most_a_stake(
    net, excess_wei, judgement
):
    job = Job(net, fee_wei=STAKE // 4 + excess_wei, budget_wei=STAKE).train()
    assert job.vote(ACCEPT, ACCEPT, FORGED).judgements == f"paid paid {judgement}"
    job.appeal(job.requester).vote(*[ACCEPT] * 4)
    assert job.judgements.split()[2] == "lied"


@ON_BOTH_EVMS
def test_an_appeal_with_half_its_seats_missing_gets_replacements(net):
    job = Job(net).train().vote(FORGED, FORGED, ACCEPT)
    job.appeal(job.trainer).vote(ACCEPT, ACCEPT).vote(ACCEPT, None)
    job.reveal(3, ACCEPT).reveal(4, ACCEPT).advance()
    assert job.judgements == "lied lied paid paid paid absent absent paid absent"
    assert job.payments["trainer appeal_bond"] == FEE
    assert job.payments["trainer compensation"] == 6 * FEE + 3 * FEE + 3 * STAKE // 10


def test_a_requester_that_is_its_own_trainer_cannot_collect_a_slashed_stake(net):
    job = Job(net).train().vote(FORGED, FORGED, ACCEPT)
    job.appeal(job.trainer).vote(FORGED, FORGED, ACCEPT, ACCEPT).advance()
    ring = [job.requester, job.trainer, *(job.holders[seat] for seat in (0, 1, 3, 4))]
    assert sum(map(job.profit, ring)) == 3 * FEE


def test_only_a_party_or_a_seat_that_voted_and_is_unpaid_has_standing(net):
    job = Job(net).train().vote(ACCEPT, ACCEPT, None).waive(net.requester)
    for appellant in (net.outsider, job.holders[0], job.holders[2], job.requester):
        with refused("no standing"):
            job.appeal(appellant)
    job.appeal(job.trainer)


def test_there_is_one_appeal_and_only_against_a_verdict(net):
    job = Job(net).train()
    with refused("not open to appeal"):
        job.appeal(job.trainer)
    job.vote(FORGED, FORGED, FORGED).appeal(job.trainer)
    with refused("not open to appeal"):
        job.appeal(job.requester)
    job.vote(*[FORGED] * 4)
    with refused("not open to appeal"):
        job.appeal(job.requester)


@ON_BOTH_EVMS
def test_an_appeal_is_taken_until_the_deadline_and_the_task_settles_after(net):
    job = Job(net).train().vote(ACCEPT, ACCEPT, ACCEPT)
    assert job.check.deadline == net.chain.head.time + job.terms.appeal_s
    net.skip_to(job.check.deadline)
    assert due_calls(job.task, net.chain.head) == []
    with refused("not yet"):
        job.advance()
    with net.rewound():
        job.appeal(job.requester)

    net.chain.mine()
    with refused("not open to appeal"):
        job.appeal(job.requester)
    with net.rewound():
        job.advance()
    net.chain.mine()
    assert due_calls(job.task, net.chain.head) == [(DeadlineCall.ADVANCE_TASK, 0)]


@ON_BOTH_EVMS
def test_each_group_has_its_own_appeal(net):
    job = Job(net, groups=2).train().vote(ACCEPT, ACCEPT, ACCEPT)
    job.vote(FORGED, FORGED, ACCEPT, group=1).appeal(job.trainer, group=1)
    job.vote(*[ACCEPT] * 4, group=1).finish()
    assert job.task.outcome == Verdict.ACCEPTED
    assert [len(check.seats) for check in job.task.checks] == [3, 7]
    assert job.profit(job.requester) == -PRICE - FULL_BONUS - 4 * FEE
