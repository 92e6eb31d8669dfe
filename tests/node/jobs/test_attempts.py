from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from node.jobs.attempts import needs_posting, next_posting, unposted_wei, why_give_up
from node.jobs.eligibility import Eligibility
from node.jobs.records import JobState, Posting
from node.jobs.rounds import has_waited_enough
from node.roles.requester.stall_detector import StallDetector
from protocol import pay
from protocol.job_plan import JobPlan, Round, Slot
from protocol.ledger import Attempt, Commitment, Deposit, Head, Lapse, Payment, Phase, Purpose
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF, MAX_CHALLENGES
from protocol.task import Origin
from protocol.v1 import pay as pay_v1
from protocol.votes import Verdict
from tests.node.jobs.samples import changed, job_of
from tests.node.markets import add_task, address, state_with
from tests.protocol.samples import SEED, SPEC

NETWORK_FILE = SimpleNamespace(tariff=DEVNET_TARIFF, chain_id=1, market="0x" + "11" * 20)


@pytest.fixture
def state():
    return state_with("me", "first", "second")


FIRST = Slot(0, 0)


def may_train(job, state, name, slot=FIRST):
    return Eligibility(job, state, Slot(*slot)).admits(address(name))


def ended(state, outcome, cost_wei=0):
    task = add_task(state, "me", "first", outcome=outcome)
    budget_wei, me = task.terms.budget_wei, address("me")
    money = {
        "deposits": (Deposit(me, "budget", budget_wei),),
        "payments": (Payment(me, Purpose.REFUND, budget_wei - cost_wei),),
    }
    state.tasks[task.id] = replace(task, **money)
    return task


def repost(job, state):
    asked = NETWORK_FILE, DEVNET_RULES, FIRST, address("me")
    again = needs_posting(job, state, FIRST) and next_posting(job, state, *asked)
    return changed(job, postings=(*job.postings, again)) if isinstance(again, Posting) else None


def test_a_rejected_task_is_replaced_by_one_that_its_trainer_cannot_take(state):
    again = repost(job_of(ended(state, Verdict.FORGED)), state)
    failed, new = again.postings

    assert new.task != failed.task
    assert new.spec == replace(SPEC, reposts=1, origin=Origin(failed.task, SPEC.body_hash))
    assert [may_train(again, state, name) for name in ("first", "second")] == [False, True]


def test_all_of_a_jobs_tasks_share_its_budget(state):
    estimate = pay_v1.estimate(SPEC, DEVNET_TARIFF, DEVNET_RULES)
    margin_wei = estimate.budget_wei - estimate.total_wei

    def budget_after(cost_wei):
        again = repost(job_of(ended(state, Verdict.UNHELPFUL, cost_wei)), state)
        return again and again.postings[-1].terms.budget_wei

    assert budget_after(margin_wei) == estimate.total_wei
    assert budget_after(margin_wei + 1) is None
    assert budget_after(-(10**18)) == estimate.budget_wei


def test_a_repeat_may_use_what_earlier_rounds_left_but_not_what_later_ones_need(state):
    plan = JobPlan(SPEC, 3)
    budget_wei = pay_v1.estimate_job(plan, DEVNET_TARIFF, DEVNET_RULES, pay.Reward()).total_wei
    job = changed(job_of(add_task(state, "me")), plan=plan, budget_wei=budget_wei)

    def post(job, round_, outcome, refund_share):
        posting = next_posting(
            job, state, NETWORK_FILE, DEVNET_RULES, Slot(round_, 0), address("me")
        )
        if isinstance(posting, str):
            return posting
        escrow_wei = posting.terms.budget_wei
        money = {
            "deposits": (Deposit(address("me"), "budget", escrow_wei),),
            "payments": (Payment(address("me"), Purpose.REFUND, int(refund_share * escrow_wei)),),
        }
        state.tasks[posting.task] = add_task(state, "me", "first", outcome=outcome, **money)
        return changed(job, postings=(*job.postings, posting), rounds=(Round((SEED,), SEED),))

    def repeated(first_refund_share):
        paid = post(changed(job, postings=()), 0, Verdict.ACCEPTED, first_refund_share)
        return post(post(paid, 1, Verdict.UNDECIDED, 0.9), 1, Verdict.ACCEPTED, 0)

    assert len(repeated(0.2).postings) == 3
    assert repeated(0.05) == "too little of the budget is left"


@pytest.mark.parametrize(
    ("steps_done", "round_", "now", "is_enough"),
    [(7, 0, 700, False), (7, 0, 701, True), (2, 0, 9000, False), (7, 2, 9000, False)],
)
def test_a_straggler_has_as_long_again_as_a_usable_half(state, steps_done, round_, now, is_enough):
    plan, commitment = JobPlan(SPEC, 3, 2), Commitment(SEED, SEED, steps_done)
    quick = add_task(state, "me", "first", outcome=Verdict.ACCEPTED, closed_at=400)
    state.tasks[quick.id] = replace(
        quick, commitment=commitment, terms=replace(quick.terms, steps=7)
    )
    tasks = quick, add_task(state, "me", "second", phase=Phase.TRAINING)
    postings = (
        Posting(plan.task_spec(round_, n), x.terms, x.id, n, 100) for n, x in enumerate(tasks)
    )
    rounds = (Round((SEED,), SEED),) * round_
    job = changed(job_of(quick), plan=plan, postings=tuple(postings), rounds=rounds)
    state.head = Head(99, now)

    assert has_waited_enough(job, state, DEVNET_RULES, [(round_, 0)]) == is_enough


@pytest.mark.parametrize(
    ("outcome", "changes"),
    [
        (Verdict.ACCEPTED, {}),
        (Verdict.EXPIRED, {}),
        (Verdict.FORGED, {"state": JobState.CANCELLING}),
        (Verdict.FORGED, {"attempts": 1}),
        (Verdict.FORGED, {"denied_trainers": (address("second"),)}),
        (Verdict.FORGED, {"allowed_trainers": (address("first"),)}),
    ],
)
def test_a_job_ends_when_there_is_no_use_in_posting_it_again(state, outcome, changes):
    assert repost(job_of(ended(state, outcome), **changes), state) is None


@pytest.mark.parametrize(
    ("lapse", "times", "may", "out"),
    [
        (Lapse.STALLED, 1, False, True),
        (Lapse.WITHDREW, 1, False, True),
        (Lapse.NOT_ACCEPTED, 1, True, False),
        (Lapse.NOT_ACCEPTED, 2, False, False),
        (Lapse.DECLINED, 31, True, False),
        (Lapse.DECLINED, 32, False, False),
        (Lapse.DECLINED, 128, False, True),
    ],
)
def test_only_a_bonded_trainer_uses_up_an_attempt(state, lapse, times, may, out):
    task = add_task(state, "me", attempts=(Attempt(address("first"), lapse, 0),) * times)
    job = job_of(task, attempts=1)

    assert (may_train(job, state, "first"), bool(why_give_up(job, state, FIRST))) == (may, out)


def sharded(state, *rounds):
    """Each round is its two tasks' settings. A task of "first" that is accepted is not merged."""
    plan, postings, closed = JobPlan(SPEC, 6, 2), [], []
    for round_, settings in enumerate(rounds):
        tasks = [add_task(state, "me", *trainer, **changes) for trainer, changes in settings]
        pieces = (plan.task_spec(round_, shard) for shard in range(2))
        postings += [Posting(x, y.terms, y.id, 0, 0) for x, y in zip(pieces, tasks, strict=True)]
        closed.append(Round((tasks[1].id,), SEED))
    job = changed(job_of(tasks[0]), plan=plan, budget_wei=10**20)
    return changed(job, postings=tuple(postings), rounds=tuple(closed[:-1]))


ACCEPTED = {"outcome": Verdict.ACCEPTED, "commitment": Commitment(SEED, SEED, SPEC.steps)}
WITHDRAWN = [], {"outcome": Verdict.CANCELLED, "phase": Phase.CLOSED}
BOTH_DONE, BOTH_OPEN = [(["first"], ACCEPTED), (["second"], ACCEPTED)], [([], {}), ([], {})]


@pytest.mark.parametrize(("times_late", "may"), [(2, True), (3, False)])
def test_a_trainer_that_is_always_late_is_not_paid_round_after_round(state, times_late, may):
    job = sharded(state, *[BOTH_DONE] * times_late, BOTH_OPEN)

    assert may_train(job, state, "first", (times_late, 0)) == may
    assert may_train(job, state, "second", (times_late, 1))


def test_a_shard_waits_for_its_unseated_trainer_until_another_shard_is_done():
    state = state_with("me", "second")
    assert why_give_up(sharded(state, BOTH_DONE, BOTH_OPEN), state, Slot(1, 0)) is None
    job = sharded(state, BOTH_DONE, [BOTH_OPEN[0], BOTH_DONE[1]])
    assert "its trainer has left" in why_give_up(job, state, Slot(1, 0))
    job = sharded(state, BOTH_DONE, [WITHDRAWN, BOTH_DONE[1]], BOTH_OPEN)
    assert "its trainer has left" in why_give_up(job, state, Slot(2, 0))


def test_shards_that_nobody_trains_do_not_keep_a_round_waiting_for_a_straggler(state):
    quick = add_task(state, "me", "first", **ACCEPTED)
    slow = add_task(state, "me", "second", phase=Phase.TRAINING)
    tasks = [quick, slow, *(add_task(state, "me", **WITHDRAWN[1]) for _ in range(2))]
    plan = JobPlan(SPEC, 2, 4)
    postings = (Posting(plan.task_spec(0, n), x.terms, x.id, n, 0) for n, x in enumerate(tasks))
    job = changed(job_of(quick), plan=plan, postings=tuple(postings))

    assert has_waited_enough(job, state, DEVNET_RULES, [(0, 0), (0, 2), (0, 3)])


@pytest.mark.parametrize(("rounds", "may"), [(3, True), (4, False)])
def test_a_trainer_cannot_withdraw_in_every_round(state, rounds, may):
    withdrew = [], {"attempts": (Attempt(address("first"), Lapse.WITHDREW, 0),)}
    job = sharded(state, *[[withdrew, BOTH_DONE[1]]] * rounds, BOTH_OPEN)
    assert may_train(job, state, "first", (rounds, 0)) == may


@pytest.mark.parametrize(("times", "may"), [(1, True), (2, False)])
def test_a_trainer_that_withdrew_gets_one_more_try_and_never_another_shard(state, times, may):
    attempts = (Attempt(address("first"), Lapse.WITHDREW, 0),) * times
    job = sharded(state, [([], {"attempts": attempts}), BOTH_OPEN[1]])

    assert [may_train(job, state, "first", (0, shard)) for shard in range(2)] == [may, False]


def test_only_the_rounds_to_come_are_promised_money(state):
    job = sharded(state, BOTH_DONE, BOTH_DONE, BOTH_OPEN)
    promised_wei = unposted_wei(job, DEVNET_TARIFF, DEVNET_RULES)

    assert promised_wei / job.quote.budget_wei == pytest.approx(0.5, abs=0.02)
    assert unposted_wei(changed(job, why_stopped="cancelled"), DEVNET_TARIFF, DEVNET_RULES) == 0


def test_a_recipe_that_two_trainers_could_not_make_help_is_given_up(state):
    again = repost(job_of(ended(state, Verdict.UNHELPFUL)), state)
    assert why_give_up(again, state, FIRST) is None
    state.tasks[again.postings[-1].task] = add_task(
        state, "me", "second", outcome=Verdict.UNHELPFUL
    )
    assert "the recipe" in why_give_up(again, state, FIRST)


def first_challenge_at(detector, state, **changes):
    task = add_task(state, "me", **{"phase": Phase.TRAINING, "deadline": 5000} | changes)
    due = (now for now in range(5000) if detector.calls_for_challenge(task, DEVNET_RULES, now))
    return next(due, None)


def test_patience_follows_the_trainers_own_pace(state):
    detector = StallDetector(attempt=0, last_step_at=0)
    assert first_challenge_at(detector, state) == 61
    detector.record_step(1, 50)
    assert first_challenge_at(detector, state) == 81
    detector.record_step(2, 70)
    detector.record_step(2, 140)
    assert first_challenge_at(detector, state) == 151
    assert first_challenge_at(detector, state, challenges=1) == 231


@pytest.mark.parametrize(
    "changes", [{"cut_s": 1}, {"deadline": 121}, {"challenges": MAX_CHALLENGES}]
)
def test_no_challenge_is_sent_that_the_contract_would_refuse(state, changes):
    assert (
        first_challenge_at(StallDetector(0, -(10**5) * ("challenges" in changes)), state, **changes)
        is None
    )
