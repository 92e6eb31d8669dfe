"""Gather what a worker needs before it can train or check a task."""

from collections.abc import Sequence
from pathlib import Path

from node.peer.blob_store import as_it_is
from node.peer.context import Peer
from node.worker.messages import Assignment
from protocol.adapter import max_adapter_bytes
from protocol.ledger import Task
from protocol.messages import Item, Want
from protocol.task import Spec


async def fetch_adapter(
    peer: Peer, want: Want, spec: Spec, content_hash: bytes, sources: Sequence[str], until: int
) -> Path:
    # Twice the honest size, so that an oversized adapter is seen and called malformed.
    max_bytes = 2 * max_adapter_bytes(spec.adapter_parameters)
    return await peer.blob_store.obtain(
        want, sources, as_it_is, max_bytes=max_bytes, until=until, expected_hash=content_hash
    )


async def gather_assignment(
    peer: Peer, task: Task, spec: Spec, model_folder: Path, sources: Sequence[str], until: int
) -> Assignment:
    start_file = None
    if spec.start_adapter is not None:
        want = Want(task.id, Item.START_ADAPTER)
        start_file = str(await fetch_adapter(peer, want, spec, spec.start_adapter, sources, until))
    return Assignment(
        model_folder=str(model_folder),
        spec=spec,
        split_seed=await peer.split_seed(task, spec),
        start_file=start_file,
        adapter_file=str(peer.blob_store.path(Want(task.id, Item.ADAPTER))),
    )
