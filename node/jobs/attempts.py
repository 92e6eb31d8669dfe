"""Whether a job's slot gets another task, and with what terms and budget."""

from msgspec.structs import replace

from bootstrap.network_file import NetworkFile
from node.chain.state import ChainState
from node.jobs.eligibility import Eligibility
from node.jobs.records import AnyPosting, Job, JobState, Posting, PostingV2
from protocol import pay
from protocol.job_plan import Slot
from protocol.market import pricing_for, task_id
from protocol.rules import Tariff
from protocol.task import Origin, Spec, StartMoments
from protocol.v2.terms import TermsV2
from protocol.versions import AnyRules, AnyTask, AnyTerms
from protocol.votes import Verdict

MAX_ASSIGNMENTS = 128  # With those that were never taken up, which cost only gas and time.
UNTRAINED = (Verdict.CANCELLED, Verdict.EXPIRED)
_NOT_REPEATED = (Verdict.ACCEPTED, *UNTRAINED)


def tasks_of(job: Job, state: ChainState, slot: Slot | None = None) -> list[AnyTask]:
    postings = job.postings if slot is None else job.postings_in(slot)
    return [state.tasks[each.task] for each in postings if each.task in state.tasks]


def why_give_up(job: Job, state: ChainState, slot: Slot) -> str | None:
    tasks, eligibility = tasks_of(job, state, slot), Eligibility(job, state, slot)
    bonded = sum(each.lapse.was_bonded for task in tasks for each in task.attempts)
    outcomes = [task.outcome for task in tasks if task.outcome is not None]
    if bonded + len(outcomes) >= job.options.attempts:
        return f"it has had its {job.options.attempts} attempt(s)"
    if sum(len(task.attempts) for task in tasks) >= MAX_ASSIGNMENTS:
        return "too many trainers have turned it down"
    if outcomes.count(Verdict.UNHELPFUL) >= 2:
        return "two trainers got too small a gain, so the recipe is the likely cause"
    if job.plan.trainers > 1 and not eligibility.staked():
        if not eligibility.has_holder():
            return "every staked trainer has failed, or holds another shard"
        if _has_missed_a_round(job, state, slot):
            return "its trainer has left, and is not back"
    if job.options.allowed_trainers and not any(
        map(eligibility.admits, job.options.allowed_trainers)
    ):
        return "every allowed trainer has failed"
    return None


def _has_missed_a_round(job: Job, state: ChainState, slot: Slot) -> bool:
    """Whether the shard missed the last round, or as much of this one as another shard took."""
    round_, shard = slot
    before = tasks_of(job, state, Slot(round_ - 1, shard))
    if round_ and all(task.outcome in UNTRAINED for task in before):
        return True
    beside = (tasks_of(job, state, Slot(round_, other)) for other in range(job.plan.trainers))
    return any(task.outcome == Verdict.ACCEPTED for tasks in beside for task in tasks)


def needs_posting(job: Job, state: ChainState, slot: Slot) -> bool:
    """Whether the slot has no task yet, or one that has failed and is worth repeating."""
    if job.state != JobState.RUNNING or job.is_closed(slot.round):
        return False
    postings = job.postings_in(slot)
    last = state.tasks.get(postings[-1].task) if postings else None
    return not postings or (last is not None and last.outcome not in (None, *_NOT_REPEATED))


def next_posting(
    job: Job,
    state: ChainState,
    network: NetworkFile,
    rules: AnyRules,
    slot: Slot,
    requester: str,
    moments: StartMoments | None = None,
) -> AnyPosting | str:
    """The slot's next task, or else why there can be none."""
    tasks, tariff = tasks_of(job, state, slot), network.tariff
    if why := why_give_up(job, state, slot):
        return why
    if tasks and not Eligibility(job, state, slot).staked() - {requester}:
        return "no other trainer is staked"
    first = job.postings[0] if job.postings else None
    origin = Origin(first.task, first.spec.body_hash) if first else None
    start = job.rounds[slot.round - 1].adapter if slot.round else None
    spec = replace(job.plan.task_spec(*slot, start, origin, moments), reposts=len(tasks))
    budget_wei = _budget_wei(job, state, tariff, rules, slot)
    pricing = pricing_for(rules, tariff, state.head.base_fee_wei)
    if (
        budget_wei
        < pricing.estimate(spec, job.quote.reward, job.quote.check_turns).least_budget_wei
    ):
        return "too little of the budget is left"
    terms = terms_of(job, spec, tariff, rules, requester, budget_wei, state.head.base_fee_wei)
    new_id = task_id(network.chain_id, network.market, terms)
    number = job.postings[-1].number + 1 if job.postings else 0
    if isinstance(terms, TermsV2):
        return PostingV2(spec, terms, new_id, number, state.head.time)
    return Posting(spec, terms, new_id, number, state.head.time)


def unposted_wei(job: Job, tariff: Tariff, rules: AnyRules) -> int:
    """The shares of the budget that the job's later tasks will take from the wallet."""
    posted = {job.plan.slot_of(each.spec) for each in job.postings}
    return sum(
        share
        for round_, share in enumerate(_shares_wei(job, tariff, rules))
        for shard in range(job.plan.trainers)
        if (round_, shard) not in posted and not job.is_closed(round_)
    )


def first_task(job: Job, tariff: Tariff, rules: AnyRules, requester: str) -> tuple[Spec, AnyTerms]:
    """Work out the spec and the terms that the job would be posted with."""
    spec, budget_wei = job.plan.task_spec(0), _shares_wei(job, tariff, rules)[0]
    return spec, terms_of(job, spec, tariff, rules, requester, budget_wei)


def _shares_wei(job: Job, tariff: Tariff, rules: AnyRules) -> list[int]:
    """The share of the budget that one task of each round gets."""
    quote, pricing = job.quote, pricing_for(rules, tariff, job.quote.base_fee_wei)
    estimates = [
        pricing.estimate(x, quote.reward, quote.check_turns).least_budget_wei
        for x in job.plan.round_specs()
    ]
    all_wei = job.plan.trainers * sum(estimates)
    return [job.quote.budget_wei * each // all_wei for each in estimates]


def _budget_wei(job: Job, state: ChainState, tariff: Tariff, rules: AnyRules, slot: Slot) -> int:
    """The slot's share. A repeat gets as much of it as the job's other tasks leave."""
    share_wei = _shares_wei(job, tariff, rules)[slot.round]
    if not job.postings_in(slot):
        return share_wei
    promised_wei = unposted_wei(job, tariff, rules)
    for posting in job.postings:
        task = state.tasks.get(posting.task)
        is_settled = task is not None and task.outcome is not None
        cost_wei = -task.net_wei(task.terms.requester) if task else 0
        promised_wei += max(cost_wei, 0) if is_settled else posting.terms.budget_wei
    return min(share_wei, job.quote.budget_wei - promised_wei)


def terms_of(
    job: Job,
    spec: Spec,
    tariff: Tariff,
    rules: AnyRules,
    requester: str,
    budget_wei: int,
    base_fee_wei: int | None = None,
) -> AnyTerms:
    """Build a task's terms, by default at the price of gas that the job was quoted at."""
    quote = job.quote
    pricing = pricing_for(
        rules, tariff, quote.base_fee_wei if base_fee_wei is None else base_fee_wei
    )
    reward, recheck = pay.reward_for(spec, quote.reward), job.options.recheck
    terms: AnyTerms = pricing.terms(
        spec, requester, budget_wei, recheck=recheck, reward=reward, turns=quote.check_turns
    )
    return terms
