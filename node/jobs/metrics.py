"""A result's metrics.json."""

import json
from collections.abc import Sequence

from node.jobs.book import Job, Line
from node.jobs.summary import Json, summarise_task
from protocol.jsonform import to_json
from protocol.ledger import Task
from protocol.rows import held_out_count
from protocol.task import Spec


def metrics_of(job: Job, task: Task, lines: Sequence[Line]) -> Json:
    """For an accepted task."""
    assert task.commitment
    steps_done = task.commitment.steps_done
    # The story also holds the steps of trainers who failed.
    prefix = f"{job.spec.reposts} step {len(task.attempts)} "
    losses = {
        line.steps_done: line.loss
        for line in lines
        if line.key.startswith(prefix) and line.steps_done and line.steps_done <= steps_done
    }
    return {
        "version": 1,
        "shape": job.shape,
        "steps": steps_done,
        "held_out": held_out_losses(job.spec, task),
        "eval_file": to_json(job.evaluation),
        "training_loss": [{"step": step, "loss": losses[step]} for step in sorted(losses)],
    }


def held_out_losses(spec: Spec, task: Task) -> Json | None:
    """None if the rows never reached the verifiers."""
    summary = summarise_task(task, {})
    if summary["loss_before"] is None:
        return None
    losses = {name: summary[name] for name in ("loss_before", "loss_after")}
    return {"rows": held_out_count(spec.data.rows), **losses}


def json_file(document: Json) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"
