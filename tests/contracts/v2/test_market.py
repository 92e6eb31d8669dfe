import pytest
from msgspec.structs import replace

from contracts.artifact import V2_NAMES
from protocol.ledger import Lapse, Phase
from protocol.money import COIN, PPM
from protocol.v2 import rules as presets
from protocol.v2.deadlines import KeeperCall
from protocol.v2.terms import least_budget_wei
from protocol.votes import Verdict
from tests.contracts.network import ON_BOTH_EVMS, STAKE, refused
from tests.contracts.test_artifacts import EIP_170_BYTES
from tests.contracts.v2.job import (
    BUDGET,
    FLAT_FEE,
    FULL_BONUS,
    PASS,
    PRICE,
    SEAT_FEE,
    SHARE_FEE,
    Job,
)
from tests.contracts.v2.network import RULES, NetworkV2

DAY_S = 86400


def test_the_code_fits_the_size_limit_and_the_binding_reads_the_rules(net):
    assert net.calls.rules == RULES
    for name in V2_NAMES:
        assert 0 < len(net.chain.code(net.calls.addresses[name[3:]])) <= EIP_170_BYTES


@ON_BOTH_EVMS
def test_honest_work_is_paid_and_everyone_collects(net):
    job = Job(net).train().vote(PASS).settle()

    assert job.task.outcome == Verdict.ACCEPTED
    assert job.payments == {
        "fee": 3 * SEAT_FEE,
        "trainer base": PRICE,
        "trainer bonus": FULL_BONUS,
        "trainer bond": job.bond_wei,
        "requester refund": BUDGET - PRICE - FULL_BONUS - 3 * SEAT_FEE,
    }
    for payee, amount_wei in dict(net.owed).items():
        expected = net.chain.balance(payee) + amount_wei
        net.send(payee, net.calls.withdraw())
        assert net.chain.balance(payee) == expected
    assert net.chain.balance(net.market) == 0


def test_five_nodes_can_run_a_task_under_the_devnets_rules(net):
    small = NetworkV2(net.chain, presets.DEVNET_RULES, seats=3)
    job = Job(small).train().vote(PASS).settle()
    assert (job.task.outcome, set(job.holders)) == (Verdict.ACCEPTED, set(small.verifiers))


def test_the_gain_is_that_of_all_the_shares_rows_together(net):
    even = replace(PASS, loss_before=8_000_000, loss_after=8_000_000)
    job = Job(net).train().vote(replace(PASS, loss_before=4_000_000, loss_after=2_900_000), even)
    assert job.check.gain_ppm == 55_000
    assert job.settle().payments["trainer bonus"] == PRICE // 8


def test_a_seat_is_paid_for_the_work_that_its_share_held(net):
    job = Job(net).train().vote(replace(PASS, work_ppm=PPM // 4), PASS).settle()
    assert job.profit(job.holders[0]) == FLAT_FEE + SHARE_FEE // 4


def test_a_share_with_little_work_still_pays_for_holding_the_stake(net):
    job = Job(net, dispute_s=13 * DAY_S).train().vote(replace(PASS, work_ppm=1)).settle()
    assert job.profit(job.holders[0]) == (1000 + 400 + 13 * DAY_S) * RULES.hold_wei_per_s


def test_a_run_that_diverges_is_paid_for_the_steps_that_were_computed(net):
    job = Job(net).train(steps_done=24).vote(PASS).settle()
    assert job.payments["trainer base"] == PRICE // 4


def test_unaudited_work_that_does_not_help_is_not_paid(net):
    job = Job(net, audited=False).train().vote(replace(PASS, loss_after=PASS.loss_before)).settle()
    assert (job.task.outcome, job.profit(job.trainer)) == (Verdict.UNHELPFUL, 0)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"flat_fee_wei": RULES.min_fee_wei - 1}, "fee too low"),
        ({"claim_fee_wei": STAKE // 64}, "fee too high"),
        ({"share_fee_wei": STAKE // 2 + 1, "budget_wei": 2 * STAKE}, "fee too high"),
        ({"check_s": 13 * DAY_S, "share_fee_wei": 1}, "too long for its fee"),
        ({"check_s": 14 * DAY_S}, "bad times"),
        ({"train_s": 90 * DAY_S + 1}, "bad times"),
        ({"jury_s": RULES.min_check_s - 1}, "bad times"),
        ({"dispute_s": RULES.min_dispute_s - 1}, "bad times"),
        ({"seats": 2}, "bad seat count"),
        ({"seats": 17}, "bad seat count"),
        ({"windows": 101}, "bad window count"),
        ({"budget_wei": 3 * SEAT_FEE}, "budget below fees"),
        ({"pool": b"p" * 32}, "too few verifiers"),
    ],
)
def test_unfair_terms_cannot_be_posted(net, changes, reason):
    with refused(reason):
        Job(net, **changes)


def test_the_fees_floor_and_ceiling_follow_the_price_of_gas(net):
    with net.base_fee(FLAT_FEE // RULES.fee_gas + 1), refused("fee too low"):
        Job(net)
    dear = {"flat_fee_wei": 4 * RULES.min_fee_wei + 1}
    with net.base_fee(1), refused("fee too high"):
        Job(net, **dear)
    for base_fee_wei in (2 * RULES.min_fee_wei // RULES.fee_gas, 0):  # 0 as when gas is estimated.
        with net.base_fee(base_fee_wei):
            assert Job(net, **dear).task.phase == Phase.OPEN


def test_the_budget_must_cover_the_price_to_the_wei(net):
    least_wei = least_budget_wei(Job(net).terms, RULES, PRICE)
    Job(net, budget_wei=least_wei).assign()
    with refused("over budget"):
        Job(net, budget_wei=least_wei - 1).assign()


def test_a_trainer_cannot_be_bound_to_a_price_that_it_did_not_name(net):
    job = Job(net).assign(PRICE + COIN // 4)
    with refused("wrong price"):
        job.send(job.trainer, "accept", PRICE, job.bond_wei)


@ON_BOTH_EVMS
def test_declining_backing_out_and_cancelling_cost_nobody_anything(net):
    job = Job(net).assign().send(net.trainer, "decline").assign().lapse()
    job.assign().accept().send(job.trainer, "back_out").send(job.requester, "cancel")
    lapses = [attempt.lapse for attempt in job.task.attempts]
    assert lapses == [Lapse.DECLINED, Lapse.NOT_ACCEPTED, Lapse.WITHDREW]
    assert job.profit(job.requester) == job.profit(job.trainer) == 0


def test_a_task_that_nobody_takes_is_refunded(net):
    job = Job(net).lapse()
    assert (job.task.outcome, job.profit(job.requester)) == (Verdict.EXPIRED, 0)


def test_a_forfeited_bond_is_burned_so_a_challenge_wins_nothing(net):
    job = Job(net).assign().accept().send(net.requester, "challenge").expire()
    assert job.task.attempts[-1].lapse == Lapse.STALLED
    job.send(job.requester, "cancel")
    assert (job.profit(job.requester), job.profit(job.trainer)) == (0, -PRICE)
    assert job.payments["burn"] == PRICE


@ON_BOTH_EVMS
def test_a_late_answer_is_taken_until_the_notice_has_run_out(net):
    job = Job(net).assign().accept().send(net.requester, "challenge").lapse()
    assert job.task.challenge.is_extended
    job.send(job.trainer, "answer").lapse().commit()
    assert job.task.phase == Phase.CHECKING


def test_a_trainer_is_challenged_at_most_seven_times(net):
    job = Job(net).assign().accept()
    for _ in range(7):
        job.send(job.requester, "challenge").send(job.trainer, "answer")
    with refused("too many challenges"):
        job.send(job.requester, "challenge")


def test_a_trainer_that_has_seen_a_sample_cannot_leave_cheaply(net):
    job = Job(net, windows=3).assign().accept().commit_window()
    with refused("too late"):
        job.send(job.trainer, "back_out")
    assert job.expire().profit(job.trainer) == -PRICE - FULL_BONUS


def test_windows_are_committed_once_each_and_before_their_seeds_exist(net):
    job = Job(net, windows=3).assign().accept().commit_window()
    assert job.task.windows[0].block == net.chain.head.block
    with refused("wrong window"):
        job.send(job.trainer, "commit_window", 0, bytes(32))
    job.commit_window()
    with refused("wrong window"):
        job.commit_window()


def test_silent_parties_get_a_notice_before_the_verdict_is_final(net):
    job = Job(net).train().vote(PASS)
    with refused("not yet"):
        job.send(net.outsider, "keep", KeeperCall.ADVANCE_TASK)
    assert job.lapse().task.outcome is None
    assert job.lapse().task.outcome == Verdict.ACCEPTED


def test_a_closed_task_cannot_be_moved_or_posted_again(net):
    job = Job(net).train().vote(PASS).settle()
    for due in KeeperCall:
        with refused("no draw is due" if "DRAW" in due.name else "nothing to advance"):
            job.send(net.outsider, "keep", due)
    with refused("no verdict to dispute"):
        job.waive(job.requester)
    with refused("already posted"):
        job.send(job.requester, "post")


def test_only_the_contracts_can_make_each_others_calls(net):
    job = Job(net).train()
    terms, task, someone = job.terms, job.id, net.outsider
    for reason, *call in [
        ("market only", "Court", "open", task),
        ("market only", "Court", "dispute", terms, task, someone, 0, 1, 0, task),
        ("market only", "Court", "waive", terms, task, someone, 0),
        *(("market only", "Court", name, terms, task) for name in ("resolve", "finalise", "close")),
        ("court only", "Jury", "open", task, 1),
        ("court only", "Jury", "close", terms, task),
        ("court only", "Registry", "draw", (terms.pool, 0, 1, 0, 1, False), []),
        ("court only", "Registry", "discharge", terms.pool, someone, task, 4),
        ("court only", "Registry", "reserve", terms.pool, someone, 1),
        ("court only", "Registry", "release", terms.pool, someone, task, 1, 1, 1),
    ]:
        with refused(reason):
            net.send(someone, net.calls.call(*call))
