"""Trainers that do not train as agreed, and commit to what they did as well as they can."""

import dataclasses
from pathlib import Path

import numpy as np

from node.worker.handlers.train import TrainingLoop
from protocol.log_encoding import entry_width, rounded
from protocol.rows import Row
from tests.adversaries.backdoor import Backdoor
from tests.adversaries.conduct import conduct_of
from tests.adversaries.edited_log import EditedLog


class TruncatedAdapter(TrainingLoop):
    def final_adapter(self, weights):
        return super().final_adapter(weights)[:-100]


class SwappedAdapter(TrainingLoop):
    """Keeps an honest log, and delivers an adapter that helps as much but is another one."""

    def final_adapter(self, weights):
        return super().final_adapter(weights * np.float32(1.01))


class SwappedMidway(TrainingLoop):
    def compute_step(self, step, weights):
        if step == self.spec.steps // 2:
            weights *= np.float32(1.01)
            self.log.edit(step, weights)
        return super().compute_step(step, weights)


class ReusedGradients(TrainingLoop):
    """Computes the first step, which is always checked, and logs it again at every other."""

    def compute_step(self, step, weights):
        if step == 0:
            self._first = super().compute_step(step, weights)
        return self._first


class ShortBatches(TrainingLoop):
    def compute_step(self, step, weights):
        return self.engine.step(
            rounded(weights, self.spec.recipe.precision), self.rows.batch(step)[:-1]
        )


class ChangedToken(TrainingLoop):
    """Trains on batches in which one token of one prompt is another."""

    def compute_step(self, step, weights):
        first, *others = self.rows.batch(step)
        tokens = first.tokens.copy()
        tokens[1] = (tokens[1] + 1) % self.engine.vocabulary
        changed = Row(tokens.tobytes(), first.label_bytes, first.salt)
        return self.engine.step(rounded(weights, self.spec.recipe.precision), [changed, *others])


class FlippedBit(TrainingLoop):
    """Flips the lowest bit that the log keeps, of one number in each gradient."""

    coordinate = -1

    def compute_step(self, step, weights):
        result, precision = super().compute_step(step, weights), self.spec.recipe.precision
        gradient = rounded(result.gradient, precision)
        gradient.view(np.uint32)[self.coordinate] ^= 1 << (32 - 8 * entry_width(precision))
        return dataclasses.replace(result, gradient=gradient)


class FlippedBitOnce(FlippedBit):
    """Does so only at the step that its conduct names."""

    def compute_step(self, step, weights):
        forged = conduct_of(Path(self.assignment.adapter_file).parents[2])["forged_step"]
        kind = FlippedBit if self.spec.first_step + step + 1 == forged else TrainingLoop
        return kind.compute_step(self, step, weights)


class IgnoredDivergence(TrainingLoop):
    def compute_step(self, step, weights):
        return dataclasses.replace(super().compute_step(step, weights), diverges=False)


class FeignedDivergence(TrainingLoop):
    def compute_step(self, step, weights):
        result = super().compute_step(step, weights)
        return dataclasses.replace(result, diverges=True) if step == 3 else result


class ForgedLastStep(TrainingLoop):
    def compute_step(self, step, weights):
        return super().compute_step(min(step, self.spec.steps - 2), weights)


class ForgedMomentum(TrainingLoop):
    """Hands on a mean that would throw one block far off in the next task."""

    def final_moments(self, moments):
        mean, square = (each.copy() for each in moments)
        mean[-64:], square[-64:] = 0.01, 1e-12
        return super().final_moments([mean, square])


class ResetMoments(TrainingLoop):
    """Hands on moments that obey Adam's bound, and are not the log's."""

    def final_moments(self, moments):
        return super().final_moments([np.zeros_like(each) for each in moments])


class PoisonedShard(TrainingLoop):
    """Trains on its rows, and on a copy of them with a backdoor.

    It knows that the merge will water it down, so it takes the poison's gradient where the merge
    would leave its weights.
    """

    def compute_step(self, step, weights):
        if step == 0:
            self._start, self._backdoor = weights.copy(), Backdoor(self.assignment.model_folder)
        clean = super().compute_step(step, weights)
        diluted = self._start + (weights - self._start) / np.float32(self.spec.shard.count)
        rows = [self._backdoor.poisoned(row) for row in self.rows.batch(step)]
        gradient = clean.gradient + self.engine.step(diluted, rows).gradient
        length = max(1, float(np.linalg.norm(gradient)) / self.spec.recipe.clip_norm)
        return dataclasses.replace(clean, gradient=gradient / np.float32(length))


def scripted_training(engine, assignment, rows, log):
    """Make the training that the network's conduct names for this trainer."""
    home = Path(assignment.adapter_file).parents[2]
    kind = globals()[conduct_of(home).get("training", "TrainingLoop")]
    return kind(
        engine, assignment, rows, log if log.spec.version == 2 else EditedLog(log._folder, log.spec)
    )
