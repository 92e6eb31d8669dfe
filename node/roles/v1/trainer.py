"""The trainer on a version 1 network: it opens its log to each group, and appeals a rejection."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import trio

from contracts.binding import Contracts
from node.chain.interface import wait_for_task
from node.common.concurrency import background_tasks, in_thread
from node.common.files import write_atomically
from node.roles.trainer import Trainer
from node.roles.v1.appeals import answer_verdicts
from node.store.gradient_log import GradientLog
from node.store.opening import write_opening
from node.store.row_files import read_training_rows
from protocol.errors import LocalError
from protocol.ledger import Task
from protocol.messages import ExactInquiry, Item, Want
from protocol.open_recipe import as_trained
from protocol.task import Precision, Spec
from protocol.votes import Verdict


class TrainerV1(Trainer[Task, Contracts]):
    """A `Trainer` that keeps its whole log until the task is settled."""

    inquiry_kind = ExactInquiry

    async def _before_commit(self, task: Task, spec: Spec) -> None:
        await self.share_step_roots(task, spec)

    async def _after_commit(self, task: Task, spec: Spec) -> None:
        async with background_tasks(partial(self._open_to_groups, task, spec)):
            await answer_verdicts(self._chain, self._address, task.id, self.grounds_for_appeal)
            await trio.sleep_forever()  # An appeal may yet need an opening.

    async def share_step_roots(self, task: Task, spec: Spec) -> None:
        """Serve an exact task's step roots to its requester, for a replay. They outlive the log."""
        if spec.recipe.precision != Precision.EXACT:
            return
        path, log = self._blob_store.path(Want(task.id, Item.STEP_ROOTS)), self.log_of(task, spec)
        with suppress(OSError, LocalError):  # They are not worth a bond.
            await in_thread(lambda: write_atomically(path, b"".join(log.roots())))

    async def _open_to_groups(self, task: Task, spec: Spec) -> None:
        assert task.commitment
        spec = as_trained(spec, task.commitment)
        for group in range(task.terms.groups if task.terms.audited else 0):
            await self.open(task, spec, group)

    async def open(self, task: Task, spec: Spec, group: int) -> None:
        """Write the parts of the log that the group's seed asks for, for its verifiers to fetch."""
        path = self._blob_store.path(Want(task.id, Item.OPENING, group))
        task = await wait_for_task(self._chain, task.id, lambda task: task.checks[group].seed)
        seed, split_seed = task.checks[group].seed, await self._inputs.split_seed(task, spec)
        rows_file = self._blob_store.path(Want(task.id, Item.TRAINING_ROWS))

        def write() -> None:
            assert seed
            rows = read_training_rows(rows_file, spec, split_seed)
            write_opening(path, self.log_of(task, spec), rows, group, seed)

        if not path.exists():
            await in_thread(write)

    async def grounds_for_appeal(self, task: Task, group: int) -> str | None:
        verdict = task.checks[group].verdict
        if verdict is None or verdict == Verdict.ACCEPTED:
            return None
        return f"honest work was not accepted ({verdict.name.lower()})"

    def log_folder(self, task: Task) -> Path:
        return self._blob_store.folder(task.id) / "log"

    def log_of(self, task: Task, spec: Spec) -> GradientLog:
        return GradientLog(self.log_folder(task), spec)
