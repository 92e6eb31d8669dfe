"""The optimiser's moments, which each of a job's tasks hands on to its shard's next."""

from contextlib import suppress

from msgspec.structs import replace

from node.jobs.folder import JobFolder
from protocol.codec import decode
from protocol.errors import PeerError
from protocol.job_history import JobHistory, TaskReceiptV2
from protocol.job_plan import Slot
from protocol.receipt import handed_on
from protocol.task import StartMoments
from protocol.v2.log import LogSummary, read_moments


def with_summary(part: TaskReceiptV2, folder: JobFolder) -> TaskReceiptV2:
    """Add the hashes that show which moments the task handed on, if the home has them."""
    if part.state.commitment is None:
        return part
    try:
        data = folder.step_roots(part.state.commitment.log_root).read_bytes()
        summary = decode(data, LogSummary)
    except (FileNotFoundError, PeerError):
        return part
    return replace(
        part, last_window_root=summary.windows[-1].root, moments_hash=summary.moments_hash
    )


def start_moments(history: JobHistory, folder: JobFolder, slot: Slot) -> StartMoments | None:
    """Return the moments that the slot's task starts from, if the home has usable ones."""
    if moments := _last_handed_on(history, folder, slot):
        # Only seats that did not check could have let others through, and no trainer takes them.
        with suppress(FileNotFoundError, PeerError):
            data = folder.moments(moments.hash).read_bytes()
            read_moments(data, history.plan.whole, moments.steps)
            return moments
    return None


def delete_spent_moments(history: JobHistory, folder: JobFolder) -> None:
    """Keep only those that the next round starts from."""
    slots = (Slot(len(history.rounds), shard) for shard in range(history.plan.trainers))
    latest = (_last_handed_on(history, folder, slot) for slot in slots)
    folder.delete_moments(but=[each.hash for each in latest if each])


def _last_handed_on(history: JobHistory, folder: JobFolder, slot: Slot) -> StartMoments | None:
    part = history.last_used(slot)
    return handed_on(with_summary(part, folder)) if isinstance(part, TaskReceiptV2) else None
