"""The one entry point for computing a batch's loss, or its training step, at given weights."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from node.worker.compute.backend_selector import BackendSelector
from node.worker.compute.batch import BatchGradient, labels_in
from node.worker.compute.clipping import Step, clipped_step
from node.worker.compute.lora_model import LoraModel
from node.worker.compute.micro_batching import MicroBatcher
from protocol.adapter import Layout, Vector
from protocol.rows import Row
from protocol.task import Recipe

ComputeGradient = Callable[[Vector, Sequence[Row], int], BatchGradient]


class Engine:
    """Computes losses and training steps on one model, for trainers and verifiers alike.

    It selects a back end for each batch and fits the batch into memory. Every call names its
    weights, so the engine keeps no state of a training. Call `set_recipe` first.
    """

    def __init__(self, model: LoraModel) -> None:
        self.model = model
        self.backends = BackendSelector(model)
        self.batcher = MicroBatcher(model.module, model.device)
        # Takes the place of `local_gradient` while several processes share each batch.
        self.distributed_gradient: ComputeGradient | None = None

    @property
    def layout(self) -> Layout:
        return self.model.layout

    def set_recipe(self, recipe: Recipe) -> None:
        self._clip_norm = recipe.clip_norm
        if not self.model.is_adapted_for(recipe):
            self.backends.drop_fused()
            self.model.adapt(recipe)
        self.backends.self_test_once()

    def step(self, weights: Vector, rows: Sequence[Row], *, witness: bool = False) -> Step:
        """Compute the batch's mean loss and its clipped gradient.

        `witness` asks for the gradient at each row's input embeddings too.
        """
        if self.distributed_gradient and not witness:
            total = self.distributed_gradient(weights, rows, labels_in(rows))
        else:
            total = self.local_gradient(weights, rows, labels_in(rows), witness=witness)
        return clipped_step(total, self._clip_norm, self.model.vocabulary)

    def local_gradient(
        self, weights: Vector, rows: Sequence[Row], labels: int, *, witness: bool = False
    ) -> BatchGradient:
        """Compute, in this process, what `rows` add to a batch with `labels` labelled tokens."""
        if not rows:
            return BatchGradient(0.0, torch.zeros(self.layout.size), {})
        backend = self.backends.select(rows)
        backend.set_weights(weights)
        work = partial(backend.gradient, rows, labels, witness=witness)
        return self.batcher.run(backend, rows, work)

    def loss(self, weights: Vector, rows: Sequence[Row]) -> float:
        """Compute the mean loss of a labelled token."""
        return math.fsum(self.row_losses(weights, rows)) / labels_in(rows)

    def row_losses(self, weights: Vector, rows: Sequence[Row]) -> list[float]:
        """Compute each row's loss, summed over its labelled tokens."""
        backend = self.backends.select(rows)
        backend.set_weights(weights)
        losses = self.batcher.run(backend, rows, partial(backend.row_losses, rows))
        return [losses[at] for at in range(len(rows))]
