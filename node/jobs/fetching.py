"""What a requester takes home from a settled task: the adapter, and the signed votes."""

from contextlib import suppress
from pathlib import Path

import trio

from node.assignments import fetch_adapter
from node.peer import Peer
from protocol.errors import PeerError
from protocol.ledger import Task
from protocol.messages import Item, Report, Want
from protocol.receipt import is_faithful
from protocol.task import Spec

_ADAPTER_PATIENCE_S = 600
_REPORT_PATIENCE_S = 15


async def fetch_accepted_adapter(peer: Peer, spec: Spec, task: Task) -> Path:
    assert task.commitment and task.trainer
    want, until = Want(task.id, Item.ADAPTER), peer.chain.state.head.time + _ADAPTER_PATIENCE_S
    sources = list(dict.fromkeys([task.trainer, *task.verifiers]))
    return await fetch_adapter(peer, want, spec, task.commitment.adapter_hash, sources, until)


async def fetch_signed_votes(peer: Peer, task: Task) -> tuple[bytes, ...]:
    """A verifier that is gone leaves its vote unsigned here. The chain still has it."""
    reports = []
    until = peer.chain.state.head.time + _REPORT_PATIENCE_S

    async def fetch(group: int, holder: str) -> None:
        async def check(path: Path) -> bytes:
            sealed = path.read_bytes()
            signer, report = peer.unseal(sealed, Report)
            if signer != holder or report.group != group or not is_faithful(report, task, holder):
                raise PeerError("it is not the vote that this verifier revealed")
            return sealed

        want = Want(task.id, Item.REPORT, group)
        path = peer.custody.path(want).with_suffix(f".{holder}")
        with suppress(PeerError):
            sealed = await peer.custody.obtain(
                want, [holder], check, max_bytes=4096, until=until, path=path
            )
            reports.append(sealed)

    async with trio.open_nursery() as nursery:
        for group, each in enumerate(task.checks):
            for seat in each.seats:
                if seat.ballot is not None:
                    nursery.start_soon(fetch, group, seat.holder)
    return tuple(sorted(reports))
