"""The trainer on a version 2 network: it commits its log in windows, and checks the seats."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import trio

from contracts.binding_v2 import ContractsV2
from node.chain.interface import wait_for, wait_for_task
from node.chain.reconcile import reconcile
from node.common.concurrency import background_tasks, in_thread
from node.common.files import write_atomically
from node.common.logs import current_task
from node.roles.trainer import Trainer
from node.roles.v2.checks import TaskChecks, details_in
from node.roles.v2.disputes import Objection, answer_verdicts
from node.roles.v2.evidence import AuditTools, TaskEvidence, open_evidence, window_seeds
from node.roles.v2.second_opinions import ask_second_opinions
from node.store.evidence_files import write_window_evidence
from node.store.row_checks import why_not_checked
from node.store.row_files import read_training_rows
from node.store.windowed_log import WindowedLog, existing_log
from node.worker.messages import StepDone, Train
from protocol.codec import encode
from protocol.errors import PeerError, PeertuneError
from protocol.ledger import Commitment
from protocol.messages import Item, Want
from protocol.task import Precision, Spec
from protocol.v2.ballots import BallotDetails
from protocol.v2.claims import CLEAR, Claim, Subject
from protocol.v2.differences import witnesses_differ
from protocol.v2.messages import ExactInquiryV2
from protocol.v2.sample import deal, draw_block_sets
from protocol.v2.state import TaskV2
from protocol.v2.votes import ClaimKind
from protocol.votes import Verdict

_SMALL_LOG_BYTES = 10**8  # Not worth stopping the worker for.

logger = logging.getLogger(__name__)


class TrainerV2(Trainer[TaskV2, ContractsV2]):
    """A `Trainer` that keeps only the sampled parts of its log, and disputes false ballots."""

    inquiry_kind = ExactInquiryV2
    _training_scope: trio.CancelScope | None = None  # Cancelling it pauses the training.
    _checks_under_way = 0
    _last_seeds: tuple[tuple[bytes, int] | None, Sequence[bytes]] = None, ()

    @property
    def _tools(self) -> AuditTools:
        return AuditTools(
            self._chain, self._messenger, self._blob_store, self._worker, self._tariff
        )

    async def run(self) -> None:
        async with background_tasks(
            partial(reconcile, self._chain, self._windows, self.open_window)
        ):
            await super().run()

    async def _wait_until_checkable(self, task: TaskV2) -> None:
        chain, parties = self._chain, [task.terms.requester, self._address]
        rules = chain.contracts.rules
        with trio.move_on_after(rules.accept_s / 3):
            while True:
                count = partial(
                    chain.contracts.drawable_seats, task.terms.pool, chain.state.head.time, parties
                )
                if await in_thread(count) >= rules.min_seats:
                    return
                await chain.changed()
        raise PeerError("too few verifiers have been seated for long enough to be drawn")

    def _why_not_train(self, rows: Path, task: TaskV2, spec: Spec) -> str | None:
        return super()._why_not_train(rows, task, spec) or why_not_checked(rows, spec)

    def log_folder(self, task: TaskV2) -> Path:
        # A later attempt starts at the first window, whose steps an earlier one has deleted.
        return self._blob_store.folder(task.id) / f"log-{len(task.attempts)}"

    def log_of(self, task: TaskV2) -> WindowedLog | None:
        return existing_log(self.log_folder(task))

    async def _run_training(
        self, task: TaskV2, request: Train, on_step: Callable[[StepDone], None]
    ) -> Commitment:
        """Train, but pause while the log is two windows ahead, or the worker checks a seat."""

        def is_too_far_ahead() -> bool:
            log = self.log_of(task)
            first = log.first_with_steps() if log is not None else None
            if log is None or first is None or first + 2 > log.window:
                return False
            return (
                len(log) - first * log.spec.window_steps
            ) * log.grid.step_bytes > _SMALL_LOG_BYTES

        def on_each_step(step: StepDone) -> None:
            on_step(step)
            is_first = (step.steps_done - 1) % request.assignment.spec.window_steps == 0
            if is_first and is_too_far_ahead():
                scope.cancel()

        while True:
            await wait_for(self._chain, lambda: not (self._checks_under_way or is_too_far_ahead()))
            with trio.CancelScope() as scope:
                self._training_scope = scope
                return await super()._run_training(task, request, on_each_step)

    def _windows(self) -> list[tuple[bytes, int, int]]:
        """List each task's first window that has ended, and whose steps are still on disk."""
        windows = []
        for task_id, attempt in self._duties():
            task = self._chain.state.tasks[task_id]
            log = self.log_of(task)
            first = log.first_with_steps() if log is not None else None
            is_drawn = task.check is not None and task.check.seed is not None
            if log is not None and first is not None and (first < log.window or is_drawn):
                windows.append((task_id, attempt, first))
        return windows

    async def open_window(self, duty: tuple[bytes, int, int]) -> None:
        """Commit a window, write the evidence for its sample, and delete the rest of it."""
        (task_id, attempt, window), chain = duty, self._chain
        current_task.set(task_id)
        task = chain.state.tasks[task_id]
        log, spec = self.log_of(task), await self._inputs.spec(task, [], 0)
        assert log is not None
        summary, is_last = log.closed(window).summary, window == log.window
        if not is_last and window == len(task.windows):
            await chain.send(chain.contracts.commit_window(task.terms, window, summary.root))
            task = chain.state.tasks[task_id]
        of_attempt, known = self._last_seeds
        known = known[:window] if of_attempt == (task_id, attempt) else []
        seeds = (await window_seeds(self._tools, task, spec, known))[: window + 1]
        self._last_seeds = (task_id, attempt), seeds
        steps_done = window * spec.window_steps + len(summary.step_roots) // 32
        split_seed = await self._inputs.split_seed(task, spec)

        def path_of(item: Item, share: int, position: int) -> Path:
            return self._blob_store.path(Want(task_id, item, share, position))

        def write() -> None:
            rows = read_training_rows(path_of(Item.TRAINING_ROWS, 0, 0), spec, split_seed)
            shares = deal(spec, steps_done, seeds, diverged=is_last and task.has_diverged)
            block_sets = draw_block_sets(spec, summary.block_changes, seeds[window])
            write_window_evidence(log, rows, window, shares, block_sets, path_of)
            log.delete_steps(window)

        await in_thread(write)

    async def _before_commit(self, task: TaskV2, spec: Spec) -> None:
        log, split_seed = self.log_of(task), await self._inputs.split_seed(task, spec)
        assert log is not None

        def write() -> None:
            path = self._blob_store.path(Want(task.id, Item.TRAINING_ROWS))
            summary = log.summary(read_training_rows(path, spec, split_seed).groups)
            write_atomically(
                self._blob_store.path(Want(task.id, Item.LOG_SUMMARY)), encode(summary)
            )

        await in_thread(write)
        await wait_for_task(self._chain, task.id, lambda now: len(now.windows) == log.window)

    async def _after_commit(self, task: TaskV2, spec: Spec) -> None:
        await answer_verdicts(self._chain, self._address, task.id, self.objection)

    async def objection(self, task: TaskV2) -> Objection | None:
        """Return a false ballot to dispute, or None to waive."""
        assert task.check
        if task.check.verdict != Verdict.ACCEPTED:
            await trio.sleep_forever()  # A rejected trainer has nothing to dispute or to waive.
        evidence, details = await open_evidence(self._tools, task), {}
        for share in task.check.passed:
            try:
                details[share] = details_in(evidence, share)
            except PeerError as error:
                return Objection(ClaimKind.MISREPORT, Claim(Subject.BALLOT, share), str(error))
        for share, stated in details.items():
            if claim := await self._false_witness(evidence, share, stated):
                return Objection(ClaimKind.MISREPORT, claim, "a seat's witness is false")
        await ask_second_opinions(self._tools, task, details)
        return None

    async def _false_witness(
        self, evidence: TaskEvidence, share: int, stated: BallotDetails
    ) -> Claim | None:
        log, spec = self.log_of(evidence.task), evidence.spec
        if log is None:
            return None
        for at, step in enumerate(evidence.shares[share].steps):
            ours = log.witness(step)
            if ours is not None and witnesses_differ(spec, ours, stated.step(at).witness):
                claim = Claim(Subject.STEP, share, at)
                if spec.recipe.precision == Precision.EXACT or await self._would_win(
                    evidence, claim
                ):
                    return claim
        return None

    async def _would_win(self, evidence: TaskEvidence, claim: Claim) -> bool:
        """Check the claim as a juror would, since an unstable step parts honest witnesses too."""
        self._checks_under_way += 1
        try:
            if self._training_scope is not None:
                self._training_scope.cancel()
            model = await self._model_cache.obtain(evidence.spec.model)
            return (await TaskChecks(evidence, model.folder).check_ballot(claim)).distance > CLEAR
        except PeertuneError as error:
            logger.warning("Task %s: %s", evidence.task.id.hex()[:8], error)
            return False
        finally:
            self._checks_under_way -= 1
