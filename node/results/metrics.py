"""A result's metrics.json."""

import json
from collections.abc import Sequence

from node.common.summaries import Json
from node.jobs.events import JobEvent, curve_of
from node.jobs.outcome import losses_of
from node.jobs.records import Job
from protocol.job_history import JobHistory
from protocol.jsonform import to_json
from protocol.rows import held_out_count


def metrics_of(job: Job, history: JobHistory, events: Sequence[JobEvent]) -> Json:
    """Build the content of metrics.json, for a job that has an adapter."""
    steps_done = history.steps_done
    losses = {event.steps_done or 0: event.loss for event in curve_of(events)}
    merged = (
        {"merged_held_out": to_json(job.result.merged_held_out)} if job.plan.trainers > 1 else {}
    )
    return {
        "version": 1,
        "shape": job.quote.shape,
        "steps": steps_done,
        "held_out": held_out_losses(history),
        **merged,
        "eval_file": to_json(job.result.evaluation),
        "training_loss": [
            {"step": x, "loss": losses[x]} for x in sorted(losses) if x <= steps_done
        ],
    }


def held_out_losses(history: JobHistory) -> Json | None:
    """Return the held-out losses, if verifiers measured both the job's start and its adapter."""
    losses = losses_of(history)
    if losses["loss_before"] is None:
        return None
    return {"rows": held_out_count(history.plan.whole.data.rows), **losses}


def json_file(document: Json) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"
