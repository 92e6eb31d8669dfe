"""What the Market refuses, at each limit and one past it."""

import dataclasses

import pytest

from protocol.ledger import Commitment, Phase
from protocol.rules import MAX_BONUS_PPM, MAX_GROUPS, MAX_PHASE_S, TRAINERS
from protocol.v1.pay import most_wei
from protocol.votes import Verdict
from tests.contracts.ballots import ACCEPT, FORGED, LAZY
from tests.contracts.job import BUDGET, FEE, FULL_BONUS, PRICE, Job, make_terms
from tests.contracts.network import ON_BOTH_EVMS, RULES, refused


@pytest.mark.parametrize(
    ("field", "limit", "beyond", "reason"),
    [
        ("groups", 1, 0, "bad group count"),
        ("groups", MAX_GROUPS, MAX_GROUPS + 1, "bad group count"),
        ("budget_wei", 3 * FEE + 1, 3 * FEE, "budget below fees"),
        ("steps", 1, 0, "bad step count"),
        ("steps", 2**24 - 1, 2**24, "bad step count"),
        ("base_steps", 1, 0, "bad step count"),
        ("base_steps", 100, 101, "bad step count"),
        ("min_gain_ppm", 99_999, 100_000, "bad gains"),
        ("target_gain_ppm", 10**6, 10**6 + 1, "bad gains"),
        ("bonus_ppm", MAX_BONUS_PPM, MAX_BONUS_PPM + 1, "bad gains"),
        ("check_s", RULES.min_check_s, RULES.min_check_s - 1, "bad times"),
        ("appeal_s", RULES.min_appeal_s, RULES.min_appeal_s - 1, "bad times"),
        ("train_s", MAX_PHASE_S, MAX_PHASE_S + 1, "bad times"),
        ("check_s", MAX_PHASE_S, MAX_PHASE_S + 1, "bad times"),
        ("appeal_s", MAX_PHASE_S, MAX_PHASE_S + 1, "bad times"),
    ],
)
def test_terms_are_bounded(net, field, limit, beyond, reason):
    with refused(reason):
        Job(net, **{field: beyond})
    assert Job(net, **{field: limit}).task.phase == Phase.OPEN


@ON_BOTH_EVMS
def test_the_largest_budget_and_step_count_survive_packing(net):
    net.chain.set_balance(net.requester, 2**129)
    net.chain.set_balance(net.trainer, 2**129)
    with refused("wrong escrow"):
        Job(net, budget_wei=2**128)
    job = Job(net, budget_wei=2**128 - 1, steps=2**24 - 1, bonus_ppm=0, fee_wei=0)
    job.train(price_wei=2**128 - 1).vote(ACCEPT, ACCEPT, ACCEPT).finish()
    assert job.profit(job.trainer) == 2**128 - 1


def with_value(call, value_wei):
    return dataclasses.replace(call, value_wei=value_wei)


@ON_BOTH_EVMS
@pytest.mark.parametrize("error_wei", [-1, 1])
def test_the_escrow_and_both_bonds_must_be_exact(net, error_wei):
    with refused("wrong escrow"):
        net.send(net.requester, with_value(net.calls.post(make_terms(net)), BUDGET + error_wei))
    job = Job(net).assign()
    with refused("wrong bond"):
        net.send(job.trainer, net.calls.accept(job.terms, PRICE, PRICE + error_wei))
    job.accept().commit().vote(ACCEPT, ACCEPT, ACCEPT)
    with refused("wrong bond"):
        net.send(job.requester, with_value(net.calls.appeal(job.terms, 0), 4 * FEE + error_wei))


def test_a_task_is_posted_once_even_after_it_closes(net):
    job = Job(net)
    with refused("already posted"):
        net.send(job.requester, net.calls.post(job.terms))
    job.finish()
    with refused("already posted"):
        net.send(job.requester, net.calls.post(job.terms))


def test_only_the_requester_posts_assigns_challenges_and_cancels(net):
    job = Job(net)
    post, assign = net.calls.post(make_terms(net)), net.calls.assign(job.terms, net.trainer, PRICE)
    for call in (post, assign, net.calls.challenge(job.terms), net.calls.cancel(job.terms)):
        with refused("requester only"):
            net.send(net.trainer, call)


def test_only_the_trainer_accepts_declines_answers_commits_and_backs_out(net):
    job = Job(net).assign()
    with refused("trainer only"):
        net.send(net.outsider, net.calls.accept(job.terms, PRICE, PRICE))
    with refused("trainer only"):
        net.send(job.requester, net.calls.decline(job.terms))
    job.accept().challenge()
    commit = net.calls.commit(job.terms, Commitment(bytes(32), bytes(32), 100))
    for call in (commit, net.calls.answer(job.terms), net.calls.back_out(job.terms)):
        with refused("trainer only"):
            net.send(job.requester, call)


def test_a_requester_must_be_registered(net):
    with refused("not registered"):
        Job(net, requester=net.outsider)


def test_only_a_seated_trainer_is_assigned(net):
    job = Job(net)
    net.send(net.trainer, net.calls.leave(TRAINERS))
    for account in (net.outsider, net.peer("peer"), net.verifiers[0], net.trainer):
        with refused("not a trainer"):
            net.send(net.requester, net.calls.assign(job.terms, account, PRICE))
    net.send(net.trainer, net.calls.join(TRAINERS, 0))
    job.assign()


def test_a_trainer_that_gives_up_its_seat_is_still_paid_for_the_task_in_hand(net):
    job = Job(net).assign()
    net.send(net.trainer, net.calls.leave(TRAINERS))
    job.accept().commit().vote(ACCEPT, ACCEPT, ACCEPT).finish()
    assert job.profit(job.trainer) == PRICE + FULL_BONUS


def test_no_task_draws_its_verifiers_from_the_trainers(net):
    for name in ("second", "third", "fourth"):
        net.seated_trainer(name)
    with refused("not a model's pool"):
        Job(net, pool=TRAINERS)


def test_a_pool_must_be_able_to_seat_a_group(net):
    pool = net.small_pool(net.verifiers[:2])
    with refused("too few verifiers"):
        Job(net, pool=pool)
    net.join(net.verifiers[2], pool)
    Job(net, pool=pool)


def test_a_requester_cannot_train_its_own_task(net):
    with refused("own task"):
        net.send(net.requester, net.calls.assign(Job(net).terms, net.requester, PRICE))


def test_a_price_is_at_least_one_wei(net):
    with refused("no price"):
        Job(net).assign(0)


@pytest.mark.parametrize("bonus_ppm", [250_000, MAX_BONUS_PPM])
def test_the_budget_must_cover_the_price_the_bonus_and_the_fees(net, bonus_ppm):
    exact_wei = most_wei(make_terms(net, bonus_ppm=bonus_ppm), RULES, PRICE)
    with refused("over budget"):
        Job(net, budget_wei=exact_wei - 1, bonus_ppm=bonus_ppm).assign()
    job = Job(net, budget_wei=exact_wei, bonus_ppm=bonus_ppm)
    job.train().vote(ACCEPT, ACCEPT, ACCEPT).finish()
    assert "requester refund" not in job.payments


def test_what_a_withdrawal_burned_cannot_be_promised_again(net):
    exact_wei = most_wei(make_terms(net), RULES, PRICE) + PRICE // 100
    Job(net, budget_wei=exact_wei).assign().accept().back_out().assign()
    job = Job(net, budget_wei=exact_wei - 1).assign().accept().back_out()
    with refused("over budget"):
        job.assign()


def test_a_trainer_is_not_bound_to_a_price_that_it_did_not_name(net):
    job = Job(net).assign(PRICE - 1)
    with refused("wrong price"):
        net.send(job.trainer, net.calls.accept(job.terms, PRICE, PRICE - 1))


def test_a_commit_cannot_claim_more_steps_than_the_task_has(net):
    with refused("too many steps"):
        Job(net).train(steps_done=101)


@ON_BOTH_EVMS
def test_the_largest_choice_reaches_the_ledger_unchanged(net):
    job = Job(net, base_steps=50).assign().accept().commit(70, choice=(2**32 - 1, 2**40 - 1))
    declared = job.task.commitment
    assert (declared.chosen_steps, declared.chosen_rate_nano) == (2**32 - 1, 2**40 - 1)
    assert declared.steps_done == net.read("Market", "task_of", job.id).steps_done == 70


@ON_BOTH_EVMS
@pytest.mark.parametrize(("word", "bits"), [(-2, 32), (-1, 40)], ids=["steps", "rate"])
def test_a_choice_too_large_for_a_receipt_cannot_be_committed(net, word, bits):
    job = Job(net).assign().accept()
    call = net.calls.commit(job.terms, Commitment(bytes(32), bytes(32), 100))
    data = bytearray(call.data)
    data[len(data) + 32 * word : len(data) + 32 * (word + 1)] = (2**bits).to_bytes(32)
    with refused(""):
        net.send(job.trainer, dataclasses.replace(call, data=bytes(data)))
    net.send(job.trainer, call)


def test_moves_come_in_order_and_once(net):
    job = Job(net).assign()
    for early_or_repeated, reason in [
        (job.assign, "not open"),
        (job.commit, "wrong phase"),
        (job.back_out, "wrong phase"),
        (job.challenge, "wrong phase"),
        (job.answer, "wrong phase"),
        (lambda: job.waive(job.requester), "not being checked"),
        (lambda: job.appeal(job.requester), "not being checked"),
    ]:
        with refused(reason):
            early_or_repeated()
    job.accept()
    with refused("wrong phase"):
        job.decline()
    job.challenge().commit()
    for repeated in (job.accept, job.decline, job.challenge, job.answer, job.commit, job.back_out):
        with refused("wrong phase"):
            repeated()


@ON_BOTH_EVMS
@pytest.mark.parametrize(
    ("before", "move", "window_s", "reason"),
    [
        ([], Job.assign, RULES.open_s, "not open"),
        ([Job.assign], Job.accept, RULES.accept_s, "too late"),
        ([Job.assign], Job.decline, RULES.accept_s, "too late"),
        ([Job.assign, Job.accept], Job.commit, 5000, "too late"),
        *(
            ([Job.assign, Job.accept, Job.challenge], move, RULES.accept_s, "too late")
            for move in (Job.answer, Job.commit, Job.back_out)
        ),
    ],
    ids=["assign", "accept", "decline", "commit", "answer", "commit instead", "back out instead"],
)
def test_a_phase_takes_its_move_until_the_deadline_and_lapses_after(
    net, before, move, window_s, reason
):
    job = Job(net)
    for earlier in before:
        earlier(job)
    assert job.task.deadline == net.chain.head.time + window_s
    net.skip_to(job.task.deadline)
    with refused("not yet"):
        job.advance()
    with net.rewound():
        move(job)
    net.chain.mine()
    with refused(reason):
        move(job)
    job.advance()


@ON_BOTH_EVMS
def test_a_trainer_can_back_out_only_early(net):
    job = Job(net).assign().accept()
    net.skip_to(net.chain.head.time + RULES.withdraw_s)
    with net.rewound():
        job.back_out()
    net.chain.mine()
    with refused("too late"):
        job.back_out()


@ON_BOTH_EVMS
@pytest.mark.parametrize("before", [[], [Job.assign]], ids=["open", "assigned"])
def test_a_requester_can_cancel_until_a_bond_is_locked(net, before):
    job = Job(net)
    for earlier in before:
        earlier(job)
    net.send(job.requester, net.calls.cancel(job.terms))
    assert job.task.outcome == Verdict.CANCELLED
    assert job.payments == {"requester refund": BUDGET}
    with refused("not open"):
        net.send(job.requester, net.calls.cancel(job.terms))


def test_a_requester_cannot_cancel_under_a_bonded_trainer(net):
    job = Job(net).assign().accept()
    with refused("not open"):
        net.send(job.requester, net.calls.cancel(job.terms))


def test_a_closed_or_unknown_task_cannot_be_advanced(net):
    job = Job(net).train().vote(ACCEPT, ACCEPT, ACCEPT).finish()
    with refused("nothing to advance"):
        job.advance()
    with refused("nothing to advance"):
        net.send(net.outsider, net.calls.advance(make_terms(net)))


@ON_BOTH_EVMS
def test_two_waivers_settle_at_once(net):
    job = Job(net).train().vote(ACCEPT, ACCEPT, ACCEPT).waive(net.trainer)
    with refused("not yet"):
        job.advance()
    job.waive(job.requester)
    assert job.task.waived == (job.trainer, job.requester)
    assert job.task.outcome == Verdict.ACCEPTED


def test_only_a_party_waives_and_only_once(net):
    job = Job(net).train().vote(ACCEPT, ACCEPT, ACCEPT).waive(net.trainer)
    for sender in (job.trainer, job.holders[0], net.outsider):
        with refused("nothing to waive"):
            job.waive(sender)


def test_nobody_waives_before_every_group_has_a_verdict(net):
    job = Job(net, groups=2).train().vote(ACCEPT, ACCEPT, ACCEPT)
    with refused("no verdict yet"):
        job.waive(job.trainer)


@pytest.mark.parametrize("ballot", [FORGED, LAZY], ids=["outvoted", "unconfirmed"])
def test_waivers_do_not_take_away_an_unpaid_seats_appeal(net, ballot):
    job = Job(net).train().vote(ACCEPT, ACCEPT, ballot).waive(net.trainer).waive(net.requester)
    assert job.task.phase == Phase.CHECKING
    job.appeal(job.holders[2])


def test_waivers_do_not_wait_for_a_seat_that_never_voted(net):
    job = Job(net).train().vote(ACCEPT, ACCEPT, None).waive(net.trainer).waive(net.requester)
    assert job.task.phase == Phase.CLOSED


@ON_BOTH_EVMS
def test_the_contracts_take_orders_only_from_each_other(net):
    job = Job(net).train().vote(ACCEPT, ACCEPT, ACCEPT)
    pool = job.terms.pool
    for reason, *call in [
        ("registry only", "Market", "receive_penalty"),
        ("market only", "Court", "open", job.id, 1),
        ("market only", "Court", "appeal", job.id, 0, net.outsider, True),
        ("market only", "Court", "close", job.id, 0, pool),
        ("court only", "Registry", "draw", pool, 0, bytes(32), 1, []),
        ("court only", "Registry", "discharge", pool, job.holders[0], 10**6),
    ]:
        with refused(reason):
            net.send(net.requester, net.raw_call(*call))
