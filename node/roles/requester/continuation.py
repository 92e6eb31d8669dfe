"""What a job takes over from an earlier one of this home, if it has the same rows and seed."""

from pathlib import Path

from node.chain.state import ChainState
from node.common.concurrency import in_thread
from node.jobs.request import JobRequest
from node.jobs.rounds import history_of
from node.jobs.store import JobStore
from protocol.hashing import content_hash, digest
from protocol.identity import Keys
from protocol.job_history import JobHistory
from protocol.receipt import ADAPTER_FILE
from protocol.task import Origin, Spec


async def job_that_gave(
    state: ChainState, jobs: JobStore, adapter: str | None
) -> JobHistory | None:
    """Find this home's job as it stood when it gave `adapter`. A receipt alone is not trusted."""
    if adapter is None:
        return None
    adapter_hash = await in_thread(lambda: content_hash(Path(adapter, ADAPTER_FILE).read_bytes()))
    for job in reversed(jobs.all()):
        for number, round_ in enumerate(job.rounds, 1):
            if round_.adapter == adapter_hash:
                return history_of(job.with_progress(rounds=job.rounds[:number]), state)
    return None


def salt_key(keys: Keys, request: JobRequest) -> bytes:
    """The key of the rows' salts: the same for the same seed, and known only to this home."""
    return digest("salt key", keys.peer_seed, str(request.seed).encode())


def earlier_origin(state: ChainState, jobs: JobStore, spec: Spec) -> Origin | None:
    """The task that split an earlier job with these rows and seed, so that one can be repeated."""
    for first in (job.postings[0] for job in jobs.all() if job.postings):
        is_alike = (first.spec.data, first.spec.version) == (spec.data, state.version)
        if is_alike and first.task in state.tasks:
            return first.spec.origin or Origin(first.task, first.spec.body_hash)
    return None


def rows_done(before: JobHistory | None, spec: Spec, trainers: int) -> int:
    """How far `before` came in the order of rows that `spec` has too."""
    if before is None or spec.origin is None:
        return 0
    earlier = before.plan.whole
    if (earlier.data, before.plan.trainers) != (spec.data, trainers):
        return 0
    return earlier.skipped_rows + before.steps_done * earlier.recipe.batch_size
