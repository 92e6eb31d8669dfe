"""The steps' roots of a job's exact tasks, which let a replay name the first step that differs."""

from contextlib import suppress
from pathlib import Path

import trio
from msgspec.structs import replace

from node.chain.interface import Chain
from node.common.concurrency import in_thread
from node.common.files import link_or_copy, write_atomically
from node.jobs.handle import JobHandle
from node.peer.blob_store import KEEP_S, BlobStore
from node.peer.task_inputs import TaskInputs
from node.store.step_roots import ROOT_BYTES, parse_step_roots
from protocol.codec import encode
from protocol.errors import PeerError
from protocol.messages import Item, Want
from protocol.v2.state import TaskV2
from protocol.versions import AnyTask
from protocol.votes import Verdict

_TIMEOUT_S = 15


class StepRootCollector:
    """Fetches each accepted task's step roots, and keeps them with the job.

    Nobody is paid for them and a replay can do without, so it soon gives up.
    """

    def __init__(self, chain: Chain, blob_store: BlobStore, inputs: TaskInputs) -> None:
        self._chain = chain
        self._inputs = inputs
        self._blob_store = blob_store

    async def fetch(self, handle: JobHandle, task: AnyTask) -> None:
        """Ask the trainer, and then the verifiers who saw them in its opening."""
        if isinstance(task, TaskV2):
            await self._fetch_summary(handle, task)
            return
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

    async def _fetch_summary(self, handle: JobHandle, task: TaskV2) -> None:
        """Keep the log's summary, which has the roots, and any moments that it names.

        They were normally fetched before the waiver.
        """
        assert task.commitment and task.trainer
        job, now, inputs = handle.job, self._chain.state.head.time, self._inputs
        spec = next(each.spec for each in job.postings if each.task == task.id)
        kept = handle.folder.step_roots(task.commitment.log_root)
        if kept.exists() or now > task.closed_at + KEEP_S:
            return
        sources, until = list(dict.fromkeys([task.trainer, *task.verifiers])), now + _TIMEOUT_S
        with suppress(PeerError):
            summary, _ = await inputs.log_summary(task, spec, sources, until)
            if (moments_hash := summary.moments_hash) is not None:
                with suppress(PeerError):
                    path = await inputs.moments(
                        Want(task.id, Item.MOMENTS),
                        spec,
                        moments_hash,
                        sources,
                        now + task.terms.dispute_s,
                    )
                    await in_thread(lambda: link_or_copy(path, handle.folder.moments(moments_hash)))
            write_atomically(kept, encode(replace(summary, groups=b"")))

    async def fetch_missing(self, handle: JobHandle) -> None:
        """Try again for the adapter's tasks that have none, as when this node was cut off."""
        tasks = self._chain.state.tasks
        async with trio.open_nursery() as nursery:
            for task_id in (x for each in handle.job.rounds for x in each.tasks if x in tasks):
                nursery.start_soon(self.fetch, handle, tasks[task_id])
