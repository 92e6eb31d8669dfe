"""A job's result folder, or a checkpoint's: a standard PEFT folder, and its receipt."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from contracts.rpc import is_loopback
from node.common.concurrency import in_thread
from node.common.files import link_or_copy, write_atomically
from node.jobs.folder import JobFolder
from node.jobs.rounds import history_of
from node.jobs.store import Job, JobEvent, JobStore
from node.peer.context import Peer
from node.results.metrics import json_file, metrics_of
from node.results.model_card import model_card
from protocol.adapter_config import adapter_config
from protocol.errors import LocalError
from protocol.hashing import content_hash
from protocol.job_history import JobHistory
from protocol.receipt import (
    ADAPTER_FILE,
    CARD_FILE,
    CONFIG_FILE,
    METRICS_FILE,
    RECEIPT_FILE,
    ChainReference,
    FileHash,
    Receipt,
    contribution_file,
)


async def write_result(
    peer: Peer, book: JobStore, job: Job, out: Path, rounds: int | None = None
) -> None:
    """With `rounds`, as the job stood after so many. A folder that has a receipt is whole."""
    if rounds is not None:
        postings = tuple(
            each
            for each in job.postings
            if job.course.slot_of(each.spec).round < rounds and book.votes(each.task) is not None
        )
        job = replace(job, postings=postings, rounds=job.rounds[:rounds])
        job = replace(job, eval_rows=0, evaluation=None, merged_held_out=None)
    parts = [
        replace(part, reports=votes.reports if (votes := book.votes(part.state.id)) else ())
        for part in history_of(job, peer.chain.state).tasks
    ]
    history, lines = JobHistory(job.course, parts, job.rounds), book.lines(job.id)
    try:
        await in_thread(lambda: _write(peer, job, history, lines, out))
    except FileNotFoundError as error:
        raise LocalError(f"{error.filename} is missing from the home.") from error
    except OSError as error:
        raise LocalError(f"Cannot write the result to {out}: {error.strerror}.") from error


def checkpoint_names(history: JobHistory, folder: JobFolder) -> Iterator[list[str]]:
    """Each checkpoint's files, whether or not they have been written yet."""
    paths = [*_tokenizer_files(folder), *folder.result.glob("[!.]*")]
    names = {path.name for path in paths if path.is_file()} - {ADAPTER_FILE, CONFIG_FILE}
    names |= {CARD_FILE, METRICS_FILE, RECEIPT_FILE}
    for round_ in range(len(history.rounds)):
        names |= _merged_files(history, folder, round_).keys()
        yield [ADAPTER_FILE, CONFIG_FILE, *sorted(names)]


def _write(peer: Peer, job: Job, history: JobHistory, lines: Sequence[JobEvent], out: Path) -> None:
    folder, files = JobFolder(peer.home, job.id), {}
    if job.rounds:
        metrics = metrics_of(job, history, lines)
        files = {
            ADAPTER_FILE: folder.adapter(job.rounds[-1].adapter).read_bytes(),
            CONFIG_FILE: json_file(adapter_config(job.spec, job.model_folder, job.transposed)),
            **{path.name: path.read_bytes() for path in _tokenizer_files(folder)},
            CARD_FILE: model_card(job, history, metrics, peer.rules).encode(),
            METRICS_FILE: json_file(metrics),
        }
    for round_ in range(len(history.rounds)):
        for name, source in _merged_files(history, folder, round_).items():
            link_or_copy(source, out / name)
    receipt = _receipt(peer, history, files).signed(peer.keys).to_bytes()
    for name, data in (files | {RECEIPT_FILE: receipt}).items():
        write_atomically(out / name, data)


def _tokenizer_files(folder: JobFolder) -> list[Path]:
    return sorted(folder.tokenizer.glob("[!.]*"))


def _merged_files(history: JobHistory, folder: JobFolder, round_: int) -> dict[str, Path]:
    """What it takes to repeat the round's merge, if it had one."""
    used, files = history.used(round_), {}
    for part in used if len(used) > 1 else ():
        assert part.state.commitment
        name = contribution_file(*history.plan.slot_of(part.spec))
        files[name] = folder.adapter(part.state.commitment.adapter_hash)
    return files


def _receipt(peer: Peer, history: JobHistory, files: dict[str, bytes]) -> Receipt:
    tasks = [part.state for part in history.tasks]
    network, identities = peer.network_file, peer.chain.state.identities
    others = (address for each in tasks for address in (each.trainer, *each.verifiers))
    parties = dict.fromkeys([peer.address, *others])
    return Receipt(
        version=1,
        chain=ChainReference(
            network.chain_id,
            network.market,
            network.deploy_block,
            network.deploy_block_hash,
            network.rpc if is_loopback(network.rpc) else None,
        ),
        rules=peer.rules,
        course=history.plan,
        tasks=tuple(history.tasks),
        rounds=tuple(history.rounds),
        identities=tuple(identities[party] for party in parties if party in identities),
        files=tuple(FileHash(name, content_hash(data)) for name, data in files.items()),
    )
