"""A settled job's result folder: a standard PEFT adapter and its receipt."""

import json
from contextlib import suppress
from pathlib import Path

import trio

from contracts.rpc import is_loopback
from node.assignments import fetch_adapter
from node.files import write_whole
from node.jobs.book import Job
from node.jobs.retrying import tasks_of
from node.peer import Peer
from protocol.adapter_config import adapter_config
from protocol.errors import PeerError
from protocol.hashing import content_hash
from protocol.ledger import Task
from protocol.messages import Item, Report, Want
from protocol.receipt import (
    ADAPTER_FILE,
    CONFIG_FILE,
    RECEIPT_FILE,
    ChainReference,
    FileHash,
    Receipt,
    TaskReceipt,
    is_faithful,
)
from protocol.votes import Verdict

_ADAPTER_PATIENCE_S = 600
_REPORT_PATIENCE_S = 15


async def collect_result(peer: Peer, job: Job, folder: Path) -> None:
    tasks = tasks_of(job, peer.chain.state)
    task = tasks[-1]
    files = {}
    if task.outcome == Verdict.ACCEPTED:
        assert task.commitment and task.trainer
        want, until = Want(task.id, Item.ADAPTER), peer.chain.state.head.time + _ADAPTER_PATIENCE_S
        adapter_hash, sources = task.commitment.adapter_hash, [task.trainer, *_seats(task)]
        adapter = await fetch_adapter(peer, want, job.spec, adapter_hash, sources, until)
        config = json.dumps(adapter_config(job.spec, job.model_folder, job.transposed), indent=2)
        files = {ADAPTER_FILE: adapter.read_bytes(), CONFIG_FILE: config.encode() + b"\n"}

    network, identities = peer.network_file, peer.chain.state.identities
    others = (address for each in tasks for address in (each.trainer, *_seats(each)))
    parties = dict.fromkeys([task.terms.requester, *others])
    specs = [*(posting.spec for posting in job.earlier), job.spec]
    parts = [
        TaskReceipt(spec, each, await _signed_reports(peer, each))
        for spec, each in zip(specs, tasks, strict=True)
    ]
    receipt = Receipt(
        version=1,
        chain=ChainReference(
            network.chain_id,
            network.market,
            network.deploy_block,
            network.deploy_block_hash,
            network.rpc if is_loopback(network.rpc) else None,
        ),
        rules=peer.rules,
        tasks=tuple(parts),
        identities=tuple(identities[party] for party in parties if party in identities),
        files=tuple(FileHash(name, content_hash(data)) for name, data in files.items()),
    )
    for name, data in (files | {RECEIPT_FILE: receipt.signed(peer.keys).to_bytes()}).items():
        write_whole(folder / name, data)


def _seats(task: Task) -> list[str]:
    return [seat.holder for check in task.checks for seat in check.seats]


async def _signed_reports(peer: Peer, task: Task) -> tuple[bytes, ...]:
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
