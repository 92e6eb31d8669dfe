"""What a job takes over from an earlier one of this home, if it has the same rows and seed."""

from pathlib import Path

from msgspec.structs import replace

from node.common.concurrency import in_thread
from node.jobs.request import JobRequest
from node.jobs.rounds import history_of
from node.jobs.store import JobStore
from node.peer.context import Peer
from protocol.hashing import content_hash, digest
from protocol.job_history import JobHistory
from protocol.receipt import ADAPTER_FILE
from protocol.task import Origin, Spec


async def job_behind(peer: Peer, book: JobStore, adapter: str | None) -> JobHistory | None:
    """This home's job as it stood when it gave `adapter`. A receipt could be anyone's invention."""
    if adapter is None:
        return None
    adapter_hash = await in_thread(lambda: content_hash(Path(adapter, ADAPTER_FILE).read_bytes()))
    for job in reversed(book.all()):
        for number, round_ in enumerate(job.rounds, 1):
            if round_.adapter == adapter_hash:
                return history_of(replace(job, rounds=job.rounds[:number]), peer.chain.state)
    return None


def salt_key(peer: Peer, request: JobRequest) -> bytes:
    """The same rows and seed get the same commitment, which only this home can work out."""
    return digest("salt key", peer.keys.peer_seed, str(request.seed).encode())


def earlier_origin(peer: Peer, book: JobStore, spec: Spec) -> Origin | None:
    """With an earlier job's rows and seed comes its split, so that a job can be repeated."""
    for first in (job.postings[0] for job in book.all() if job.postings):
        if first.spec.data == spec.data and first.task in peer.chain.state.tasks:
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
