"""Files and fine-tuning jobs as the objects that OpenAI's clients expect."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from node.api.openai.job_manager import JobManager
from node.api.openai.job_records import FineTuningJob, FineTuningStatus
from node.api.openai.uploads import FILE_PREFIX, PURPOSE, Upload
from node.common.summaries import Json
from node.jobs.records import Job
from node.jobs.request import USUAL_RATE
from node.jobs.rounds import history_of
from protocol import pay
from protocol.receipt import ADAPTER_FILE, CONFIG_FILE, CONTRIBUTIONS_FOLDER

RESULT_PURPOSE = "fine-tune-results"
ORGANIZATION = "peertune"


@dataclass(frozen=True)
class FileObject:
    """An upload or a result's file, as the files API lists and serves it."""

    id: str
    filename: str
    purpose: str
    size_bytes: int
    created_at: int
    path: Path

    def to_json(self) -> Json:
        return {
            "object": "file",
            "id": self.id,
            "filename": self.filename,
            "purpose": self.purpose,
            "bytes": self.size_bytes,
            "created_at": self.created_at,
            "status": "processed",  # Its rows are judged by the job, which knows the model.
            "status_details": None,
            "expires_at": None,
        }


def uploaded_file(manager: JobManager, upload: Upload) -> FileObject:
    path = manager.uploads.path(upload)
    return FileObject(
        upload.id, upload.filename, PURPOSE, upload.size_bytes, upload.created_at, path
    )


def result_files(manager: JobManager, record: FineTuningJob) -> list[FileObject]:
    """List an ended job's files. One that stopped early delivers what there is."""
    ending, job = record.ending, manager.job_of(record)
    if ending is None or job is None or not job.rounds:
        return []
    return files_in(
        manager.requester.results.folder(job), f"{FILE_PREFIX}{ending.stamp}-", ending.at
    )


def result_file_id(prefix: str, name: str) -> str:
    return prefix + name.replace("/", "-")  # An id is one segment of a URL's path.


def files_in(folder: Path, id_prefix: str, created_at: float) -> list[FileObject]:
    """List a result folder: the weights first, then their config, then the rest by name."""
    files = []
    for path in (*folder.glob("[!.]*"), *folder.glob(f"{CONTRIBUTIONS_FOLDER}/[!.]*")):
        with suppress(FileNotFoundError):  # The folder is the user's to delete.
            if path.is_file():
                name, size = str(path.relative_to(folder)), path.stat().st_size
                file_id = result_file_id(id_prefix, name)
                files.append(FileObject(file_id, name, RESULT_PURPOSE, size, int(created_at), path))
    first = {ADAPTER_FILE: 0, CONFIG_FILE: 1}
    return sorted(files, key=lambda file: (first.get(file.filename, len(first)), file.filename))


def job_object(manager: JobManager, record: FineTuningJob) -> Json:
    params, request, ending = record.params, record.request, record.ending
    job, status = manager.job_of(record), manager.status(record)
    delivered = job if status == FineTuningStatus.SUCCEEDED else None
    hyperparameters = {
        "n_epochs": "auto" if request.steps else int(request.epochs),
        "batch_size": request.batch_size,
        "learning_rate_multiplier": round(request.peak_rate / USUAL_RATE, 12),
    }
    error = None
    if ending is not None and status == FineTuningStatus.FAILED:
        error = {"code": ending.code, "message": ending.message, "param": ending.param}
    return {
        "object": "fine_tuning.job",
        "id": record.id,
        "status": status,
        "error": error,
        "created_at": int(record.created_at),
        "finished_at": ending and int(ending.at),
        "estimated_finish": None,
        "organization_id": ORGANIZATION,
        "model": params.model,
        "training_file": params.training_file,
        "validation_file": params.validation_file,
        "hyperparameters": hyperparameters,
        "method": {"type": "supervised", "supervised": {"hyperparameters": hyperparameters}},
        "seed": request.seed,
        "metadata": params.metadata,
        "integrations": [],
        "user_provided_suffix": params.suffix,
        "fine_tuned_model": delivered and model_name(record, delivered),
        "trained_tokens": delivered and _trained_tokens(manager, delivered),
        "result_files": [file.id for file in result_files(manager, record)],
        "peertune_job": job and job.id,
    }


def model_name(record: FineTuningJob, job: Job) -> str:
    return f"ft:{record.params.model}:{ORGANIZATION}:{record.params.suffix or ''}:{job.id}"


def _trained_tokens(manager: JobManager, job: Job) -> int:
    tasks = history_of(job, manager.chain.state).audited
    return sum(pay.training_tokens(spec) * steps_done // spec.steps for spec, steps_done in tasks)
