"""The verifiers' signed votes on a job's tasks, which let its receipt be checked with no chain."""

from contextlib import suppress
from pathlib import Path

import trio

from node.common.summaries import Reports
from node.jobs.store import Job, JobStore
from node.peer.blob_store import KEEP_S
from node.peer.context import Peer
from protocol.errors import PeerError
from protocol.ledger import Task
from protocol.messages import Item, Report, Want
from protocol.receipt import has_signed_verdict, is_faithful

_PATIENCE_S = 15


class VoteCollector:
    def __init__(self, peer: Peer, book: JobStore) -> None:
        self._peer = peer
        self._book = book
        self._unsealed: dict[bytes, Reports] = {}  # The dashboard asks every few seconds.

    def of(self, task_id: bytes) -> Reports:
        if task_id not in self._unsealed:
            kept = self._book.votes(task_id)
            found = (self._peer.unseal(each, Report) for each in kept.reports) if kept else ()
            self._unsealed[task_id] = {(x.group, signer): x for signer, x in found if signer}
        return self._unsealed[task_id]

    async def fetch_once(self, task: Task) -> None:
        if self._book.votes(task.id) is None:
            await self._fetch(task)

    async def fetch_missing(self, job: Job) -> None:
        """For the tasks in the adapter that have too few, as when this node was cut off."""
        state, group_size = self._peer.chain.state, self._peer.rules.group_size
        used = (state.tasks[x] for each in job.rounds for x in each.tasks if x in state.tasks)
        async with trio.open_nursery() as nursery:
            for task in used:
                is_kept = state.head.time < task.closed_at + KEEP_S
                if is_kept and not has_signed_verdict(task, self.of(task.id), group_size):
                    nursery.start_soon(self._fetch, task)

    async def _fetch(self, task: Task) -> None:
        """A verifier that is gone leaves its vote unsigned here. The chain still has it."""
        peer, kept, held = self._peer, self._book.votes(task.id), self.of(task.id)
        reports, until = (
            list(kept.reports if kept else ()),
            peer.chain.state.head.time + _PATIENCE_S,
        )

        async def fetch(group: int, holder: str) -> None:
            async def check(path: Path) -> bytes:
                sealed = path.read_bytes()
                signer, report = peer.unseal(sealed, Report)
                if (signer, report.group) != (holder, group) or not is_faithful(
                    report, task, holder
                ):
                    raise PeerError("it is not the vote that this verifier revealed")
                return sealed

            want = Want(task.id, Item.REPORT, group)
            path = peer.blob_store.path(want).with_suffix(f".{holder}")
            with suppress(PeerError):
                sealed = await peer.blob_store.obtain(
                    want, [holder], check, max_bytes=4096, until=until, path=path
                )
                reports.append(sealed)

        async with trio.open_nursery() as nursery:
            for group, each in enumerate(task.checks):
                for seat in each.seats:
                    if seat.ballot is not None and (group, seat.holder) not in held:
                        nursery.start_soon(fetch, group, seat.holder)
        self._book.keep_votes(task.id, tuple(sorted(reports)))
        self._unsealed.pop(task.id, None)
