"""The one entry point for computing a batch's loss, or its training step, at given weights."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch

from node.worker.compute.batch import labels_in
from node.worker.compute.micro_batching import MicroBatcher
from protocol.adapter import Layout, Vector
from protocol.errors import PeerError
from protocol.rows import Row
from protocol.task import Recipe


@dataclass(frozen=True)
class Step:
    """The result of one training step: what a trainer logs, and what a verifier compares."""

    loss: float
    gradient: Vector  # Clipped, in float32.
    diverges: bool  # If so, the job ends before this step.
    witness: int = field(default=0, kw_only=True)  # Of a float step, if the engine keeps one.


class Engine(ABC):
    """Computes losses and training steps on one model, for trainers and verifiers alike.

    Every call names its weights, so an engine keeps no state of a training. Call `set_recipe`
    first.
    """

    device: torch.device
    batcher: MicroBatcher
    layout: Layout
    base_parameter_count: int
    vocabulary: int
    max_positions: int | None
    # Set while several processes share each batch. It adds up their `local_sums`.
    distributed_sums: Callable[[Vector, Sequence[Row], int], torch.Tensor] | None = None
    # Whether each float step has a witness. An exact step's follows from its gradient.
    keeps_witness = False

    @abstractmethod
    def set_recipe(self, recipe: Recipe) -> None:
        """Use this recipe's adapter and clipping in later calls."""

    @abstractmethod
    def step(self, weights: Vector, rows: Sequence[Row]) -> Step:
        """Compute the batch's mean loss and its clipped gradient."""

    @abstractmethod
    def local_sums(self, weights: Vector, rows: Sequence[Row], labels: int) -> torch.Tensor:
        """Compute what `rows`, if any, add to a batch that has `labels` labelled tokens.

        The result is on the CPU: the unclipped gradient, any sums of its witness, and the loss.
        """

    @abstractmethod
    def row_losses(self, weights: Vector, rows: Sequence[Row]) -> list[float]:
        """Compute each row's loss, summed over its labelled tokens."""

    def loss(self, weights: Vector, rows: Sequence[Row]) -> float:
        """Compute the mean loss of a labelled token."""
        return math.fsum(self.row_losses(weights, rows)) / labels_in(rows)

    def cannot_run(self, row: Row) -> bool:
        return bool(
            row.tokens.max() >= self.vocabulary or row.length > (self.max_positions or math.inf)
        )

    def require_runnable(self, rows: Iterable[Row]) -> None:
        if any(map(self.cannot_run, rows)):
            raise PeerError("a row does not fit the model's vocabulary or length")
