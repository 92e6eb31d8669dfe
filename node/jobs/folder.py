"""What a job keeps in the home, from its quote to its result."""

import shutil
from collections.abc import Collection
from pathlib import Path

from node.common.files import write_atomically
from node.store.home import Home
from node.store.row_files import split_rows
from protocol.job_plan import JobPlan


def checkpoints_bytes(plan: JobPlan) -> int:
    """The disk that a job's adapters take: every task's, and every merge."""
    adapters = plan.tasks + plan.rounds * (plan.trainers > 1)
    if plan.whole.version == 2 and plan.rounds > 1:
        adapters += 4 * plan.trainers  # The moments of each shard's last two tasks.
    return adapters * 4 * plan.whole.adapter_parameters


class JobFolder:
    """The paths of one job's files in the home."""

    def __init__(self, home: Home, job_id: str) -> None:
        self.path = path = home.job_folder(job_id)
        self.rows = path / "rows"
        self.eval_rows = path / "eval_rows"
        self.tokenizer = path / "tokenizer"
        self.start = path / "start"  # The adapter that the job was given, if any.
        self.held_out_rows = path / "held_out_rows"
        self.result = path / "result"
        self._shards = path / "shards"
        self._adapters = path / "adapters"
        self._step_roots = path / "step_roots"
        self._moments = path / "moments"

    def holds_only_a_quote(self) -> bool:
        return set(self.path.iterdir()) <= {self.rows, self.eval_rows, self.tokenizer, self.start}

    def adapter(self, content_hash: bytes) -> Path:
        return self._adapters / content_hash.hex()

    def moments(self, content_hash: bytes) -> Path:
        return self._moments / content_hash.hex()

    def delete_moments(self, *, but: Collection[bytes]) -> None:
        for path in set(self._moments.glob("*")) - set(map(self.moments, but)):
            path.unlink()

    def step_roots(self, log_root: bytes) -> Path:
        """Return the file of a task's step roots, or in version 2 of its log's summary."""
        return self._step_roots / log_root.hex()

    def checkpoint(self, number: int) -> Path:
        return self.path / f"checkpoint-{number}"

    def training_rows(self, shard: int) -> Path:
        return self._shards / str(shard)

    def split(self, plan: JobPlan, seed: bytes) -> None:
        """Cut the rows into shards and held-out rows: once, unless a reorg changes the seed."""
        mark = self._shards / "seed"
        if not mark.exists() or mark.read_bytes() != seed:
            mark.unlink(missing_ok=True)
            shards = {plan.task_spec(0, at): self.training_rows(at) for at in range(plan.trainers)}
            split_rows(self.rows, seed, shards, self.held_out_rows)
            write_atomically(mark, seed)

    def clear(self, *, keep_checkpoints: bool) -> None:
        self.rows.unlink(missing_ok=True)
        spent = [self.eval_rows, self._shards, self._moments]
        if not keep_checkpoints:
            spent += [self.tokenizer, self._adapters, self._step_roots]
        for folder in spent:
            shutil.rmtree(folder, ignore_errors=True)
