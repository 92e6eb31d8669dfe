"""A challenge frees a task from a silent trainer, and takes nothing from one that answers."""

import pytest

from protocol.ledger import Attempt, Lapse, Phase
from protocol.rules import MAX_CHALLENGES, MAX_PHASE_S
from protocol.v1.deadlines import DeadlineCall, due_calls
from tests.contracts.ballots import ACCEPT
from tests.contracts.job import FULL_BONUS, PRICE, Job
from tests.contracts.network import ON_BOTH_EVMS, RULES, refused


def training(net, **terms):
    return Job(net, **terms).assign().accept()


def after_challenges(job, count):
    for _ in range(count):
        job.challenge().answer()
    return job


@ON_BOTH_EVMS
def test_a_silent_trainer_loses_its_bond_and_another_can_finish(net):
    job = training(net).challenge()
    net.skip_to(job.task.deadline + 1)
    assert due_calls(job.task, net.chain.head) == []
    net.chain.mine()
    assert due_calls(job.task, net.chain.head) == [(DeadlineCall.ADVANCE_TASK, 0)]
    job.advance()
    assert job.task.attempts == (Attempt(job.trainer, Lapse.STALLED, net.chain.head.time),)
    assert job.payments == {"requester compensation": PRICE}

    job.trainer = net.seated_trainer("second trainer")
    job.train().vote(ACCEPT, ACCEPT, ACCEPT).finish()
    assert job.profit(job.trainer) == PRICE + FULL_BONUS


@ON_BOTH_EVMS
def test_a_trainer_that_answers_keeps_its_deadline_to_the_second(net):
    job = training(net)
    deadline = job.task.deadline
    for _ in range(MAX_CHALLENGES):
        assert job.challenge().task.train_by == deadline
        net.skip_to(job.task.deadline)
        assert job.answer().task.deadline == deadline
    net.skip_to(deadline)
    with refused("not yet"):
        job.advance()
    job.commit().vote(ACCEPT, ACCEPT, ACCEPT).finish()
    assert job.profit(job.trainer) == PRICE + FULL_BONUS
    assert job.task.trained_s == job.terms.train_s


def test_a_trainer_that_answers_and_never_commits_times_out(net):
    job = training(net).challenge().answer().lapse()
    assert job.task.attempts[0].lapse == Lapse.TIMED_OUT


def test_each_trainer_can_be_challenged_seven_times(net):
    job = training(net)
    for _ in range(2):
        after_challenges(job, MAX_CHALLENGES)
        with refused("too many challenges"):
            job.challenge()
        job.back_out().assign().accept()


def test_an_unanswered_challenge_does_not_pass_to_the_next_trainer(net):
    job = training(net).challenge().lapse().assign().accept()
    with refused("not challenged"):
        job.answer()
    assert job.lapse().task.attempts[1].lapse == Lapse.TIMED_OUT


def test_a_challenge_is_made_once_and_answered_once(net):
    job = training(net).challenge()
    with refused("due soon anyway"):
        job.challenge()
    job.answer()
    with refused("not challenged"):
        job.answer()


def test_a_challenge_must_cut_at_least_a_second(net):
    job = training(net)
    net.skip_to(job.task.deadline - RULES.accept_s - 1)
    with net.rewound():
        assert job.challenge().task.cut_s == 1
    net.chain.mine()
    with refused("due soon anyway"):
        job.challenge()


@pytest.mark.parametrize("answered", [False, True])
def test_a_challenge_leaves_the_time_to_back_out_alone(net, answered):
    job = training(net)
    last_moment = net.chain.head.time + RULES.withdraw_s
    net.skip_to(last_moment - 10)
    job.challenge()
    if answered:
        job.answer()
    net.skip_to(last_moment)
    with net.rewound():
        job.back_out()
    net.chain.mine()
    with refused("too late"):
        job.back_out()


def test_a_commit_under_a_challenge_is_timed_from_the_bond(net):
    job = training(net)
    bonded_at = net.chain.head.time
    net.skip_to(bonded_at + 1000)
    assert job.challenge().commit().task.trained_s == net.chain.head.time - bonded_at == 1001


@ON_BOTH_EVMS
def test_every_field_of_the_packed_word_holds_its_largest_value(net):
    net.skip_to(2**40 - 1 - 2 * MAX_PHASE_S)
    job = training(net, steps=2**24 - 1, train_s=MAX_PHASE_S)
    after_challenges(job, MAX_CHALLENGES - 1).challenge().commit()
    job.vote(ACCEPT, ACCEPT, ACCEPT).waive(job.trainer)
    assert job.task.cut_s > MAX_PHASE_S - 100
    assert vars(net.read("Market", "task_of", job.id)) == {
        "phase": Phase.CHECKING,
        "waivers": 2,
        "challenges": MAX_CHALLENGES,
        "steps_done": 2**24 - 1,
        "cut_s": job.task.cut_s,
        "deadline": job.task.deadline,
        "trainer": job.trainer.lower(),
        "price_wei": PRICE,
        "burned_wei": 0,
    }
