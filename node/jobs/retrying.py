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
MAX_ASSIGNMENTS = 64
MAX_IGNORED = 2
MAX_DECLINED = 8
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


def is_out_of_attempts(job: Job, state: ChainState) -> bool:
    tasks = tasks_of(job, state)
    bonded = sum(each.lapse.was_bonded for task in tasks for each in task.attempts)
    judged = sum(task.outcome is not None for task in tasks)
    assignments = sum(len(task.attempts) for task in tasks)
    return bonded + judged >= job.attempts or assignments >= MAX_ASSIGNMENTS


def reposted(job: Job, state: ChainState, network: NetworkFile, rules: Rules) -> Job | None:
    """The job with a new task, if its last failed and budget, attempts and trainers are left."""
    task = state.tasks[job.task]
    if task.outcome in _ENDS_THE_JOB or job.state != JobState.RUNNING:
        return None
    others = (may_train(job, state, trainer) for trainer in state.pool(TRAINERS))
    if is_out_of_attempts(job, state) or not any(others):
        return None
    budget_wei = task.terms.budget_wei - max(0, -task.net_wei(task.terms.requester))
    if (
        budget_wei
        < pay.estimate(job.spec, network.tariff, rules, pay.reward_of(job.terms)).total_wei
    ):
        return None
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
