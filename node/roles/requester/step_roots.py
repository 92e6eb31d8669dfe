"""The steps' roots of a job's exact tasks, which let a replay name the first step that differs."""

from contextlib import suppress
from pathlib import Path

import trio

from node.chain.interface import Chain
from node.common.concurrency import in_thread
from node.common.files import link_or_copy
from node.jobs.handle import JobHandle
from node.peer.blob_store import KEEP_S, BlobStore
from node.store.step_roots import ROOT_BYTES, parse_step_roots
from protocol.errors import PeerError
from protocol.ledger import Task
from protocol.messages import Item, Want
from protocol.votes import Verdict

_TIMEOUT_S = 15


class StepRootCollector:
    """Fetches each accepted task's step roots, and keeps them with the job.

    Nobody is paid for them and a replay can do without, so it soon gives up.
    """

    def __init__(self, chain: Chain, blob_store: BlobStore) -> None:
        self._chain = chain
        self._blob_store = blob_store

    async def fetch(self, handle: JobHandle, task: Task) -> None:
        """Ask the trainer, and then the verifiers who saw them in its opening."""
        commitment, now = task.commitment, self._chain.state.head.time
        if handle.job.quote.replay is None or commitment is None or task.trainer is None:
            return
        kept = handle.folder.step_roots(commitment.log_root)
        if kept.exists() or not commitment.steps_done or now > task.closed_at + KEEP_S:
            return

        async def check(path: Path) -> Path:
            await in_thread(lambda: parse_step_roots(path.read_bytes(), commitment))
            return path

        # A node that trained an exact task, or accepted one, knows this item. Others may not.
        seats = [seat for each in task.checks for seat in each.seats] if task.terms.audited else []
        accepting = (x.holder for x in seats if x.ballot and x.ballot.verdict == Verdict.ACCEPTED)
        with suppress(PeerError):
            fetched = await self._blob_store.obtain(
                Want(task.id, Item.STEP_ROOTS),
                list(dict.fromkeys([task.trainer, *accepting])),
                check,
                max_bytes=ROOT_BYTES * commitment.steps_done,
                until=now + _TIMEOUT_S,
            )
            await in_thread(lambda: link_or_copy(fetched, kept))

    async def fetch_missing(self, handle: JobHandle) -> None:
        """Try again for the adapter's tasks that have none, as when this node was cut off."""
        tasks = self._chain.state.tasks
        async with trio.open_nursery() as nursery:
            for task_id in (x for each in handle.job.rounds for x in each.tasks if x in tasks):
                nursery.start_soon(self.fetch, handle, tasks[task_id])
