"""The caps on spending, which stand in for the question that `peertune submit` asks."""

from collections.abc import Iterable

from node.api.errors import ApiError
from node.chain.state import ChainState
from node.common.config import SpendingCaps
from node.jobs.attempts import tasks_of
from node.jobs.records import Job, JobState
from protocol.money import format_coins
from protocol.versions import AnyRules

DAY_S = 24 * 3600
STAKES_A_DAY = 3


def committed_wei(job: Job, state: ChainState) -> int:
    """Return the budget while the job can still spend it, and afterwards what it cost."""
    if job.state in (JobState.QUOTED, JobState.ABANDONED):
        return 0
    cost_wei = -sum(task.net_wei(task.terms.requester) for task in tasks_of(job, state))
    return max(cost_wei, 0 if job.state == JobState.FINISHED else job.quote.budget_wei)


def require_within(
    caps: SpendingCaps, rules: AnyRules, budget_wei: int, today: Iterable[int]
) -> None:
    """Refuse a budget over a cap. `today` is what each of the day's other jobs has committed."""
    job_cap_wei = rules.stake_wei if caps.job_wei is None else caps.job_wei
    day_cap_wei = STAKES_A_DAY * rules.stake_wei if caps.day_wei is None else caps.day_wei
    needs = f"This job needs a budget of {format_coins(budget_wei, 6)} coins"
    if budget_wei > job_cap_wei:
        raise ApiError(
            f"{needs}, and the node's cap on one job is {format_coins(job_cap_wei)}. Start the "
            "node with a higher --api-job-cap, or use `peertune submit`. Nothing was spent.",
            code="job_cap_exceeded",
        )
    if (used_wei := sum(today)) + budget_wei > day_cap_wei:
        raise ApiError(
            f"{needs}. The node's cap for 24 hours is {format_coins(day_cap_wei)}, of which "
            f"{format_coins(used_wei, 6)} is spent or held for running jobs. Wait, or start the "
            "node with a "
            "higher --api-day-cap. Nothing was spent.",
            code="day_cap_exceeded",
        )
