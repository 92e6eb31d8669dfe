"""Fetches the files that a task's check needs, and holds each to what the trainer committed to."""

import random
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import trio
from msgspec.structs import replace

from node.chain.interface import ChainV2
from node.common.concurrency import in_thread
from node.peer.blob_store import BlobStore, unchecked
from node.peer.messenger import Messenger
from node.peer.task_inputs import TaskInputs
from node.store.evidence_files import read_step, require_committed_blocks
from node.store.row_checks import why_not_measure
from node.worker.messages import Assignment, Worker
from protocol.errors import PeerError, PeertuneError
from protocol.messages import Item, Want
from protocol.opening import ForgeryError
from protocol.rows import Split
from protocol.rules import Tariff
from protocol.task import Spec
from protocol.v2.claims import Claim, Subject
from protocol.v2.evidence import committed_batch, max_blocks_bytes, max_step_bytes
from protocol.v2.log import LogSummary, committed_spec
from protocol.v2.pay import PricingV2
from protocol.v2.sample import ShareWork, deal, draw_block_sets, window_seed
from protocol.v2.state import TaskV2

_DOWNLOADS_AT_ONCE = 4

T = TypeVar("T")


class MissingEvidenceError(PeertuneError):
    """Nobody handed over one of the trainer's files, or what came is not the committed one."""


class MissingRowsError(PeertuneError):
    """Nobody handed over the held-out rows, or they are unfit to measure a gain on."""


class UnfairTaskError(PeertuneError):
    """The task's terms or inputs are such that no honest node works on it."""


@dataclass(frozen=True)
class AuditTools:
    """What a role needs in order to check a version 2 task."""

    chain: ChainV2
    messenger: Messenger
    blob_store: BlobStore
    worker: Worker
    tariff: Tariff

    @property
    def inputs(self) -> TaskInputs:
        return TaskInputs(self.chain, self.messenger, self.blob_store)

    @property
    def pricing(self) -> PricingV2:
        return PricingV2(self.chain.contracts.rules, self.tariff)


@dataclass(frozen=True)
class Delivery:
    """The files that every check of a task starts from."""

    assignment: Assignment  # With no model folder.
    summary: LogSummary
    summary_file: Path
    split: Split

    @property
    def files(self) -> list[Path]:
        given = self.assignment
        names = given.start_file, given.start_moments_file, given.adapter_file, given.moments_file
        return [self.summary_file, *(Path(name) for name in names if name)]


async def window_seeds(
    tools: AuditTools, task: TaskV2, spec: Spec, known: Sequence[bytes] = ()
) -> list[bytes]:
    """Return the seed of each window that is committed, of which the first may be `known`.

    The last window's comes with the draw.
    """
    randomness = [await tools.inputs.block_hash(x.block + 1) for x in task.windows[len(known) :]]
    if task.check and task.check.seed is not None:
        randomness.append(task.check.seed.to_bytes(32))
    return [*known, *(window_seed(spec, at, x) for at, x in enumerate(randomness, len(known)))]


async def open_evidence(
    tools: AuditTools, task: TaskV2, wait_s: int | None = None
) -> "TaskEvidence":
    """Get the task's spec and work out its sample. Files are awaited for `wait_s` from now.

    By default that is the time that a seat gives them. Raises `ForgeryError` if the commitment
    cannot be true, `UnfairTaskError` or `MissingEvidenceError`.
    """
    started_at, terms, inputs = tools.chain.state.head.time, task.terms, tools.inputs
    sources = [str(task.trainer), terms.requester, *task.verifiers]
    fetch = partial(inputs.spec, task, list(dict.fromkeys(sources)))
    spec = await _Deadline(tools.chain, started_at + (wait_s or terms.check_s // 2)).wait_for(fetch)
    try:
        if fault := tools.pricing.fault_in_terms(terms, spec):
            raise PeerError(fault)
        await inputs.split_seed(task, spec)
    except PeerError as error:
        raise UnfairTaskError(str(error)) from error
    until = started_at + (wait_s or tools.pricing.evidence_s(spec))
    return TaskEvidence(tools, task, spec, await window_seeds(tools, task, spec), until)


class _Deadline:
    """The time until which files are awaited. It is extended once, as the machine may have slept.

    An extension for each file would let a trainer use up a seat's time by sending them late.
    """

    def __init__(self, chain: ChainV2, until: int) -> None:
        self._chain = chain
        self._until = until
        self._extended_until: int | None = None

    async def wait_for(self, fetch: Callable[[int], Awaitable[T]]) -> T:
        """Return what `fetch` gets in time, or raise `MissingEvidenceError`."""
        chain = self._chain
        if self._extended_until is None:
            with suppress(PeerError):
                return await fetch(self._until)
            await chain.changed()
        if self._extended_until is None:
            self._extended_until = chain.state.head.time + chain.contracts.rules.grace_s // 4
        try:
            return await fetch(self._extended_until)
        except PeerError as error:
            raise MissingEvidenceError(str(error)) from error


class TaskEvidence:
    """A committed task's sample, and its files. Each method raises `MissingEvidenceError`."""

    def __init__(
        self, tools: AuditTools, task: TaskV2, spec: Spec, seeds: Sequence[bytes], until: int
    ) -> None:
        assert task.commitment
        self.tools = tools
        self.task = task
        self.spec = spec
        self.steps_done = task.commitment.steps_done
        try:
            self.trained_spec = committed_spec(spec, task)
        except PeerError as error:
            raise ForgeryError(str(error)) from error
        self.shares: list[ShareWork] = deal(
            spec, self.steps_done, seeds, diverged=task.has_diverged
        )
        self._seeds = seeds
        self._deadline = _Deadline(tools.chain, until)
        self._delivery: Delivery | None = None
        self._block_sets: dict[int, list[list[int]]] = {}

    def items(self, share: int) -> list[Claim]:
        """List the share's sets of blocks, and then its steps."""
        work = self.shares[share]
        sizes = {Subject.BLOCKS: len(work.block_sets), Subject.STEP: len(work.steps)}
        return [Claim(subject, share, at) for subject, size in sizes.items() for at in range(size)]

    async def delivery(self) -> Delivery:
        """Fetch the adapters, the moments and the log's summary."""
        if self._delivery is None:
            self._delivery = await self._deadline.wait_for(self._fetch_delivery)
        return self._delivery

    async def _fetch_delivery(self, until: int) -> Delivery:
        inputs, task, spec, sources = (
            self.tools.inputs,
            self.task,
            self.trained_spec,
            self._sources(),
        )
        assert task.commitment
        summary, path = await inputs.log_summary(task, self.spec, sources, until)
        assignment = await inputs.assignment(task, spec, Path(), sources, until)
        await inputs.adapter(
            Want(task.id, Item.ADAPTER), spec, task.commitment.adapter_hash, sources, until
        )
        if summary.moments_hash is not None:
            await inputs.moments(
                Want(task.id, Item.MOMENTS), spec, summary.moments_hash, sources, until
            )
        split = await in_thread(lambda: Split(spec, summary.groups, assignment.split_seed))
        return Delivery(replace(assignment, model_folder=""), summary, path, split)

    async def held_out_rows(self) -> Path:
        """Raises `MissingRowsError`."""
        tools, task = self.tools, self.task
        split_seed = await tools.inputs.split_seed(task, self.spec)
        assignment = Assignment("", self.spec, split_seed, None, "")
        sources = list(dict.fromkeys([task.terms.requester, *task.verifiers]))
        fetch = partial(tools.inputs.rows, Want(task.id, Item.HELD_OUT_ROWS), assignment, sources)
        try:
            path = await self._deadline.wait_for(fetch)
        except MissingEvidenceError as error:
            raise MissingRowsError(str(error)) from error
        if why := await in_thread(lambda: why_not_measure(path, self.spec)):
            raise MissingRowsError(f"the held-out rows are unfit, as {why}")
        return path

    async def item(self, claim: Claim, use: Callable[[Path], Awaitable[T]]) -> T:
        """Return what `use` makes of an item's file. If it raises `PeerError`, others are asked."""
        is_step = claim.subject == Subject.STEP
        want = Want(
            self.task.id, Item.STEP if is_step else Item.BLOCKS, claim.share, claim.position
        )
        max_bytes = max_step_bytes(self.spec) if is_step else max_blocks_bytes(self.spec)

        def fetch(until: int) -> Awaitable[T]:
            sources = self._sources(claim.share)
            return self.tools.blob_store.obtain(
                want, sources, use, max_bytes=max_bytes, until=until
            )

        return await self._deadline.wait_for(fetch)

    async def step_tokens(self, claim: Claim) -> int:
        """Fetch a step's evidence, and count the tokens of its rows."""
        delivery, step = await self.delivery(), self.shares[claim.share].steps[claim.position]

        def count(path: Path) -> int:
            rows = committed_batch(
                self.spec, delivery.summary, delivery.split, step, read_step(path)
            )
            return sum(row.length for row in rows)

        return await self.item(claim, lambda path: in_thread(partial(count, path)))

    async def blocks_of(self, claim: Claim) -> tuple[int, list[int]]:
        """Return the window and the blocks of a set."""
        which = self.shares[claim.share].block_sets[claim.position]
        if which.window not in self._block_sets:
            changes = (await self.delivery()).summary.windows[which.window].block_changes
            self._block_sets[which.window] = draw_block_sets(
                self.spec, changes, self._seeds[which.window]
            )
        return which.window, self._block_sets[which.window][which.part]

    async def committed_file(self, claim: Claim) -> Path:
        """Fetch an item's file, and check only that it is the committed one."""
        if claim.subject == Subject.STEP:
            await self.step_tokens(claim)
            return await self.item(claim, unchecked)
        summary, (window, blocks) = (await self.delivery()).summary, await self.blocks_of(claim)

        async def validate(path: Path) -> Path:
            await in_thread(
                lambda: require_committed_blocks(path, self.spec, summary, window, blocks)
            )
            return path

        return await self.item(claim, validate)

    def _sources(self, share: int | None = None) -> list[str]:
        """Seats and jurors pass files on, so the trainer cannot single one out by refusing it."""
        task = self.tools.chain.state.tasks[self.task.id]
        assert task.check
        holder = None if share is None else task.check.shares[share].holder
        claimants = [dispute.claimant for dispute in task.check.disputes[-1:]]
        first = [each for each in (task.trainer, holder, *claimants) if each]
        return list(dict.fromkeys([*first, *task.verifiers]))


async def fetch_all(
    claims: Iterable[Claim], fetch: Callable[[Claim], Awaitable[T]]
) -> dict[Claim, T]:
    """Fetch a few at a time, in an order of this node's own, so that peers can swap files."""
    ordered, found = list(claims), {}
    waiting = random.sample(ordered, len(ordered))
    failures: list[PeertuneError] = []

    async def take_turns() -> None:
        try:
            while waiting:
                claim = waiting.pop()
                found[claim] = await fetch(claim)
        except PeertuneError as error:
            failures.append(error)
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for _ in range(_DOWNLOADS_AT_ONCE):
            nursery.start_soon(take_turns)
    if failures:
        raise failures[0]
    return {claim: found[claim] for claim in ordered}
