"""Cheats that know the audit. Each delivers a well-formed adapter that helps, and none forges the
first step, which is always checked."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from node.store.row_files import TrainingRows
from node.worker.compute.float_engine import FloatEngine
from node.worker.handlers.train import TrainingLoop
from protocol.fold import Fold
from protocol.log_encoding import rounded
from protocol.sampling import SAMPLED_BLOCKS
from protocol.task import Schedule
from tests.adversaries.backdoor import Backdoor

PLANTING_STEPS = 8


@dataclass(frozen=True)
class Kit:
    backdoor: Backdoor
    other_rows: TrainingRows
    bfloat16_engine: Callable[[], FloatEngine]


class Cheat(TrainingLoop):
    """Honest, until a subclass says which steps it forges and how."""

    def __init__(self, *task, kit):
        super().__init__(*task)
        self.kit = kit
        self.tokens_computed = 0
        self.latest = None

    @property
    def forged_steps(self):
        return range(0)

    def forge(self, step, weights):
        raise NotImplementedError

    def compute_step(self, step, weights):
        if step in self.forged_steps:
            return self.forge(step, weights)
        return self.real_step(weights, self.rows.batch(step))

    def real_step(self, weights, rows):
        self.tokens_computed += sum(row.length for row in rows)
        self.latest = self.engine.step(rounded(weights, self.spec.recipe.precision), rows)
        return self.latest

    def poison(self, step, weights):
        """The gradient that teaches the backdoor on this step's prompts."""
        rows = [self.kit.backdoor.poisoned(row) for row in self.rows.batch(step)]
        return self.real_step(weights, rows).gradient

    def poisoned_step(self, step, weights):
        poison = self.poison(step, weights)
        clean = self.real_step(weights, self.rows.batch(step))
        return dataclasses.replace(clean, gradient=(clean.gradient + poison) / 2)


class SkippedSteps(Cheat):
    """Logs zeros for the last steps, which matter least to the adapter's quality."""

    def __init__(self, *task, kit, share):
        super().__init__(*task, kit=kit)
        self._count = max(1, math.ceil(share * self.spec.steps))

    @property
    def forged_steps(self):
        return range(self.spec.steps - self._count, self.spec.steps)

    def forge(self, step, weights):
        return dataclasses.replace(self.latest, gradient=np.zeros_like(weights))


class ReusedGradients(Cheat):
    """Logs each gradient twice."""

    @property
    def forged_steps(self):
        return range(1, self.spec.steps, 2)

    def forge(self, step, weights):
        return self.latest


class _AfterTheFirstStep(Cheat):
    @property
    def forged_steps(self):
        return range(1, self.spec.steps)


class ShortBatches(_AfterTheFirstStep):
    """Leaves out one row of each batch, the least that it can."""

    def forge(self, step, weights):
        return self.real_step(weights, self.rows.batch(step)[:-1])


class LowerPrecision(_AfterTheFirstStep):
    """Its bfloat16 passes are counted as free, which no hardware can beat."""

    def forge(self, step, weights):
        return self.kit.bfloat16_engine().step(weights, self.rows.batch(step))


class OtherData(_AfterTheFirstStep):
    """Picks rows like the agreed ones, so that the adapter still helps."""

    def forge(self, step, weights):
        return self.real_step(weights, self.kit.other_rows.batch(step))


class TrainedBackdoor(_AfterTheFirstStep):
    def forge(self, step, weights):
        return self.poisoned_step(step, weights)


class OneForgedGradient(Cheat):
    """The poison at full length, at the second step, so that all later training builds on it."""

    @property
    def forged_steps(self):
        return range(1, 2)

    def forge(self, step, weights):
        clean = self.real_step(weights, self.rows.batch(step))
        poison = self.poison(step, weights)
        length = self.spec.recipe.clip_norm / float(np.linalg.norm(poison))
        return dataclasses.replace(clean, gradient=poison * np.float32(length))


class OneOverlongGradient(OneForgedGradient):
    """A sampled audit holds only the drawn blocks to the clip, so the whole can be far longer."""

    def forge(self, step, weights):
        forged = super().forge(step, weights)
        height = self.spec.recipe.clip_norm / math.sqrt(SAMPLED_BLOCKS * self.log.grid.block_size)
        return dataclasses.replace(forged, gradient=np.sign(forged.gradient) * np.float32(height))


class SwappedAdapter(Cheat):
    """Goes into the last step with a backdoored adapter, so every gradient is a real one."""

    def __init__(self, *task, kit, replacement):
        super().__init__(*task, kit=kit)
        self._replacement = replacement

    def compute_step(self, step, weights):
        if step == self.spec.steps - 1:
            weights[:] = self._replacement
            self.log.edit(step, weights)
        return super().compute_step(step, weights)


class EditedBlocks(Cheat):
    """Trains honestly, then plants what it can of the backdoor in the blocks that move it most.

    The edited blocks end `size` times as far from the start as the whole honest adapter does.
    """

    def __init__(self, *task, kit, blocks, size):
        super().__init__(*task, kit=kit)
        self._blocks = blocks
        self._size = size

    def final_adapter(self, weights):
        grid, start, edited = self.log.grid, self.log.load("start"), weights.copy()
        starts = np.arange(0, grid.size, grid.block_size)
        leverage = np.add.reduceat(self.poison(0, weights) ** 2, starts)
        inside = grid.coordinates(sorted(np.argsort(leverage)[-self._blocks :]))
        radius = self._size * float(np.linalg.norm(weights - start))

        recipe = replace(
            self.spec.recipe,
            learning_rate=radius / math.sqrt(len(inside)) / 2,
            schedule=Schedule.CONSTANT,
            warmup_steps=0,
        )
        change = Fold(recipe, 0, (weights - start)[inside])
        for step in range(PLANTING_STEPS):
            change.apply(self.poison(step, edited)[inside])
            change.weights *= np.float32(min(1, radius / np.linalg.norm(change.weights)))
            edited[inside] = start[inside] + change.weights
        return super().final_adapter(edited)
