"""Who is paid what, to the wei, when nobody appeals."""

import pytest
from msgspec.structs import replace

from protocol.ledger import Attempt, Lapse, Phase
from protocol.pay import quality_ppm
from protocol.rules import MAX_BONUS_PPM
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
from tests.contracts.job import BUDGET, FEE, FULL_BONUS, PRICE, Job, fees
from tests.contracts.network import NOBODY, ON_BOTH_EVMS, POOL, STAKE, refused


def accepted(base_wei=PRICE, bonus_wei=FULL_BONUS, paid_seats=(0, 1, 2)):
    payments = {
        "trainer base": base_wei,
        "trainer bonus": bonus_wei,
        "trainer bond": PRICE,
        **fees(*paid_seats),
        "requester refund": BUDGET - base_wei - bonus_wei - len(paid_seats) * FEE,
    }
    return {name: amount for name, amount in payments.items() if amount}


@pytest.mark.parametrize(
    ("ballot", "quality", "bonus_wei"),
    [
        (replace(ACCEPT, loss_after=2**32 - 1), 0, 0),
        (gaining(10_000), 0, 0),
        (gaining(10_001), 11, 2_750_000_000_000),
        (gaining(55_000), 500_000, PRICE // 8),
        (gaining(100_000), 1_000_000, FULL_BONUS),
        (gaining(100_001), 1_000_000, FULL_BONUS),
        (UNMEASURED, 1_000_000, FULL_BONUS),
    ],
    ids=["worse", "minimum", "above minimum", "half", "target", "above target", "rows withheld"],
)
def test_accepted_work_earns_the_base_and_a_bonus_by_quality(net, ballot, quality, bonus_wei):
    job = Job(net).train().vote(ballot, ballot, ballot).finish()
    assert job.task.outcome == Verdict.ACCEPTED
    assert job.task.quality_ppm == quality == quality_ppm(job.terms, ballot.gain_ppm)
    assert job.payments == accepted(bonus_wei=bonus_wei)


def test_the_median_gain_sets_the_quality(net):
    job = Job(net).train().vote(gaining(55_200), gaining(54_900), gaining(55_000)).finish()
    assert job.payments == accepted(bonus_wei=PRICE // 8)


@ON_BOTH_EVMS
@pytest.mark.parametrize("ballot", [WITHHELD, MALFORMED, FORGED], ids=lambda b: b.verdict.name)
def test_a_rejection_refunds_the_requester_in_full_and_costs_the_bond(net, ballot):
    job = Job(net).train().vote(ballot, ballot, ballot).finish()
    assert job.task.outcome == ballot.verdict
    assert job.payments == {
        **fees(0, 1, 2),
        "requester compensation": PRICE - 3 * FEE,
        "requester refund": BUDGET,
    }


def test_the_bond_of_a_cheap_task_still_covers_the_fees(net):
    job = Job(net).train(price_wei=1).vote(FORGED, FORGED, FORGED).finish()
    assert job.payments == {**fees(0, 1, 2), "requester refund": BUDGET}
    assert job.profit(job.trainer) == -3 * FEE


def test_with_no_audit_a_low_gain_is_unpaid_and_unslashed(net):
    job = Job(net, audited=False).train().vote(*[gaining(9_999)] * 3).finish()
    assert job.task.outcome == Verdict.UNHELPFUL
    assert job.payments == accepted(base_wei=0, bonus_wei=0)


def test_with_no_audit_the_minimum_gain_earns_the_base(net):
    job = Job(net, audited=False).train().vote(*[gaining(10_000)] * 3).finish()
    assert job.payments == accepted(bonus_wei=0)


@pytest.mark.parametrize(("steps_done", "percent"), [(0, 1), (41, 42), (99, 100)])
def test_a_diverged_run_is_paid_up_to_the_step_that_diverged(net, steps_done, percent):
    job = Job(net).train(steps_done=steps_done).vote(ACCEPT, ACCEPT, ACCEPT).finish()
    base_wei = PRICE * percent // 100
    assert job.payments == accepted(base_wei, base_wei // 4)


@pytest.mark.parametrize(("steps_done", "fortieths"), [(38, 39), (39, 40), (40, 40), (100, 40)])
def test_the_base_pays_for_the_base_steps_and_no_more(net, steps_done, fortieths):
    job = Job(net, base_steps=40).train(steps_done=steps_done).vote(ACCEPT, ACCEPT, ACCEPT).finish()
    base_wei = PRICE * fortieths // 40
    assert job.payments == accepted(base_wei, base_wei // 4)


@pytest.mark.parametrize(("gain_ppm", "times"), [(10_000, 0), (55_000, 10), (100_000, 20)])
def test_the_largest_bonus_is_twenty_times_the_base(net, gain_ppm, times):
    job = Job(net, bonus_ppm=MAX_BONUS_PPM, budget_wei=22 * PRICE).train()
    job.vote(*[gaining(gain_ppm)] * 3).finish()
    assert job.profit(job.trainer) == (1 + times) * PRICE


@ON_BOTH_EVMS
def test_backing_out_burns_a_fee_from_each_side(net):
    job = Job(net).assign().accept().back_out()
    assert job.task.attempts == (Attempt(job.trainer, Lapse.WITHDREW, net.chain.head.time),)
    assert job.task.escrow_wei == BUDGET - PRICE // 100
    assert job.finish().payments == {
        "trainer bond": PRICE - PRICE // 100,
        "burn": 2 * (PRICE // 100),
        "requester refund": BUDGET - PRICE // 100,
    }
    assert job.task.escrow_wei == 0


def test_a_task_that_nobody_takes_expires(net):
    job = Job(net).lapse()
    assert (job.task.outcome, job.task.closed_at) == (Verdict.EXPIRED, net.chain.head.time)
    assert job.payments == {"requester refund": BUDGET}


def test_an_assignment_that_is_not_accepted_costs_nobody_anything(net):
    job = Job(net).assign().lapse()
    assert job.task.phase == Phase.OPEN
    assert job.task.attempts == (Attempt(job.trainer, Lapse.NOT_ACCEPTED, net.chain.head.time),)
    assert job.payments == {}


@ON_BOTH_EVMS
def test_a_declined_task_is_on_offer_again_at_once_and_for_nothing(net):
    job, now = Job(net).assign().decline(), net.chain.head.time
    assert (job.task.phase, job.task.deadline) == (Phase.OPEN, now + net.rules.open_s)
    assert job.task.attempts == (Attempt(job.trainer, Lapse.DECLINED, now),)
    assert job.payments == {}
    with refused("trainer only"):
        job.decline()


def test_a_trainer_that_times_out_loses_its_bond_and_another_can_finish(net):
    job = Job(net).assign().accept().lapse()
    assert job.task.attempts == (Attempt(job.trainer, Lapse.TIMED_OUT, net.chain.head.time),)
    job.trainer = net.seated_trainer("second trainer")
    job.train().vote(ACCEPT, ACCEPT, ACCEPT).finish()
    assert job.payments == accepted() | {"requester compensation": PRICE}


@ON_BOTH_EVMS
def test_a_lapsed_draw_costs_the_bond_and_burns_the_fees(net):
    job = Job(net).train().lapse_check().advance()
    assert job.task.outcome == Verdict.UNDRAWN
    assert job.payments == {
        "burn": 3 * FEE,
        "requester compensation": PRICE - 3 * FEE,
        "requester refund": BUDGET,
    }


def test_one_no_show_is_not_replaced_and_pays_the_trainer(net):
    job = Job(net).train().vote(ACCEPT, None, ACCEPT).finish()
    assert job.judgements == "paid absent paid"
    assert job.payments == accepted(paid_seats=(0, 2)) | {"trainer compensation": STAKE // 10}
    assert net.calls.stake_wei(POOL, job.holders[1]) == STAKE - STAKE // 10


@ON_BOTH_EVMS
def test_two_no_shows_are_replaced_before_anything_is_revealed(net):
    job = Job(net).train().vote(ACCEPT, None, None)
    with refused("not taking reveals"):
        job.reveal(0, ACCEPT)
    job.vote(ACCEPT, ACCEPT).reveal(0, ACCEPT).finish()
    assert job.judgements == "paid absent absent paid paid"
    assert job.payments == accepted(paid_seats=(0, 3, 4)) | {"trainer compensation": STAKE // 5}


def test_with_no_quorum_after_replacements_both_parties_get_their_money_back(net):
    job = Job(net).train().vote(None, None, None).vote(None, ACCEPT, None).finish()
    assert job.task.outcome == Verdict.UNDECIDED
    assert job.judgements == "absent absent absent absent unpaid absent"
    assert job.payments == {
        "trainer bond": PRICE,
        "trainer compensation": STAKE // 2,
        "requester refund": BUDGET,
    }


def test_a_lapsed_draw_of_replacements_is_not_held_against_the_trainer(net):
    job = Job(net).train().vote(None, None, None).lapse_check().finish()
    assert job.task.outcome == Verdict.UNDECIDED
    assert job.profit(job.trainer) == 3 * STAKE // 10


def test_a_commit_that_is_never_revealed_counts_as_absence(net):
    job = Job(net).train().draw()
    for seat in range(3):
        job.commit_vote(seat, ACCEPT)
    job.reveal(0, ACCEPT).reveal(2, ACCEPT).finish()
    assert job.payments == accepted(paid_seats=(0, 2)) | {"trainer compensation": STAKE // 10}


def test_a_copied_commitment_cannot_be_opened_with_the_copied_reveal(net):
    job = Job(net).train().draw().commit_vote(0, ACCEPT).commit_vote(1, ACCEPT)
    job.commit_vote(2, ACCEPT, commitment=job.commitment(0, ACCEPT))
    job.reveal(0, ACCEPT).reveal(1, ACCEPT)
    with refused("not what you committed"):
        job.reveal(2, ACCEPT)
    assert job.finish().profit(job.holders[2]) == -STAKE // 10


def test_a_seat_cannot_switch_to_a_reveal_that_it_has_seen(net):
    job = Job(net).train().draw().commit_vote(0, ACCEPT).commit_vote(1, ACCEPT)
    job.commit_vote(2, LAZY).reveal(0, ACCEPT).reveal(1, ACCEPT)
    with refused("not what you committed"):
        job.reveal(2, ACCEPT)
    assert job.finish().profit(job.holders[2]) == -STAKE // 10


def test_a_made_up_witness_earns_nothing(net):
    job = Job(net).train().vote(ACCEPT, LAZY, ACCEPT).finish()
    assert job.payments == accepted(paid_seats=(0, 2))


def test_witnesses_that_all_disagree_pay_the_trainer_and_no_seat(net):
    job = Job(net).train().vote(ACCEPT, LAZY, replace(ACCEPT, witness=1)).finish()
    assert job.payments == accepted(paid_seats=())


def test_a_split_vote_returns_everything(net):
    job = Job(net).train().vote(ACCEPT, FORGED, UNDECIDED).finish()
    assert job.task.outcome == Verdict.UNDECIDED
    assert job.payments == {"trainer bond": PRICE, "requester refund": BUDGET}


@ON_BOTH_EVMS
def test_an_outvoted_liar_loses_its_stake_and_most_of_it_is_burned(net):
    job = Job(net).train().vote(ACCEPT, ACCEPT, FORGED)
    assert net.calls.stake_wei(POOL, job.holders[2]) == STAKE
    assert job.finish().payments == accepted(paid_seats=(0, 1)) | {
        "trainer compensation": 3 * FEE,
        "burn": STAKE - 3 * FEE,
    }
    assert net.calls.stake_wei(POOL, job.holders[2]) == 0


def test_a_pool_shrunk_to_two_still_decides(net):
    pool = net.small_pool(net.verifiers[:3])
    job = Job(net, pool=pool)
    net.send(net.verifiers[0], net.calls.leave(pool))
    job.train().vote(ACCEPT, ACCEPT).finish()
    assert job.payments == accepted(paid_seats=(0, 1))


@pytest.mark.parametrize("left", [0, 1])
def test_a_pool_shrunk_below_a_quorum_returns_everything(net, left):
    pool = net.small_pool(net.verifiers[:3])
    job = Job(net, pool=pool)
    for holder in net.verifiers[left:3]:
        net.send(holder, net.calls.leave(pool))
    job.train().vote(*[ACCEPT] * left).finish()
    assert job.task.outcome == Verdict.UNDECIDED
    assert job.payments == {"trainer bond": PRICE, "requester refund": BUDGET}


def full_audit(net, *ballots):
    job = Job(net, groups=len(ballots)).train()
    for group, ballot in enumerate(ballots):
        job.vote(ballot, ballot, ballot, group=group)
    return job.finish()


def test_every_group_of_a_full_audit_is_paid_and_the_first_sets_the_quality(net):
    job = full_audit(net, gaining(55_000), UNMEASURED, UNMEASURED)
    assert job.profit(job.trainer) == PRICE + PRICE // 8
    assert job.profit(job.requester) == -PRICE - PRICE // 8 - 9 * FEE
    holders = [seat.holder for check in job.task.checks for seat in check.seats]
    assert [job.profit(holder) for holder in holders] == [holders.count(h) * FEE for h in holders]
    assert len({check.seed for check in job.task.checks}) == 3


def test_one_group_that_finds_a_forgery_rejects_the_task(net):
    job = full_audit(net, ACCEPT, FORGED, UNDECIDED)
    assert job.task.outcome == Verdict.FORGED
    assert job.profit(job.trainer) == -PRICE
    assert job.profit(job.requester) == PRICE - 6 * FEE


def test_one_undecided_group_leaves_the_task_undecided(net):
    job = full_audit(net, ACCEPT, UNDECIDED)
    assert job.task.outcome == Verdict.UNDECIDED
    assert (job.profit(job.trainer), job.profit(job.requester)) == (0, -3 * FEE)


@ON_BOTH_EVMS
def test_each_payee_withdraws_what_it_is_owed_once(net):
    job = Job(net).train().vote(ACCEPT, ACCEPT, FORGED).finish()
    for payee in (job.requester, job.trainer, *job.holders[:2]):
        expected = net.chain.balance(payee) + net.owed[payee]
        net.send(payee, net.calls.withdraw())
        assert net.chain.balance(payee) == expected
        with refused("nothing owed"):
            net.send(payee, net.calls.withdraw())
    assert net.chain.balance(net.market) == net.read("Market", "owed", NOBODY) == STAKE - 3 * FEE
