"""The training loop. The adapter is, by definition, the fold of the gradients that it logs."""

from collections.abc import Callable
from pathlib import Path

from node.bundles import TrainingRows
from node.files import write_whole
from node.store.log import TrainingLog
from node.worker.adapters import start_weights
from node.worker.engine import Engine, Step
from node.worker.orders import Assignment, StepDone
from protocol.adapter import Vector, write_adapter
from protocol.compare import STOP_AT_DIVERGENCE
from protocol.fold import Fold, log_entry, logged_gradient
from protocol.grid import log_root
from protocol.hashing import content_hash
from protocol.ledger import Commitment


class Training:
    def __init__(
        self, engine: Engine, assignment: Assignment, rows: TrainingRows, log: TrainingLog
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
        fold = Fold(recipe, self.spec.first_step, start)
        for step in range(len(self.log)):
            fold.apply(self.log.gradient(step))

        for step in range(len(self.log), self.spec.steps):
            if is_enough and is_enough(step, fold.weights):
                break
            result = self.compute(step, fold.weights)
            if result.divergence > STOP_AT_DIVERGENCE:
                break
            entry = log_entry(result.gradient, recipe.precision)
            self.log.append(fold.weights, entry)
            fold.apply(logged_gradient(entry, recipe.precision))
            tokens = sum(row.length for row in self.rows.batch(step))
            report(StepDone(step + 1, max(result.loss, 0.0), tokens))

        adapter = self.deliver(fold.weights)
        write_whole(Path(self.assignment.adapter_file), adapter)
        return Commitment(log_root(self.log.roots()), content_hash(adapter), len(self.log))

    def compute(self, step: int, weights: Vector) -> Step:
        return self.engine.step(weights, self.rows.batch(step))

    def deliver(self, weights: Vector) -> bytes:
        self.log.save("end", weights)
        return write_adapter(self.engine.layout, weights)
