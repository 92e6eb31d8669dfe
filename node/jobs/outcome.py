"""What came of a job's tasks, as JSON. It needs no more than a receipt holds."""

from collections.abc import Sequence

from node.common.summaries import Json, ReportsOf, amount, median_losses, summarise_task
from node.jobs.events import WHY_LEFT_OUT
from protocol.audit_claims import Audited, recomputed_steps
from protocol.job_history import AnyTaskReceipt, JobHistory
from protocol.job_plan import Slot
from protocol.jsonform import to_json
from protocol.task import Spec
from protocol.votes import Verdict


def summarise_outcome(
    history: JobHistory,
    part: AnyTaskReceipt | None,
    reports_of: ReportsOf,
    *,
    is_live: bool = False,
) -> Json:
    """The leading task's summary, but with the whole job's verdict, steps and losses."""
    plan, task = history.plan, part and part.state
    summary = summarise_task(task, reports_of(task.id)) if task else {"verdict": None}
    if plan.tasks > 1:
        summary |= {"steps_done": history.steps_done, **losses_of(history), "quality": None}
        if is_live:
            summary |= {"verdict": None, "outcome": None, "reason": None}
        elif task and task.outcome == Verdict.ACCEPTED and not history.rounds:
            summary |= {"verdict": "unmerged", "reason": "no contribution could be merged"}
    cost_wei = -sum(x.state.net_wei(x.state.terms.requester) for x in history.tasks)
    begun = min(len(history.rounds) + 1, plan.rounds)
    return summary | {
        "trainers": plan.trainers,
        "planned_rounds": plan.rounds,
        "complete": history.is_complete,
        "rounds": [
            _round(history, round_, is_live=is_live)
            for round_ in range(begun)
            if any(history.tasks_in(Slot(round_, shard)) for shard in range(plan.trainers))
        ],
        "earlier_tasks": [
            summarise_task(x.state, reports_of(x.state.id)) for x in history.tasks if x is not part
        ],
        **amount("cost", cost_wei),
    }


def summarise_audit(tasks: Audited) -> Json:
    """Describe a job's audit, with the steps of all its tasks and the groups of each."""
    return dict(to_json(tasks[0][0].audit), steps=sum(_sampled_steps(*each) for each in tasks))


def _sampled_steps(spec: Spec, steps: int) -> int:
    return recomputed_steps(spec, steps) if spec.version == 2 else spec.audit.steps


def _round(history: JobHistory, round_: int, *, is_live: bool) -> Json:
    has_adapter = round_ < len(history.rounds)
    shards = []
    for slot in (Slot(round_, shard) for shard in range(history.plan.trainers)):
        task = tries[-1].state if (tries := history.tasks_in(slot)) else None
        fate = history.status(slot, is_live=is_live)
        shards.append(
            {
                "shard": slot.shard + 1,
                "task": task and to_json(task.id),
                "trainer": task and task.trainer,
                "fate": fate,
                "why_left_out": WHY_LEFT_OUT.get(fate),
                "failed": [{"trainer": x, "how": how} for x, how in history.failed_trainers(slot)],
            }
        )
    return {
        "round": round_ + 1,
        "adapter": to_json(history.rounds[round_].adapter) if has_adapter else None,
        "step": history.steps_after(round_) if has_adapter else None,
        "loss": loss_after_round(history, round_) if has_adapter else None,
        "shards": shards,
    }


def loss_after_round(history: JobHistory, round_: int) -> float | None:
    """The held-out loss after a round. A merged adapter's is measured as the next round starts."""
    if len(used := history.used(round_)) == 1:
        return _first_loss(used, "loss_after")
    is_last = round_ + 1 == len(history.rounds)
    return None if is_last else _first_loss(history.used(round_ + 1), "loss_before")


def losses_of(history: JobHistory) -> Json:
    """The held-out losses before and after the job, as verifiers measured them: both or neither."""
    before = after = None
    if history.rounds:
        before = _first_loss(history.used(0), "loss_before")
        after = loss_after_round(history, len(history.rounds) - 1)
    if before is None or after is None:
        before = after = None
    return {"loss_before": before, "loss_after": after}


def _first_loss(parts: Sequence[AnyTaskReceipt], name: str) -> float | None:
    losses = (median_losses(part.state)[name] for part in parts)
    return next((loss for loss in losses if loss is not None), None)
