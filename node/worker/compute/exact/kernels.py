"""The operations that an exact back end provides, and the values that pass between them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from protocol.exact.arithmetic import Floats

# Each back end lays these out as it likes, and the pass only hands them on.
Array = Any  # From `upload` or `zeros`. It can be sliced and reshaped, as in NumPy.
Activations = Any  # Tokens × features, in float32.
RoundedActivations = Any  # The same after `round_features`.
RoundedHeads = Any  # The same, with each head rounded by itself.
Matrix = Any  # A frozen layer's integers.
Factors = Any  # An adapter's two factors, rounded for one direction.
Packing = Any  # Where a pass's rows lie among its tokens.
SoftmaxStatistics = Any  # What attention keeps for its backward pass.

Indices = NDArray[np.int64]


@dataclass
class LinearMap:
    """One direction of a linear layer: inputs to outputs, or their gradients the other way."""

    matrix: Matrix
    is_backward: bool
    scales: Array  # Of the result.
    bias: Array | None = None
    factors: Factors | None = None


@dataclass(frozen=True)
class NormWeights:
    """An RMSNorm layer's weight and epsilon."""

    weight: Array
    epsilon: float


@dataclass(frozen=True)
class HeadTransform:
    """What is done to each head of the queries or of the keys, in this order."""

    norm: NormWeights | None
    cos: Array  # Positions × half a head's width.
    sin: Array
    scale: float


class Kernels(Protocol):
    """The fused operations of the exact pass, each with the bits of the reference's function.

    A `scales` argument multiplies each feature before it is rounded. No operation changes its
    inputs, except that it may overwrite `add_to` or `logits`.
    """

    name: str
    row_alignment: int  # Each row starts at a multiple of this many tokens.
    parallel_passes: int  # How many passes may run side by side, each in a thread of its own.
    max_logits: int  # How many of the output layer's results to hold at once.

    def running_pass(self) -> AbstractContextManager[object]:
        """Mark the calling thread as busy with a pass."""

    def upload(self, values: Floats) -> Array: ...

    def zeros(self, size: int) -> Array:
        """Make a vector of 64-bit integers."""

    def download(self, values: Array) -> NDArray[np.int64]: ...

    def matrix(self, integers: NDArray[np.int16]) -> Matrix: ...

    def factors(
        self, a: Array, b: Array, a_scales: Array, b_scales: Array
    ) -> tuple[Factors, Factors]:
        """Scale A's columns and B's rows, and round both: for forward, and then for backward."""

    def packing(self, starts: Sequence[int], lengths: Sequence[int]) -> Packing:
        """Describe a pass's rows. Tokens that are in no row must affect none that is."""

    def activations(self, values: Floats) -> Activations: ...

    def to_host(self, values: Activations) -> Floats:
        """Undo `activations`. There may be more tokens at the end."""

    def take(self, values: Activations, tokens: Indices) -> Activations: ...

    def put(self, add_to: Activations, tokens: Indices, values: Activations) -> Activations:
        """Write `values` at these tokens, which hold zeros."""

    def round(self, values: Activations, scales: Array) -> RoundedActivations: ...

    def norm(self, inputs: Activations, norm: NormWeights, scales: Array) -> RoundedActivations: ...

    def norm_backward(
        self,
        gradient: Activations,
        inputs: Activations,
        norm: NormWeights,
        add_to: Activations | None,
    ) -> Activations: ...

    def project(
        self, inputs: RoundedActivations, linear: LinearMap, residual: Activations | None
    ) -> tuple[Activations, Activations | None]:
        """Compute `residual + (product × scales + bias)`, and the adapter's low-rank values."""

    def add_factor_gradient(
        self,
        total: Array,
        low_rank: Activations,
        wide: RoundedActivations,
        scales: Array,
        units: np.float32,
        rows: Packing,
        *,
        transposed: bool,
    ) -> None:
        """For each row, add `gradient_units(weighted_sum(low_rank.T, wide) × scales, units)`.

        `total` is rank × features, or features × rank if `transposed`.
        """

    def swiglu(self, gate: Activations, up: Activations, scales: Array) -> RoundedActivations: ...

    def swiglu_backward(
        self,
        gradient: Activations,
        gate: Activations,
        up: Activations,
        gate_scales: Array,
        up_scales: Array,
    ) -> tuple[RoundedActivations, RoundedActivations]: ...

    def round_heads(
        self, values: Activations, heads: int, transform: HeadTransform | None, rows: Packing
    ) -> RoundedHeads: ...

    def heads_backward(
        self,
        gradient: Activations,
        inputs: Activations | None,
        heads: int,
        transform: HeadTransform,
        rows: Packing,
    ) -> Activations:
        """Take a gradient back through `transform`. Only its norm needs the `inputs`."""

    def attend(
        self,
        queries: RoundedHeads,
        keys: RoundedHeads,
        values: RoundedHeads,
        window: int | None,
        rows: Packing,
    ) -> tuple[Activations, SoftmaxStatistics]: ...

    def attend_backward(
        self,
        gradient: RoundedHeads,
        queries: RoundedHeads,
        keys: RoundedHeads,
        values: RoundedHeads,
        statistics: SoftmaxStatistics,
        window: int | None,
        rows: Packing,
    ) -> tuple[Activations, Activations, Activations]:
        """Compute the gradients at the queries, the keys and the values."""

    def cross_entropy(
        self, logits: Activations, targets: Indices, scales: Array | None
    ) -> tuple[Floats, Floats, RoundedActivations | None]:
        """Give the arguments of `loss_units`. With `scales`, give the gradient too."""
