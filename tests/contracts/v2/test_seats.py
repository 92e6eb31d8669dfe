import pytest
from msgspec.structs import replace

from protocol.rules import TRAINERS
from protocol.v2.deadlines import KeeperCall
from protocol.v2.state import CourtPhase
from protocol.v2.votes import ClaimKind, SeatFault, ballot_commitment
from protocol.votes import Verdict
from tests.contracts.network import ENTRY, ON_BOTH_EVMS, POOL, STAKE, Network, refused
from tests.contracts.v2.job import ABSENT, ABSTAINS, PASS, PRICE, SALT, SEAT_FEE, Job
from tests.contracts.v2.network import RULES, NetworkV2


def test_each_share_has_its_own_seat_and_no_party_is_drawn(net):
    pool = net.small_pool([net.requester, net.trainer, *net.verifiers[:3]])
    assert sorted(Job(net, pool=pool).train().holders) == sorted(net.verifiers[:3])


def test_a_pool_smaller_than_the_group_shares_the_work_evenly(net):
    job = Job(net, pool=net.small_pool(net.verifiers[:4]), seats=16).train()
    assert sorted(job.holders) == sorted(net.verifiers[:4] * 4)
    assert job.vote(PASS).settle().profit(net.verifiers[0]) == 4 * SEAT_FEE


def test_seats_that_join_after_the_freeze_are_never_drawn(net):
    pool = net.small_pool(net.verifiers[:3])
    for late in net.verifiers[3:6]:
        net.join(late, pool)
    job = Job(net, pool=pool, seats=9).assign().accept()
    for later in net.verifiers[6:]:
        net.join(later, pool)
    net.wait_for_seats()
    assert set(job.commit().keep().holders) == set(net.verifiers[:3])


def test_a_stake_that_was_taken_out_and_put_back_is_not_drawn(net):
    pool, mover = net.small_pool(net.verifiers[:4]), net.verifiers[0]
    job = Job(net, pool=pool, seats=8).assign().accept()
    net.send(mover, net.calls.leave(pool))
    net.chain.mine(1, RULES.unbond_s)
    net.send(mover, net.calls.unstake(pool))
    net.join(mover, pool)
    assert set(job.commit().keep().holders) == set(net.verifiers[1:4])


def test_leaving_or_joining_once_the_seed_is_known_does_not_change_the_draw(net):
    away = net.verifiers[0]
    net.send(away, net.calls.leave(POOL))
    job = Job(net, seats=8).assign().accept().commit()
    net.chain.mine()
    with net.rewound():
        order = job.keep().holders
    for holder in order[:2]:
        net.send(holder, net.calls.leave(POOL))
    net.rejoin(order[0])
    net.rejoin(away)
    assert job.keep().holders == order
    assert away not in order


def test_a_seed_is_not_used_once_a_seat_that_knew_it_could_have_unstaked(net):
    job = Job(net).assign().accept().commit()
    net.chain.mine(1, RULES.unbond_s)
    assert job.keep().holders == [None] * 3


def test_a_seat_that_gave_up_a_share_is_not_drawn_for_another(net):
    job = Job(net, pool=net.small_pool(net.verifiers[:3])).train()
    last = job.holders[2]
    job.vote(ABSTAINS, ABSTAINS, PASS)
    assert job.holders == [last] * 3


def test_a_stake_stays_until_its_duty_ends(net):
    job = Job(net).train().vote(PASS)
    holder = job.holders[0]
    net.send(holder, net.calls.leave(POOL))
    net.chain.mine(1, RULES.unbond_s)
    with refused("on an open task"):
        net.send(holder, net.calls.unstake(POOL))
    job.settle()
    net.send(holder, net.calls.unstake(POOL))


@ON_BOTH_EVMS
def test_a_lost_seed_is_asked_for_again_and_costs_nobody(net):
    job = Job(net).assign().accept().commit()
    with refused("seed not ready"):
        job.send(net.outsider, "keep", KeeperCall.DRAW_SEATS)
    net.chain.mine(257)
    assert job.keep().check.phase == CourtPhase.DRAWING
    assert job.keep().vote(PASS).settle().profit(job.trainer) > PRICE


@ON_BOTH_EVMS
def test_a_seat_that_abstains_is_replaced_at_no_cost(net):
    job = Job(net).train()
    first = job.holders
    job.vote(ABSTAINS, PASS)
    assert job.holders[0] != first[0] and job.holders[1:] == first[1:]
    assert job.vote(PASS).settle().task.outcome == Verdict.ACCEPTED
    assert (job.profit(first[0]), net.penalties) == (0, [])


def test_an_absent_seat_loses_a_hundredth_to_nobody_and_can_come_back(net):
    job = Job(net).train()
    absent = job.holders[0]
    job.vote(ABSENT, PASS).vote(PASS).settle()
    assert (net.burned[absent], net.is_seated(absent)) == (STAKE // 100, False)
    assert job.profit(job.requester) + job.profit(job.trainer) == -3 * SEAT_FEE
    net.rejoin(absent)
    assert net.is_seated(absent)


def test_one_absence_costs_one_penalty_however_many_tasks_fall_in_it(net):
    pool, absent = net.small_pool(net.verifiers[:3]), net.verifiers[0]
    jobs = [Job(net, pool=pool).train() for _ in range(3)]
    for job in jobs:
        job.vote(*(ABSENT if holder == absent else PASS for holder in job.holders))
    assert net.penalties == [(absent, SeatFault.ABSENT)] * 3
    assert net.burned[absent] == STAKE // 100


def test_a_seat_that_never_reveals_loses_a_tenth(net):
    job = Job(net).train()
    silent = job.holders[2]
    for share in range(3):
        job.commit_vote(share, PASS)
    job.reveal_vote(0, PASS).reveal_vote(1, PASS).expire()
    assert (net.penalties, net.burned[silent]) == ([(silent, SeatFault.UNREVEALED)], STAKE // 10)
    assert job.draw_seats().vote(PASS).check.verdict == Verdict.ACCEPTED


def test_nobody_is_at_fault_when_everyone_was_away(net):
    job = Job(net).train()
    for share in range(3):
        job.commit_vote(share, PASS)
    for _ in range(2):  # The second pause falls in the notice.
        net.chain.mine(1, 86400)
        assert job.keep().check.timer.deadline > net.chain.head.time + RULES.reveal_s
    for share in range(3):
        job.reveal_vote(share, PASS)
    assert (job.settle().task.outcome, net.penalties) == (Verdict.ACCEPTED, [])


def test_a_task_that_no_seat_can_check_costs_nobody_anything(net):
    job = Job(net).train()
    while job.check.verdict is None:
        job.vote(ABSTAINS)
    assert job.settle().task.outcome == Verdict.UNDECIDED
    assert job.profit(job.requester) == job.profit(job.trainer) == 0


def test_a_sealed_vote_cannot_be_copied_or_changed(net):
    job = Job(net).train()
    first, second, _ = job.holders
    copied = ballot_commitment(job.id, 0, 1, first, PASS, SALT)
    with refused("not your seat"):
        job.send(second, "commit_vote", 0, copied)
    job.commit_vote(0, PASS).send(second, "commit_vote", 1, copied)
    with refused("not taking reveals"):
        job.reveal_vote(0, PASS)
    job.commit_vote(2, PASS)
    for share, ballot in [(1, PASS), (0, replace(PASS, loss_after=1))]:
        with refused("not what you committed"):
            job.reveal_vote(share, ballot)


@pytest.mark.parametrize(
    "changes",
    [
        {"work_ppm": 10**6 + 1},
        {"objection": ClaimKind.MISSING_ROWS},
        {"objection": ClaimKind.MISREPORT},
        {"objection": 200},
    ],
)
def test_an_impossible_ballot_is_refused(net, changes):
    with refused("incoherent ballot"):
        Job(net).train().vote(replace(PASS, **changes))


def test_a_trainer_of_version_1_pays_no_second_entry_fee(net):
    old = Network(net.chain, seats=0)
    new = NetworkV2(net.chain, seats=0, old_registry=old.registry)
    new.register("trainer")
    new.send(old.trainer, new.calls.join(TRAINERS, STAKE))
    assert (new.burned[old.trainer], new.burned[new.trainer]) == (0, ENTRY)
