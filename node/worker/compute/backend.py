"""The interface between the float engine and the code that runs forward and backward passes."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from node.worker.compute.batch import BatchGradient
from node.worker.compute.micro_batching import PassEstimator
from node.worker.memory_estimate import MicroBatchPlan
from protocol.adapter import Vector
from protocol.rows import Row


class Backend(PassEstimator, Protocol):
    """One way to compute a base model's losses, and their gradient at a LoRA adapter.

    Every back end keeps this contract:

    - Weights and gradients are flat, in the order of the adapter's `Layout`.
    - `rows` is never empty, and the model can run each row. No row attends to another, and a
      token that no label follows is not read: if it overflows, it must not show on one back end
      and stay hidden on another.
    - The same weights, rows, plan and thread count give the same bits on one CPU. There is no
      dropout, and nothing carries over from one call to the next but the weights.
    - The plan and the thread count may change a result by rounding, and by nothing else.
    - A gradient is a plain sum over rows, so the gradients of a batch's parts add up to the
      batch's. The caller adds the parts, clips the total and runs the optimiser.
    - Overflow gives values that are not finite, and raises nothing.
    - Running out of memory raises torch's error for it, or `MemoryError`, and leaves the back end
      usable. The caller tries again with a smaller plan.

    Calls come from one thread at a time. `BackendSelector` decides which back end gets a batch.
    """

    def set_weights(self, weights: Vector) -> None:
        """Copy in the adapter weights that later calls use."""

    def token_losses(self, rows: Sequence[Row]) -> Tensor:
        """Compute each labelled token's cross-entropy in one pass, in the rows' order."""

    def row_losses(self, rows: Sequence[Row], plan: MicroBatchPlan) -> dict[int, float]:
        """Compute each row's loss, summed over its labelled tokens, by its position in `rows`."""

    def gradient(
        self, rows: Sequence[Row], labels: int, plan: MicroBatchPlan, *, witness: bool
    ) -> BatchGradient:
        """Compute the rows' summed loss divided by `labels`, and its gradient.

        `labels` counts the labelled tokens of the whole batch, of which `rows` may be a part.
        `witness` asks for the gradient at each row's input embeddings too, and changes nothing
        else. The caller owns the result, and may change it in place.
        """
