"""The stored record of each fine-tuning job that an OpenAI client has asked for."""

from enum import StrEnum

from node.api.openai.params import JobParams
from node.jobs.request import JobRequest
from protocol.codec import Record, TaggedRecord

JOB_PREFIX = "ftjob-"


class FineTuningStatus(StrEnum):
    """A fine-tuning job's status, in OpenAI's words."""

    VALIDATING_FILES = "validating_files"
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


class FinalStatus(Record, frozen=True):
    """How and when a fine-tuning job ended, with the error's code if it failed."""

    status: FineTuningStatus
    message: str
    at: float
    stamp: str  # The result files' ids begin with it.
    code: str | None = None
    param: str | None = None


class FineTuningJob(TaggedRecord, frozen=True):
    """A client's request for a fine-tuning job, and what became of it.

    It exists before the requester's `Job` does, and even if there is never one.
    """

    TAG = "Order"

    id: str
    created_at: float
    params: JobParams
    request: JobRequest
    idempotency_key: str | None
    tries: tuple[int, ...]  # The retry counts of the requests that were answered with it.
    tried_at: float
    job: str | None = None  # Written before the job starts, so that no second one ever does.
    started_at: float | None = None
    is_cancelled: bool = False
    ending: FinalStatus | None = None
