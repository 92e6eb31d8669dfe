"""Fetch an accepted task's adapter, and decide when a job may go on without it."""

from pathlib import Path

from node.assignments import fetch_adapter
from node.jobs.store import Job, JobState
from node.peer.blob_store import KEEP_S
from node.peer.context import Peer
from protocol.errors import PeerError
from protocol.ledger import Task
from protocol.messages import Item, Want
from protocol.task import Spec

_TRY_S = 300
_LEAST_PROGRESS_BYTES = 2**20  # In a try. A trickle must not hold a round for ever.


async def fetch_accepted_adapter(peer: Peer, spec: Spec, task: Task) -> Path:
    """Raises `PeerError` after two idle tries in a row: one can pass while this node is offline."""
    assert task.commitment and task.trainer
    want, adapter_hash = Want(task.id, Item.ADAPTER), task.commitment.adapter_hash
    sources = list(dict.fromkeys([task.trainer, *task.verifiers]))
    most_bytes, idle_tries = peer.custody.bytes_under_way(want), 0
    while True:
        try:
            until = peer.chain.state.head.time + _TRY_S
            return await fetch_adapter(peer, want, spec, adapter_hash, sources, until)
        except PeerError:
            held_bytes = peer.custody.bytes_under_way(want)
            idle_tries = 0 if held_bytes >= most_bytes + _LEAST_PROGRESS_BYTES else idle_tries + 1
            most_bytes = max(most_bytes, held_bytes)
            if idle_tries == 2:
                raise


def can_spare(job: Job, task: Task, now: int, *, round_has_another: bool) -> bool:
    """A last round holds no other up, so it asks for as long as peers keep an adapter."""
    if job.state == JobState.CANCELLING:
        return round_has_another or bool(job.rounds)
    is_last = len(job.rounds) == job.course.rounds - 1
    return round_has_another and (not is_last or now > task.closed_at + KEEP_S)
