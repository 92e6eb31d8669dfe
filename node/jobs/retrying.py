"""Who may still train a job, when it gives up, and the task that replaces a rejected one."""

from msgspec.structs import replace

from bootstrap.network_file import NetworkFile
from node.chain.state import ChainState
from node.jobs.book import Job, JobState, Posting
from protocol import pay
from protocol.ledger import Lapse, Task
from protocol.rules import TRAINERS, Rules
from protocol.task import task_id
from protocol.votes import Verdict

# Assignments that were never taken up cost only gas and time, so they have limits of their own.
MAX_ASSIGNMENTS = 128
MAX_IGNORED = 2
MAX_DECLINED = 32  # A sought-after trainer declines all but one of those that queue for it.
_ENDS_THE_JOB = (Verdict.ACCEPTED, Verdict.CANCELLED, Verdict.EXPIRED)


def tasks_of(job: Job, state: ChainState) -> list[Task]:
    ids = [*(posting.task for posting in job.earlier), job.task]
    return [state.tasks[each] for each in ids if each in state.tasks]


def may_train(job: Job, state: ChainState, trainer: str) -> bool:
    if trainer in job.denied_trainers or trainer not in (job.allowed_trainers or [trainer]):
        return False
    tasks = tasks_of(job, state)
    lapses = [each.lapse for task in tasks for each in task.attempts if each.trainer == trainer]
    unreliable = (
        lapses.count(Lapse.NOT_ACCEPTED) >= MAX_IGNORED
        or lapses.count(Lapse.DECLINED) >= MAX_DECLINED
    )
    return not unreliable and trainer not in _failed(tasks) and trainer != job.terms.requester


def why_give_up(job: Job, state: ChainState) -> str | None:
    tasks = tasks_of(job, state)
    bonded = sum(each.lapse.was_bonded for task in tasks for each in task.attempts)
    outcomes = [task.outcome for task in tasks if task.outcome is not None]
    if bonded + len(outcomes) >= job.attempts:
        return f"the job has had its {job.attempts} attempt(s)"
    if sum(len(task.attempts) for task in tasks) >= MAX_ASSIGNMENTS:
        return "too many trainers have turned it down"
    if outcomes.count(Verdict.UNHELPFUL) >= 2:
        return "two trainers got too small a gain, so the recipe is the likely cause"
    if job.allowed_trainers and not any(may_train(job, state, x) for x in job.allowed_trainers):
        return "every allowed trainer has failed"
    return None


def is_worth_repeating(job: Job, state: ChainState) -> bool:
    return state.tasks[job.task].outcome not in _ENDS_THE_JOB and job.state == JobState.RUNNING


def reposted(job: Job, state: ChainState, network: NetworkFile, rules: Rules) -> Job | str:
    """The job with a new task in place of its failed one, or else why there can be none."""
    task, reward = state.tasks[job.task], pay.reward_of(job.terms)
    if why := why_give_up(job, state):
        return why
    if not any(may_train(job, state, trainer) for trainer in state.pool(TRAINERS)):
        return "no other trainer is staked"
    budget_wei = task.terms.budget_wei - max(0, -task.net_wei(task.terms.requester))
    if budget_wei < pay.estimate(job.spec, network.tariff, rules, reward).total_wei:
        return "too little of the budget is left"
    spec = replace(job.spec, reposts=job.spec.reposts + 1)
    terms = replace(job.terms, spec_hash=spec.hash, budget_wei=budget_wei)
    earlier = (*job.earlier, Posting(job.spec, job.terms, job.task))
    new_id = task_id(network.chain_id, network.market, terms)
    return replace(job, spec=spec, terms=terms, task=new_id, earlier=earlier)


def without_repost(job: Job) -> Job:
    """Back to the task before, as the job's last: the new one could not be posted."""
    *earlier, last = job.earlier
    job = replace(job, spec=last.spec, terms=last.terms, task=last.task)
    return replace(job, earlier=tuple(earlier), state=JobState.CANCELLING)


def _failed(tasks: list[Task]) -> set[str | None]:
    lapsed = {each.trainer for task in tasks for each in task.attempts if each.lapse.was_bonded}
    # With no quorum, it was the verifiers who failed.
    return lapsed | {t.trainer for t in tasks if t.outcome not in (None, Verdict.UNDECIDED)}
