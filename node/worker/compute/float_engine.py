"""The engine for float32 and bfloat16, whose results depend on the machine's rounding."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from node.worker.compute.backend_selector import BackendSelector
from node.worker.compute.batch import BatchGradient, labels_in
from node.worker.compute.clipping import FloatStep, clipped_step
from node.worker.compute.engine import Engine
from node.worker.compute.lora import max_positions
from node.worker.compute.lora_model import LoraModel
from node.worker.compute.micro_batching import MicroBatcher
from protocol.adapter import Vector
from protocol.rows import Row
from protocol.task import Recipe
from protocol.witness import PROJECTIONS, project_rows, step_witness


class FloatEngine(Engine):
    """An `Engine` on a transformers model. It selects a back end for each batch."""

    def __init__(self, model: LoraModel) -> None:
        self.model = model
        self.backends = BackendSelector(model)
        self.device = model.device
        self.batcher = MicroBatcher(model.device, model.weight_bytes)
        self.layout = model.layout
        self.base_parameter_count = model.base_parameter_count
        self.vocabulary = model.vocabulary
        self.max_positions = max_positions(model.module.config)

    def set_recipe(self, recipe: Recipe) -> None:
        self._clip_norm = recipe.clip_norm
        if not self.model.is_adapted_for(recipe):
            self.backends.drop_fused()
            self.model.adapt(recipe)
        self.layout = self.model.layout
        self.backends.self_test_once()

    def step(self, weights: Vector, rows: Sequence[Row], *, witness: bool = False) -> FloatStep:
        """Compute the step. `witness` asks for the gradient at each row's input embeddings too."""
        size, projections = self.layout.size, None
        if self.distributed_sums and not witness:
            sums = self.distributed_sums(weights, rows, labels_in(rows))
            total = BatchGradient(sums[-1].item(), sums[:size], {})
            projections = sums[size:-1].double().numpy()
        else:
            witness = witness or self.keeps_witness
            total = self._gradient(weights, rows, labels_in(rows), witness=witness)
        step = clipped_step(total, self._clip_norm, self.vocabulary)
        if not self.keeps_witness:
            return step
        if projections is None:
            projections = project_rows(b"", rows, step.input_gradients)
        return replace(step, witness=step_witness(projections))

    def local_sums(self, weights: Vector, rows: Sequence[Row], labels: int) -> torch.Tensor:
        projections = torch.zeros(PROJECTIONS + 1 if self.keeps_witness else 0)
        if not rows:
            return torch.zeros(self.layout.size + len(projections) + 1)
        ours = self._gradient(weights, rows, labels, witness=self.keeps_witness)
        if self.keeps_witness:
            by_row = [ours.input_gradients[at] for at in range(len(rows))]
            projections = torch.from_numpy(project_rows(b"", rows, by_row)).float()
        return torch.cat([ours.gradient.float().cpu(), projections, torch.tensor([ours.loss])])

    def row_losses(self, weights: Vector, rows: Sequence[Row]) -> list[float]:
        backend = self.backends.select(rows)
        backend.set_weights(weights)
        losses = self.batcher.run(backend, rows, partial(backend.row_losses, rows))
        return [losses[at] for at in range(len(rows))]

    def _gradient(
        self, weights: Vector, rows: Sequence[Row], labels: int, *, witness: bool
    ) -> BatchGradient:
        backend = self.backends.select(rows)
        backend.set_weights(weights)
        work = partial(backend.gradient, rows, labels, witness=witness)
        return self.batcher.run(backend, rows, work)
