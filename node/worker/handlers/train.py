"""The training loop. The adapter is, by definition, the fold of the gradients that it logs."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from node.common.files import write_atomically
from node.store.gradient_log import GradientLog
from node.store.row_files import TrainingRows
from node.worker.compute.engine import Engine, Step
from node.worker.compute.gpu_fold import start_fold
from node.worker.handlers.adapters import start_weights
from node.worker.handlers.log_writer import LogWriter
from node.worker.messages import Assignment, StepDone
from protocol.adapter import Vector, write_adapter
from protocol.grid import log_root
from protocol.hashing import content_hash
from protocol.ledger import Commitment
from protocol.log_encoding import rounded, to_entry
from protocol.tolerance import STOP_AT_DIVERGENCE


class Training:
    scribe = LogWriter

    def __init__(
        self, engine: Engine, assignment: Assignment, rows: TrainingRows, log: GradientLog
    ) -> None:
        self.engine = engine
        self.assignment = assignment
        self.spec = assignment.spec
        self.rows = rows
        self.log = log

    def run(
        self,
        report: Callable[[StepDone], None],
        is_enough: Callable[[int, Vector], bool] | None = None,
    ) -> Commitment:
        """Train from where the log ends, until the last step, one that diverges, or enough."""
        recipe = self.spec.recipe
        self.engine.require_runnable(self.rows.tree.rows.values())
        start = start_weights(self.engine.layout, self.assignment)
        self.log.save("start", start)
        fold = start_fold(recipe, self.spec.first_step, start, self.engine.device)
        for step in range(len(self.log)):
            fold.apply(self.log.gradient(step))

        def keep(weights: Vector, gradient: Vector, done: StepDone) -> None:
            self.log.append(weights, to_entry(gradient, recipe.precision))
            report(done)

        with self.scribe() as scribe:
            for step in range(len(self.log), self.spec.steps):
                if is_enough and is_enough(step, fold.weights):
                    break
                result = self.compute(step, fold.weights)
                if result.divergence > STOP_AT_DIVERGENCE:
                    break
                tokens = sum(row.length for row in self.rows.batch(step))
                done = StepDone(step + 1, max(result.loss, 0.0), tokens)
                scribe.take(partial(keep, fold.weights.copy(), result.gradient, done))
                fold.apply(rounded(result.gradient, recipe.precision))

        adapter = self.deliver(fold.weights)
        write_atomically(Path(self.assignment.adapter_file), adapter)
        return Commitment(log_root(self.log.roots()), content_hash(adapter), len(self.log))

    def compute(self, step: int, weights: Vector) -> Step:
        return self.engine.step(rounded(weights, self.spec.recipe.precision), self.rows.batch(step))

    def deliver(self, weights: Vector) -> bytes:
        self.log.save("end", weights)
        return write_adapter(self.engine.layout, weights)
