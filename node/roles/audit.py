"""One group's check of a task, from fetching the evidence to a finding.

Drawn verifiers do this, and so does a requester that wants to check its verifiers.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import trio

from node.common.concurrency import background_tasks, in_thread
from node.peer.blob_store import T, as_it_is
from node.peer.context import Peer
from node.roles.task_inputs import fetch_adapter, gather_assignment
from node.store.row_files import read_held_out_rows
from node.worker.messages import Assignment, CheckForm, CheckWork, Finding, Worker
from protocol.errors import PeerError
from protocol.ledger import Task
from protocol.messages import Item, Want
from protocol.open_recipe import as_trained
from protocol.opening import max_opening_bytes
from protocol.pay import fault_in_terms
from protocol.rows import max_bundle_bytes
from protocol.votes import MAX_DISTANCE, Ballot, Reason, Verdict


class AuditRun:
    def __init__(
        self, peer: Peer, worker: Worker, task: Task, group: int, model_folder: Path, until: int
    ) -> None:
        """Evidence that has not arrived by chain time `until` counts as withheld."""
        self._peer = peer
        self._worker = worker
        self._task = task
        self._group = group
        self._model_folder = model_folder
        check = task.checks[group]
        # Seats pass evidence on, so a party cannot single one out by refusing it.
        self._seats = [seat.holder for seat in check.seats]
        self._sources = [str(task.trainer), *self._seats]
        self._until = until

    async def run(self) -> Finding:
        """Raises `LocalError` if this machine fails."""
        began_late = self._peer.chain.state.head.time > self._until
        try:
            return await self._check()
        except PeerError as error:
            if began_late:
                detail = "this node began too late to wait for the evidence"
                return Finding(Ballot(Verdict.UNDECIDED, Reason.OWN_FAILURE), detail)
            return Finding(Ballot(Verdict.WITHHELD, Reason.NOT_OPENED), str(error))

    async def _check(self) -> Finding:
        peer, task, sources, until = self._peer, self._task, self._sources, self._until
        commitment, check = task.commitment, task.checks[self._group]
        assert commitment and check.seed

        spec = await peer.spec_of(task, sources, until)
        if fault := fault_in_terms(task.terms, spec, peer.network_file.tariff, peer.rules):
            return Finding(Ballot(Verdict.UNDECIDED, Reason.UNFAIR_TERMS), fault)
        try:
            await peer.split_seed(task, spec)
        except PeerError as error:
            return Finding(Ballot(Verdict.UNDECIDED, Reason.UNFAIR_TERMS), str(error))
        try:
            spec = as_trained(spec, commitment)
        except PeerError as error:
            return Finding(Ballot(Verdict.MALFORMED, Reason.FORM, MAX_DISTANCE), str(error))
        assignment = await gather_assignment(peer, task, spec, self._model_folder, sources, until)
        adapter = Want(task.id, Item.ADAPTER)
        await fetch_adapter(peer, adapter, spec, commitment.adapter_hash, sources, until)

        opening_want, max_bytes = Want(task.id, Item.OPENING, self._group), max_opening_bytes(spec)
        held_out_file: str | None = None
        held_out_settled, opening_settled = trio.Event(), trio.Event()
        no_opening: PeerError | None = None

        async def fetch_held_out() -> None:
            nonlocal held_out_file
            with suppress(PeerError):  # Then quality counts as 1.
                if self._group == 0:
                    held_out_file = await self._held_out_file(assignment)
            held_out_settled.set()

        async def with_opening(use: Callable[[Path], Awaitable[T]]) -> T:
            return await peer.blob_store.obtain(
                opening_want, sources, use, max_bytes=max_bytes, until=until
            )

        async def fetch_opening() -> None:
            nonlocal no_opening
            try:
                if task.terms.audited:
                    await with_opening(as_it_is)
            except PeerError as error:
                no_opening = error
            opening_settled.set()

        async def check_work(opening: Path | None) -> Finding:
            assert check.seed
            await held_out_settled.wait()
            opening_file = None if opening is None else str(opening)
            order = CheckWork(
                assignment,
                commitment,
                self._group,
                check.seed,
                check.appeal_seed,
                opening_file,
                held_out_file,
            )
            return await self._worker.run(order, Finding)

        # Side by side: neither a silent party nor a busy worker may use up the other party's time.
        async with background_tasks(fetch_held_out, fetch_opening):
            try:
                form = await self._worker.run(CheckForm(assignment), Finding)
            except PeerError as error:
                return Finding(Ballot(Verdict.UNDECIDED, Reason.UNFAIR_TERMS), str(error))
            if form.ballot.verdict != Verdict.ACCEPTED:
                return form
            await opening_settled.wait()
            if no_opening is not None:
                raise no_opening
            return await (with_opening(check_work) if task.terms.audited else check_work(None))

    async def _held_out_file(self, assignment: Assignment) -> str:
        spec = assignment.spec

        async def check(path: Path) -> str:
            await in_thread(lambda: read_held_out_rows(path, spec, assignment.split_seed))
            return str(path)

        return await self._peer.blob_store.obtain(
            Want(self._task.id, Item.HELD_OUT_ROWS),
            [self._task.terms.requester, *self._seats],
            check,
            max_bytes=max_bundle_bytes(spec.data),
            until=self._until,
        )
