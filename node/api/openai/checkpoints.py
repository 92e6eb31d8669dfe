"""A job's rounds as OpenAI's checkpoints. Each one's files are written when first asked for."""

import re

from node.api.openai.job_manager import JobManager
from node.api.openai.objects import File, files_in, model_name, result_file_id
from node.api.openai.orders import ORDER_PREFIX, Order
from node.api.openai.uploads import FILE_PREFIX
from node.common.summaries import Json
from node.jobs.events import curve_of
from node.jobs.folder import JobFolder
from node.jobs.outcome import loss_after_round
from node.jobs.rounds import history_of
from node.results.write import checkpoint_names
from protocol.job_history import JobHistory

_FILE_ID = re.compile(rf"({FILE_PREFIX}(\w+)-checkpoint-([0-9]{{1,4}})-).+")


def checkpoint_prefix(order: Order) -> str:
    return f"ftckpt-{_stamp(order)}-"


def checkpoints_of(desk: JobManager, order: Order) -> dict[str, Json]:
    """By id."""
    job = desk.job_of(order)
    if job is None:
        return {}
    history, folder = history_of(job, desk.chain.state), JobFolder(desk.home, job.id)
    losses = {line.steps_done: line.loss for line in curve_of(desk.requester.jobs.events(job.id))}
    found = {}
    for round_, names in enumerate(checkpoint_names(history, folder)):
        number, step = round_ + 1, history.steps_after(round_)
        checkpoint_id = f"{checkpoint_prefix(order)}{number:04}"
        file_prefix = f"{FILE_PREFIX}{_stamp(order)}-checkpoint-{number}-"
        held_out = loss_after_round(history, round_)
        found[checkpoint_id] = {
            "object": "fine_tuning.job.checkpoint",
            "id": checkpoint_id,
            "created_at": _made_at(history, round_),
            "fine_tuning_job_id": order.id,
            "fine_tuned_model_checkpoint": f"{model_name(order, job)}:ckpt-step-{step}",
            "step_number": step,
            "metrics": {"step": step, "train_loss": losses.get(step), "valid_loss": held_out},
            "peertune_checkpoint": number,
            "result_files": [result_file_id(file_prefix, name) for name in names],
        }
    return found


async def checkpoint_file(desk: JobManager, file_id: str) -> File | None:
    match = _FILE_ID.fullmatch(file_id)
    order = desk.orders.get(ORDER_PREFIX + match[2]) if match else None
    job = desk.job_of(order) if order else None
    if match is None or job is None or not 1 <= (number := int(match[3])) <= len(job.rounds):
        return None
    made_at = _made_at(history_of(job, desk.chain.state), number - 1)
    files = files_in(await desk.requester.results.checkpoint(job, number), match[1], made_at)
    return next((file for file in files if file.id == file_id), None)


def _stamp(order: Order) -> str:
    return order.id.removeprefix(ORDER_PREFIX)


def _made_at(history: JobHistory, round_: int) -> int:
    return max((part.state.closed_at for part in history.used(round_)), default=0)
