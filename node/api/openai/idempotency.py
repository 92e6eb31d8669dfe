"""Telling a client's automatic retry from a second, identical job.

The official client sends no idempotency key, only a count of its retries. Where that leaves a
doubt, the request is taken for a repeat, since that mistake costs nothing.
"""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from node.api.errors import ApiError
from node.api.openai.job_records import FineTuningJob
from node.api.openai.params import JobParams

RETRY_WINDOW_S = 3600  # The client waits ten minutes for a reply.
OVERTAKEN_WINDOW_S = 60
MAX_KEY_LENGTH = 255


@dataclass(frozen=True)
class HttpAttempt:
    """One HTTP request, of the several that a client's call makes if it retries."""

    key: str | None
    count: int | None  # None from a client that does not count.
    began_at: float

    @classmethod
    def from_headers(cls, headers: Mapping[str, str]) -> "HttpAttempt":
        key, count = headers.get("idempotency-key"), headers.get("x-stainless-retry-count")
        if key and len(key) > MAX_KEY_LENGTH:
            raise ApiError(f"The Idempotency-Key is over {MAX_KEY_LENGTH} characters.")
        if count is not None and not (count.isascii() and count.isdigit() and len(count) <= 9):
            raise ApiError("The header x-stainless-retry-count should be a number.")
        return cls(key or None, None if count is None else int(count), time.time())


def find_original(
    records: Iterable[FineTuningJob], params: JobParams, attempt: HttpAttempt
) -> FineTuningJob | None:
    """Find the job that an earlier attempt of the same call made. `records` are oldest first."""
    if attempt.key is not None:
        keyed = next((record for record in records if record.idempotency_key == attempt.key), None)
        if keyed is not None and keyed.params != params:
            message = f"This Idempotency-Key was used for {keyed.id}, with other parameters."
            raise ApiError(message, status=409, code="idempotency_key_reused")
        return keyed
    if attempt.count is None:
        return None
    window_s = RETRY_WINDOW_S if attempt.count else OVERTAKEN_WINDOW_S
    alike = [
        record
        for record in records
        if record.tried_at > attempt.began_at - window_s
        and record.idempotency_key is None
        and record.params == params
    ]
    # A first attempt is missing only from a job that its own retry made, by overtaking it.
    awaiting = [record for record in alike if attempt.count not in record.tries]
    candidates = awaiting or (alike if attempt.count else [])
    return candidates[-1] if candidates else None
