"""A job's result folder, or a checkpoint's: a standard PEFT folder, and its receipt."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from bootstrap.network_file import NetworkFile
from contracts.binding_v2 import ContractsV2
from contracts.rpc import is_loopback
from node.chain.interface import Chain, contracts_of
from node.common.concurrency import in_thread
from node.common.files import link_or_copy, write_atomically
from node.jobs.events import JobEvent
from node.jobs.folder import JobFolder
from node.jobs.moments import with_summary
from node.jobs.records import Job, JobResult, JobState
from node.jobs.rounds import history_of
from node.jobs.store import JobStore
from node.results.metrics import json_file, metrics_of
from node.results.model_card import model_card
from node.results.replay_files import replay_files
from node.store.home import Home
from protocol.adapter_config import adapter_config
from protocol.errors import LocalError, UserError
from protocol.hashing import content_hash
from protocol.identity import Keys
from protocol.job_history import AnyTaskReceipt, JobHistory, TaskReceiptV2
from protocol.receipt import (
    ADAPTER_FILE,
    CARD_FILE,
    CONFIG_FILE,
    METRICS_FILE,
    RECEIPT_FILE,
    REPLAY_FILE,
    REPLAY_FILES,
    AnyReceipt,
    ChainReference,
    FileHash,
    Receipt,
    ReceiptV2,
    contribution_file,
)
from protocol.rows import split_block


class ResultWriter:
    """The writer of result folders in the home, which also signs their receipts."""

    def __init__(
        self, keys: Keys, network_file: NetworkFile, chain: Chain, home: Home, jobs: JobStore
    ) -> None:
        self._keys = keys
        self._network_file = network_file
        self._chain = chain
        self._home = home
        self._jobs = jobs

    def folder(self, job: Job) -> Path:
        return JobFolder(self._home, job.id).result

    async def write(self, job: Job) -> None:
        """Write the job's final result. The receipt comes last, so a folder with one is whole."""
        await self._write_to(job, self.folder(job))

    async def checkpoint(self, job: Job, number: int) -> Path:
        """Return the folder of the job as it stood after round `number`, writing it if need be."""
        if not job.rounds:
            raise UserError(f"Job {job.id} has no checkpoint: no round has given an adapter.")
        if not 1 <= number <= len(job.rounds):
            raise UserError(f"Job {job.id} has checkpoints 1 to {len(job.rounds)}, not {number}.")
        if job.state == JobState.FINISHED and number == len(job.rounds):
            return self.folder(job)
        out = JobFolder(self._home, job.id).checkpoint(number)
        if not (out / RECEIPT_FILE).exists():
            await self._write_to(self._after_rounds(job, number), out)
        return out

    def _after_rounds(self, job: Job, rounds: int) -> Job:
        postings = tuple(
            each
            for each in job.postings
            if job.plan.slot_of(each.spec).round < rounds
            and self._jobs.votes(each.task) is not None
        )
        job = job.with_progress(postings=postings, rounds=job.rounds[:rounds])
        return replace(job, quote=replace(job.quote, eval_rows=0), result=JobResult())

    async def _write_to(self, job: Job, out: Path) -> None:
        tasks = []
        for part in history_of(job, self._chain.state).tasks:
            votes = self._jobs.votes(part.state.id)
            tasks.append(
                await self._with_pool(job, replace(part, reports=votes.reports if votes else ()))
            )
        history, events = JobHistory(job.plan, tasks, job.rounds), self._jobs.events(job.id)
        split_seed = None
        if job.quote.replay and job.rounds and (last := history.last):
            block = split_block(last.state, last.spec, self._chain.state.tasks)
            split_seed = await self._chain.block_hash(block)
        try:
            await in_thread(lambda: self._write_files(job, history, events, split_seed, out))
        except FileNotFoundError as error:
            raise LocalError(f"{error.filename} is missing from the home.") from error
        except OSError as error:
            raise LocalError(f"Cannot write the result to {out}: {error.strerror}.") from error

    async def _with_pool(self, job: Job, part: AnyTaskReceipt) -> AnyTaskReceipt:
        """Add what version 2's receipt says of a task beyond its events."""
        contracts = self._chain.contracts
        if not isinstance(part, TaskReceiptV2) or not isinstance(contracts, ContractsV2):
            return part
        part = with_summary(part, JobFolder(self._home, job.id))
        return replace(part, pool_seats=await in_thread(partial(contracts.pool_seats, part.state)))

    def _write_files(
        self,
        job: Job,
        history: JobHistory,
        events: Sequence[JobEvent],
        split_seed: bytes | None,
        out: Path,
    ) -> None:
        folder, files = JobFolder(self._home, job.id), {}
        rules = contracts_of(self._chain, job.spec.version).rules
        if job.rounds:
            metrics = metrics_of(job, history, events)
            files = {
                ADAPTER_FILE: folder.adapter(job.rounds[-1].adapter).read_bytes(),
                CONFIG_FILE: json_file(
                    adapter_config(job.spec, job.options.model_folder, job.quote.transposed)
                ),
                **{path.name: path.read_bytes() for path in _tokenizer_files(folder)},
                CARD_FILE: model_card(job, history, metrics, rules).encode(),
                METRICS_FILE: json_file(metrics),
            }
        if job.quote.replay and split_seed:
            files |= replay_files(job.quote.replay, history, split_seed, folder)
        for round_ in range(len(history.rounds)):
            for name, source in _merged_files(history, folder, round_).items():
                link_or_copy(source, out / name)
        receipt = self._receipt(history, files).signed(self._keys).to_bytes()
        for name, data in (files | {RECEIPT_FILE: receipt}).items():
            write_atomically(out / name, data)

    def _receipt(self, history: JobHistory, files: dict[str, bytes]) -> AnyReceipt:
        tasks = [part.state for part in history.tasks]
        network, version = self._network_file, history.plan.whole.version
        if version != network.version:
            network = network.before_upgrade() or network
        identities = self._chain.state.of_version(version).identities
        others = (address for each in tasks for address in (each.trainer, *each.verifiers))
        parties = dict.fromkeys([self._keys.address, *others])
        kind: Callable[..., AnyReceipt] = ReceiptV2 if version == 2 else Receipt
        return kind(
            version=version,
            chain=ChainReference(
                network.chain_id,
                network.market,
                network.deploy_block,
                network.deploy_block_hash,
                network.rpc if is_loopback(network.rpc) else None,
            ),
            rules=contracts_of(self._chain, version).rules,
            course=history.plan,
            tasks=tuple(history.tasks),
            rounds=tuple(history.rounds),
            identities=tuple(identities[party] for party in parties if party in identities),
            files=tuple(FileHash(name, content_hash(data)) for name, data in files.items()),
        )


def checkpoint_names(job: Job, history: JobHistory, folder: JobFolder) -> Iterator[list[str]]:
    """Yield the names of each checkpoint's files, whether or not they have been written yet."""
    paths = [*_tokenizer_files(folder), *folder.result.glob("[!.]*")]
    names = {path.name for path in paths if path.is_file()} - {ADAPTER_FILE, CONFIG_FILE}
    names |= {CARD_FILE, METRICS_FILE, RECEIPT_FILE}
    if job.quote.replay:
        names |= set(REPLAY_FILES if job.spec.start_adapter else [REPLAY_FILE])
    for round_ in range(len(history.rounds)):
        names |= _merged_files(history, folder, round_).keys()
        yield [ADAPTER_FILE, CONFIG_FILE, *sorted(names)]


def _tokenizer_files(folder: JobFolder) -> list[Path]:
    return sorted(folder.tokenizer.glob("[!.]*"))


def _merged_files(history: JobHistory, folder: JobFolder, round_: int) -> dict[str, Path]:
    """Return the adapters that it takes to repeat the round's merge, if it had one."""
    used, files = history.used(round_), {}
    for part in used if len(used) > 1 else ():
        assert part.state.commitment
        name = contribution_file(*history.plan.slot_of(part.spec))
        files[name] = folder.adapter(part.state.commitment.adapter_hash)
    return files
