"""A job's rounds as OpenAI's checkpoints. Each one's files are written when first asked for."""

import re

from node.api.openai.job_manager import JobManager
from node.api.openai.job_records import JOB_PREFIX, FineTuningJob
from node.api.openai.objects import FileObject, files_in, model_name, result_file_id
from node.api.openai.uploads import FILE_PREFIX
from node.common.summaries import Json
from node.jobs.events import curve_of
from node.jobs.folder import JobFolder
from node.jobs.outcome import loss_after_round
from node.jobs.rounds import history_of
from node.results.write import checkpoint_names
from protocol.job_history import JobHistory

_FILE_ID = re.compile(rf"({FILE_PREFIX}(\w+)-checkpoint-([0-9]{{1,4}})-).+")


def checkpoint_prefix(record: FineTuningJob) -> str:
    return f"ftckpt-{_id_suffix(record)}-"


def checkpoints_of(manager: JobManager, record: FineTuningJob) -> dict[str, Json]:
    """Map each checkpoint's id to its object."""
    job = manager.job_of(record)
    if job is None:
        return {}
    history, folder = history_of(job, manager.chain.state), JobFolder(manager.home, job.id)
    losses = {
        line.steps_done: line.loss for line in curve_of(manager.requester.jobs.events(job.id))
    }
    found = {}
    for round_, names in enumerate(checkpoint_names(job, history, folder)):
        number, step = round_ + 1, history.steps_after(round_)
        checkpoint_id = f"{checkpoint_prefix(record)}{number:04}"
        file_prefix = f"{FILE_PREFIX}{_id_suffix(record)}-checkpoint-{number}-"
        held_out = loss_after_round(history, round_)
        found[checkpoint_id] = {
            "object": "fine_tuning.job.checkpoint",
            "id": checkpoint_id,
            "created_at": _created_at(history, round_),
            "fine_tuning_job_id": record.id,
            "fine_tuned_model_checkpoint": f"{model_name(record, job)}:ckpt-step-{step}",
            "step_number": step,
            "metrics": {"step": step, "train_loss": losses.get(step), "valid_loss": held_out},
            "peertune_checkpoint": number,
            "result_files": [result_file_id(file_prefix, name) for name in names],
        }
    return found


async def checkpoint_file(manager: JobManager, file_id: str) -> FileObject | None:
    match = _FILE_ID.fullmatch(file_id)
    record = manager.records.get(JOB_PREFIX + match[2]) if match else None
    job = manager.job_of(record) if record else None
    if match is None or job is None or not 1 <= (number := int(match[3])) <= len(job.rounds):
        return None
    created_at = _created_at(history_of(job, manager.chain.state), number - 1)
    files = files_in(await manager.requester.results.checkpoint(job, number), match[1], created_at)
    return next((file for file in files if file.id == file_id), None)


def _id_suffix(record: FineTuningJob) -> str:
    return record.id.removeprefix(JOB_PREFIX)


def _created_at(history: JobHistory, round_: int) -> int:
    return max((part.state.closed_at for part in history.used(round_)), default=0)
