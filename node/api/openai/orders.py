"""The stored record of each job that a client has asked for."""

from enum import StrEnum

from node.api.openai.params import JobParams
from node.jobs.request import JobRequest
from protocol.codec import Record, TaggedRecord

ORDER_PREFIX = "ftjob-"


class Status(StrEnum):
    VALIDATING_FILES = "validating_files"
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Ending(Record, frozen=True):
    status: Status
    message: str
    at: float
    stamp: str  # The result files' ids begin with it.
    code: str | None = None
    param: str | None = None


class Order(TaggedRecord, frozen=True):
    """It exists before its job does, and even if there is never one."""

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
    ending: Ending | None = None
