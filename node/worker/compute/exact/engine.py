"""The engine for `--precision exact`, whose results are the same on every machine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from node.common.memory import find_memory
from node.models.dimensions import read_dimensions
from node.models.layout import CONFIG, read_json
from node.worker.compute.batch import labels_in
from node.worker.compute.engine import Engine, Step
from node.worker.compute.exact.base_files import BaseFiles
from node.worker.compute.exact.kernels import Kernels
from node.worker.compute.exact.model import ExactModel
from node.worker.compute.exact.selection import proved_kernels
from node.worker.compute.micro_batching import MicroBatcher
from node.worker.memory_estimate import (
    MicroBatchPlan,
    bytes_per_weight,
    exact_loading_threads,
    exact_pass_bytes,
)
from protocol.adapter import Layout, Vector
from protocol.errors import PeerError
from protocol.exact import ARITHMETIC
from protocol.exact.architecture import OUTPUT_LAYER, Architecture, NotCoveredError
from protocol.exact.step import LOSS_UNIT, ExactSums, finish_step
from protocol.rows import Row
from protocol.task import Precision, Recipe


@dataclass(frozen=True)
class WitnessedStep(Step):
    """An exact step, with a hash of the gradient at each row's input embeddings."""

    row_witnesses: list[bytes]


class ExactEngine(Engine):
    """An `Engine` in exact arithmetic. It reads the model's files without transformers.

    It runs on the fastest back end that passes the self-test, unless it is given `kernels`.
    """

    def __init__(
        self, folder: Path, device: torch.device, threads: int, kernels: Kernels | None = None
    ) -> None:
        self.kernels = kernels or proved_kernels(device, threads)
        self._dimensions = read_dimensions(folder)
        loaders = min(threads, exact_loading_threads(self._dimensions, self._spare_bytes(device)))
        try:
            files = BaseFiles(folder)
            self._model = ExactModel(files.architecture, files, self.kernels, loaders)
        except NotCoveredError as error:
            raise PeerError(f"exact arithmetic does not cover the model: {error}") from error
        self.device = device
        self.layout = Layout(())
        self.base_parameter_count = _count_parameters(files.architecture, folder)
        self.vocabulary = files.architecture.vocabulary
        self.max_positions = self._dimensions.positions
        # The frozen weights are in memory already, so the batcher does not take them for free.
        self.batcher = MicroBatcher(device, lambda: 0)

    def set_recipe(self, recipe: Recipe) -> None:
        if recipe.arithmetic != ARITHMETIC:
            raise PeerError(
                f"the task is in the arithmetic {recipe.arithmetic}, and this version of peertune "
                f"computes only {ARITHMETIC}"
            )
        self.layout = self._model.architecture.adapter_layout(recipe.rank, recipe.target_modules)
        self._recipe = recipe

    def step(self, weights: Vector, rows: Sequence[Row]) -> Step:
        labels = labels_in(rows)
        if self.distributed_sums:
            total = self.distributed_sums(weights, rows, labels).numpy()
            sums = ExactSums(total[:-1], int(total[-1]))
        else:
            sums = self._sums(weights, rows, labels, witness=False)
        return Step(*finish_step(sums, labels, self._recipe.clip_norm, self.vocabulary))

    def witnessed_step(self, weights: Vector, rows: Sequence[Row]) -> WitnessedStep:
        """Compute the step in this process, with the evidence that a verifier needs."""
        labels = labels_in(rows)
        sums = self._sums(weights, rows, labels, witness=True)
        step = finish_step(sums, labels, self._recipe.clip_norm, self.vocabulary)
        return WitnessedStep(*step, [sums.witnesses[at] for at in range(len(rows))])

    def local_sums(self, weights: Vector, rows: Sequence[Row], labels: int) -> torch.Tensor:
        if not rows:
            return torch.zeros(self.layout.size + 1, dtype=torch.int64)
        sums = self._sums(weights, rows, labels, witness=False)
        return torch.from_numpy(np.append(sums.gradient, np.int64(sums.loss)))

    def row_losses(self, weights: Vector, rows: Sequence[Row]) -> list[float]:
        if any(weights[span].any() for x, span in self.layout.spans() if "lora_B" in x.name):
            self._set_weights(weights)
        else:  # A new adapter adds exactly nothing, and would take a fifth of the time.
            self._model.set_adapter(Layout(()), weights, 1.0)
        losses = self.batcher.run(self, rows, partial(self._model.row_losses, rows))
        return [units * LOSS_UNIT for units in losses]

    def pass_bytes(self, plan: MicroBatchPlan, longest_row: int) -> int:
        architecture, kernels = self._model.architecture, self.kernels
        attention_width = (architecture.heads + architecture.key_heads) * architecture.head_width
        logits = kernels.parallel_passes * kernels.max_logits
        return exact_pass_bytes(self._dimensions, plan, longest_row, attention_width, logits)

    def parallel_passes(self, rows: Sequence[Row]) -> int:
        return self._model.parallel_passes(rows)

    def _spare_bytes(self, device: torch.device) -> int:
        """Measure how much of the machine's free memory the frozen weights will leave."""
        weights_bytes = bytes_per_weight(Precision.EXACT) * self._dimensions.parameters
        return find_memory().free_bytes - (weights_bytes if device.type == "cpu" else 0)

    def _sums(
        self, weights: Vector, rows: Sequence[Row], labels: int, *, witness: bool
    ) -> ExactSums:
        self._set_weights(weights)
        work = partial(self._model.gradient, rows, labels, witness=witness)
        return self.batcher.run(self, rows, work)

    def _set_weights(self, weights: Vector) -> None:
        self._model.set_adapter(self.layout, weights, self._recipe.alpha / self._recipe.rank)


def _count_parameters(architecture: Architecture, folder: Path) -> int:
    """Count the base weights as a spec does, where tied embeddings count once."""
    shapes = architecture.tensor_shapes()
    if read_json(folder / CONFIG).get("tie_word_embeddings"):
        shapes.pop(OUTPUT_LAYER, None)  # The files may hold a copy.
    return sum(map(math.prod, shapes.values()))
