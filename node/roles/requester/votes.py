"""The verifiers' signed votes on a job's tasks, which let its receipt be checked with no chain."""

from contextlib import suppress
from pathlib import Path

import trio

from node.chain.interface import Chain
from node.common.summaries import Reports
from node.jobs.records import Job
from node.jobs.store import JobStore
from node.peer.blob_store import KEEP_S, BlobStore
from node.peer.messenger import Messenger
from protocol.errors import PeerError
from protocol.messages import Item, Report, Want
from protocol.receipt import AnyReport, has_signed_verdict, is_faithful, voters
from protocol.v2.messages import ShareReport
from protocol.v2.state import TaskV2
from protocol.versions import AnyTask

_TIMEOUT_S = 15


class VoteCollector:
    """Fetches each verifier's signed vote, and keeps it with the job."""

    def __init__(
        self, chain: Chain, messenger: Messenger, blob_store: BlobStore, jobs: JobStore
    ) -> None:
        self._chain = chain
        self._messenger = messenger
        self._blob_store = blob_store
        self._jobs = jobs
        self._unsealed: dict[bytes, Reports] = {}  # The dashboard asks every few seconds.

    def of(self, task_id: bytes) -> Reports:
        if task_id not in self._unsealed:
            kept = self._jobs.votes(task_id)
            task = self._chain.state.tasks[task_id]
            found = (self._unseal(task, each) for each in kept.reports) if kept else ()
            self._unsealed[task_id] = {(x.group, signer): x for signer, x in found if signer}
        return self._unsealed[task_id]

    def _unseal(self, task: AnyTask, sealed: bytes) -> tuple[str | None, AnyReport]:
        if isinstance(task, TaskV2):
            return self._messenger.unseal_stored(sealed, ShareReport, 2)
        return self._messenger.unseal_stored(sealed, Report, 1)

    async def fetch_once(self, task: AnyTask) -> None:
        if self._jobs.votes(task.id) is None:
            await self._fetch(task)

    async def fetch_missing(self, job: Job) -> None:
        """Try again for the adapter's tasks that have too few, as when this node was cut off."""
        state, rules = self._chain.state, self._chain.contracts.rules
        used = (state.tasks[x] for each in job.rounds for x in each.tasks if x in state.tasks)
        async with trio.open_nursery() as nursery:
            for task in used:
                is_kept = state.head.time < task.closed_at + KEEP_S
                if is_kept and not has_signed_verdict(task, self.of(task.id), rules):
                    nursery.start_soon(self._fetch, task)

    async def _fetch(self, task: AnyTask) -> None:
        """Ask each verifier. One that is gone leaves its vote unsigned here; the chain has it."""
        kept, held = self._jobs.votes(task.id), self.of(task.id)
        reports = list(kept.reports if kept else ())
        until = self._chain.state.head.time + _TIMEOUT_S

        async def fetch(group: int, holder: str) -> None:
            async def check(path: Path) -> bytes:
                sealed = path.read_bytes()
                signer, report = self._unseal(task, sealed)
                if (signer, report.group) != (holder, group) or not is_faithful(
                    report, task, holder
                ):
                    raise PeerError("it is not the vote that this verifier revealed")
                return sealed

            want = Want(task.id, Item.REPORT, group)
            path = self._blob_store.path(want).with_suffix(f".{holder}")
            with suppress(PeerError):
                sealed = await self._blob_store.obtain(
                    want, [holder], check, max_bytes=4096, until=until, path=path
                )
                reports.append(sealed)

        async with trio.open_nursery() as nursery:
            for group, holder in voters(task):
                if (group, holder) not in held:
                    nursery.start_soon(fetch, group, holder)
        self._jobs.save_votes(task.id, tuple(sorted(reports)))
        self._unsealed.pop(task.id, None)
