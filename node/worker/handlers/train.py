"""The training loop. The adapter is, by definition, the fold of the gradients that it logs."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from node.common.files import write_atomically
from node.store.gradient_log import GradientLog
from node.store.row_files import TrainingRows
from node.worker.compute.engine import Engine, Step
from node.worker.compute.gpu_fold import DeviceFold, start_fold
from node.worker.handlers.adapters import start_moments, start_weights
from node.worker.handlers.log_writer import LogWriter
from node.worker.messages import Assignment, StepDone
from protocol.adapter import Vector, write_adapter
from protocol.fold import Fold
from protocol.hashing import content_hash
from protocol.ledger import Commitment
from protocol.log_encoding import rounded, to_entry
from protocol.task import Precision
from protocol.v2.log import exact_witness, pack_state


class TrainingLoop:
    """One task's training: for each step it computes the gradient, logs it and applies AdamW."""

    log_writer = LogWriter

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
        should_stop: Callable[[int, Vector], bool] | None = None,
    ) -> Commitment:
        """Train from where the log ends, write the adapter, and return the commitment to both.

        It stops early at a step that diverges, or when `should_stop` says so. A step is reported
        only once it is in the log.
        """
        precision = self.spec.recipe.precision
        self.engine.require_runnable(self.rows.tree.rows.values())
        optimizer = self._replay_log()

        def log_step(weights: Vector, result: Step, done: StepDone) -> None:
            is_hashed = precision == Precision.EXACT and self.spec.version == 2
            witness = exact_witness(result.gradient) if is_hashed else result.witness
            self.log.append(weights, to_entry(result.gradient, precision), witness)
            report(done)

        with self.log_writer() as writer:
            for step in range(len(self.log), self.spec.steps):
                if self.log.starts_window(step):
                    state = [each.copy() for each in optimizer.state()]
                    writer.submit(partial(self.log.start_window, step, state))
                if should_stop and should_stop(step, optimizer.weights):
                    break
                result = self.compute_step(step, optimizer.weights)
                if result.diverges:
                    break
                tokens = sum(row.length for row in self.rows.batch(step))
                done = StepDone(step + 1, max(result.loss, 0.0), tokens)
                writer.submit(partial(log_step, optimizer.weights.copy(), result, done))
                optimizer.apply(rounded(result.gradient, precision))

        adapter = self.final_adapter(optimizer.weights)
        write_atomically(Path(self.assignment.adapter_file), adapter)
        state, moments_hash = optimizer.state(), None
        if self.assignment.moments_file is not None:
            moments = self.final_moments(state[1:])
            write_atomically(Path(self.assignment.moments_file), moments)
            moments_hash = content_hash(moments)
        return Commitment(self.log.close(state, moments_hash), content_hash(adapter), len(self.log))

    def compute_step(self, step: int, weights: Vector) -> Step:
        """Compute a step at the weights as the log holds them, which is what a verifier sees."""
        return self.engine.step(rounded(weights, self.spec.recipe.precision), self.rows.batch(step))

    def final_adapter(self, weights: Vector) -> bytes:
        """Save the last weights beside the log, and encode them as the adapter's file."""
        self.log.save("end", weights)
        return write_adapter(self.engine.layout, weights)

    def final_moments(self, moments: Sequence[Vector]) -> bytes:
        return pack_state(moments)

    def _replay_log(self) -> Fold | DeviceFold:
        """Start the optimiser, and apply any gradients that were logged before a restart."""
        start = start_weights(self.engine.layout, self.assignment)
        first, weights, moments = self.log.resume(start, start_moments(self.assignment))
        optimizer = start_fold(
            self.spec.recipe, self.spec.first_step + first, weights, self.engine.device, moments
        )
        for step in range(first, len(self.log)):
            optimizer.apply(self.log.gradient(step))
        return optimizer
