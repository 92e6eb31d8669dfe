"""Fetches and validates what a task is trained or checked on: its spec, rows and adapters."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import trio

from contracts.rpc import ChainError
from node.chain.interface import Chain
from node.chain.reconcile import RETRY_S
from node.common.concurrency import in_thread
from node.common.files import read_frame, write_atomically
from node.peer.blob_store import BlobStore, unchecked
from node.peer.messenger import Messenger
from node.store.row_files import read_held_out_rows, read_training_rows
from node.worker.messages import Assignment
from protocol.adapter import max_adapter_bytes
from protocol.errors import PeerError
from protocol.messages import Item, Want, announcement_kind
from protocol.opening import OpeningHeader, max_frame_bytes, max_opening_bytes
from protocol.rows import Split, max_bundle_bytes, split_block
from protocol.task import Spec
from protocol.v2.log import LogSummary, max_summary_bytes, moments_bytes, parse_summary
from protocol.v2.state import TaskV2
from protocol.versions import AnyTask

T = TypeVar("T")


class TaskInputs:
    """A task's inputs, from this node's disk or else from one of the `sources`.

    Each method raises `PeerError` if nothing valid has come by chain time `until`.
    """

    def __init__(self, chain: Chain, messenger: Messenger, blob_store: BlobStore) -> None:
        self._chain = chain
        self._messenger = messenger
        self._blob_store = blob_store

    async def spec(self, task: AnyTask, sources: Sequence[str], until: int) -> Spec:
        async def read(path: Path) -> Spec:
            sealed = path.read_bytes()
            spec = self._messenger.unseal(sealed, announcement_kind(sealed))[1].spec
            if spec.hash != task.terms.spec_hash:
                raise PeerError("it is not this task's")
            return spec

        want = Want(task.id, Item.ANNOUNCEMENT)
        return await self._blob_store.obtain(want, sources, read, max_bytes=2**16, until=until)

    async def split_seed(self, task: AnyTask, spec: Spec) -> bytes:
        """The block hash that picks the held-out rows.

        Raises `PeerError` if the task's rows could have been chosen to suit it.
        """
        return await self.block_hash(split_block(task, spec, self._chain.state.tasks))

    async def block_hash(self, block: int) -> bytes:
        while True:
            with suppress(ChainError):  # An outage must not use up a role's attempts.
                return await self._chain.block_hash(block)
            await trio.sleep(RETRY_S)

    async def assignment(
        self, task: AnyTask, spec: Spec, model_folder: Path, sources: Sequence[str], until: int
    ) -> Assignment:
        """What a worker needs to know of the task, with its start adapter on disk."""
        start_file = None
        if spec.start_adapter is not None:
            want = Want(task.id, Item.START_ADAPTER)
            start_file = str(await self.adapter(want, spec, spec.start_adapter, sources, until))
        start_moments_file = None
        if spec.start_moments is not None:
            want = Want(task.id, Item.START_MOMENTS)
            start_moments_file = str(
                await self.moments(want, spec, spec.start_moments.hash, sources, until)
            )
        moments_file = str(self._blob_store.path(Want(task.id, Item.MOMENTS)))
        return Assignment(
            model_folder=str(model_folder),
            spec=spec,
            split_seed=await self.split_seed(task, spec),
            start_file=start_file,
            adapter_file=str(self._blob_store.path(Want(task.id, Item.ADAPTER))),
            start_moments_file=start_moments_file,
            moments_file=moments_file if spec.gives_moments else None,
        )

    async def adapter(
        self, want: Want, spec: Spec, content_hash: bytes, sources: Sequence[str], until: int
    ) -> Path:
        # Twice the honest size, so that an oversized adapter is seen and called malformed.
        max_bytes = 2 * max_adapter_bytes(spec.adapter_parameters)
        return await self._blob_store.obtain(
            want, sources, unchecked, max_bytes=max_bytes, until=until, expected_hash=content_hash
        )

    async def moments(
        self, want: Want, spec: Spec, content_hash: bytes, sources: Sequence[str], until: int
    ) -> Path:
        return await self._blob_store.obtain(
            want,
            sources,
            unchecked,
            max_bytes=moments_bytes(spec),
            until=until,
            expected_hash=content_hash,
        )

    async def log_summary(
        self, task: TaskV2, spec: Spec, sources: Sequence[str], until: int
    ) -> tuple[LogSummary, Path]:
        split_seed = await self.split_seed(task, spec)

        def read(path: Path) -> tuple[LogSummary, Path]:
            summary = parse_summary(path.read_bytes(), spec, task)
            Split(spec, summary.groups, split_seed)
            return summary, path

        return await self._blob_store.obtain(
            Want(task.id, Item.LOG_SUMMARY),
            sources,
            lambda path: in_thread(lambda: read(path)),
            max_bytes=max_summary_bytes(spec),
            until=until,
        )

    async def rows(
        self, want: Want, assignment: Assignment, sources: Sequence[str], until: int
    ) -> Path:
        """The training rows or the held-out rows, checked against the task's commitment."""
        spec = assignment.spec
        read = read_training_rows if want.item == Item.TRAINING_ROWS else read_held_out_rows

        async def validate(path: Path) -> Path:
            await in_thread(lambda: read(path, spec, assignment.split_seed))
            return path

        max_bytes = max_bundle_bytes(spec.data)
        return await self._blob_store.obtain(
            want, sources, validate, max_bytes=max_bytes, until=until
        )

    async def keep_step_roots(self, task: AnyTask, spec: Spec, opening: Path) -> None:
        """Keep the step roots of a checked opening, to serve if the trainer withholds them."""

        def write() -> None:
            with opening.open("rb") as file:
                header = read_frame(file, OpeningHeader, max_frame_bytes(spec))
            path = self._blob_store.path(Want(task.id, Item.STEP_ROOTS))
            write_atomically(path, header.step_roots)

        with suppress(OSError, PeerError):  # They are not worth a vote.
            await in_thread(write)

    async def opening(
        self,
        want: Want,
        spec: Spec,
        sources: Sequence[str],
        until: int,
        validate: Callable[[Path], Awaitable[T]],
    ) -> T:
        """What `validate` makes of a group's opening. On `PeerError`, others are asked."""
        max_bytes = max_opening_bytes(spec)
        return await self._blob_store.obtain(
            want, sources, validate, max_bytes=max_bytes, until=until
        )
