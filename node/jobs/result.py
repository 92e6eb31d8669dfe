"""A settled job's result folder: a standard PEFT folder, and the receipt that covers it."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import trio

from contracts.rpc import is_loopback
from node.assignments import fetch_adapter
from node.files import write_whole
from node.jobs.book import Job, Line
from node.jobs.metrics import json_file, metrics_of
from node.jobs.model_card import model_card
from node.jobs.quote import TOKENIZER_FOLDER
from node.jobs.retrying import tasks_of
from node.peer import Peer
from protocol.adapter_config import adapter_config
from protocol.errors import PeerError
from protocol.hashing import content_hash
from protocol.ledger import Task
from protocol.messages import Item, Report, Want
from protocol.receipt import (
    ADAPTER_FILE,
    CARD_FILE,
    CONFIG_FILE,
    METRICS_FILE,
    RECEIPT_FILE,
    ChainReference,
    FileHash,
    Receipt,
    TaskReceipt,
    is_faithful,
)

_ADAPTER_PATIENCE_S = 600
_REPORT_PATIENCE_S = 15


async def fetch_accepted_adapter(peer: Peer, job: Job) -> Path:
    task = peer.chain.state.tasks[job.task]
    assert task.commitment and task.trainer
    want, until = Want(task.id, Item.ADAPTER), peer.chain.state.head.time + _ADAPTER_PATIENCE_S
    adapter_hash, sources = task.commitment.adapter_hash, [task.trainer, *_seats(task)]
    return await fetch_adapter(peer, want, job.spec, adapter_hash, sources, until)


async def signed_parts(peer: Peer, job: Job) -> tuple[TaskReceipt, ...]:
    specs = [*(posting.spec for posting in job.earlier), job.spec]
    tasks = zip(specs, tasks_of(job, peer.chain.state), strict=True)
    return tuple([TaskReceipt(spec, x, await _signed_reports(peer, x)) for spec, x in tasks])


def adapter_files(peer: Peer, job: Job, adapter: Path, lines: Sequence[Line]) -> dict[str, bytes]:
    task = peer.chain.state.tasks[job.task]
    metrics = metrics_of(job, task, lines)
    tokenizer = sorted((peer.home.job_folder(job.id) / TOKENIZER_FOLDER).glob("[!.]*"))
    return {
        ADAPTER_FILE: adapter.read_bytes(),
        CONFIG_FILE: json_file(adapter_config(job.spec, job.model_folder, job.transposed)),
        **{path.name: path.read_bytes() for path in tokenizer},
        CARD_FILE: model_card(job, task, metrics, peer.rules).encode(),
        METRICS_FILE: json_file(metrics),
    }


def write_result(
    peer: Peer, parts: tuple[TaskReceipt, ...], files: dict[str, bytes], folder: Path
) -> None:
    """The receipt goes last, so a folder that has one is whole."""
    tasks = [part.state for part in parts]
    network, identities = peer.network_file, peer.chain.state.identities
    others = (address for each in tasks for address in (each.trainer, *_seats(each)))
    parties = dict.fromkeys([tasks[-1].terms.requester, *others])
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
        tasks=parts,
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
