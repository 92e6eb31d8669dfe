"""A frozen linear layer and its adapter, on any exact back end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from threading import Lock

import numpy as np

from node.worker.compute.exact.kernels import (
    Activations,
    Array,
    Kernels,
    LinearMap,
    Packing,
    RoundedActivations,
)
from protocol.exact.architecture import factor_names
from protocol.exact.arithmetic import Floats, inverse
from protocol.exact.frozen import FrozenMatrix


@dataclass(frozen=True)
class GradientTotals:
    """Where a pass adds its rows' gradients."""

    tensors: Mapping[str, Array]  # Integers, shared by all of a batch's passes.
    units: np.float32


class ExactLinear:
    """One linear layer. Its caller rounds its inputs and its gradient, with the layer's scales."""

    def __init__(
        self, kernels: Kernels, name: str, frozen: FrozenMatrix, bias: Floats | None
    ) -> None:
        self.input_scales = kernels.upload(frozen.column_scales)
        self.gradient_scales = kernels.upload(frozen.row_scales)
        self._kernels = kernels
        self._a_name, self._b_name = factor_names(name)
        self._row_scales = frozen.row_scales
        self._a_scales = kernels.upload(inverse(frozen.column_scales))
        self._adapter_scale: float | None = None
        matrix = kernels.matrix(frozen.integers)
        self._forward = LinearMap(matrix, False, self.gradient_scales)
        self._forward.bias = None if bias is None else kernels.upload(bias)
        self._backward = LinearMap(matrix, True, self.input_scales)
        self._totals_lock = Lock()

    def set_adapter(self, tensors: Mapping[str, Array], scale: float) -> None:
        self._forward.factors = self._backward.factors = None
        if self._a_name not in tensors:
            return
        if scale != self._adapter_scale:
            self._b_scales = self._kernels.upload(np.float32(scale) / self._row_scales)
            self._adapter_scale = scale
        self._forward.factors, self._backward.factors = self._kernels.factors(
            tensors[self._a_name], tensors[self._b_name], self._a_scales, self._b_scales
        )

    def forward(
        self, inputs: RoundedActivations, residual: Activations | None = None
    ) -> tuple[Activations, Activations | None]:
        return self._kernels.project(inputs, self._forward, residual)

    def backward(
        self, gradient: RoundedActivations, residual: Activations | None = None
    ) -> tuple[Activations, Activations | None]:
        return self._kernels.project(gradient, self._backward, residual)

    def add_gradients(
        self,
        totals: GradientTotals,
        for_a: tuple[Activations, RoundedActivations],
        for_b: tuple[Activations, RoundedActivations],
        rows: Packing,
    ) -> None:
        a, b = totals.tensors[self._a_name], totals.tensors[self._b_name]
        add = self._kernels.add_factor_gradient
        with self._totals_lock:
            add(a, *for_a, self._a_scales, totals.units, rows, transposed=False)
            add(b, *for_b, self._b_scales, totals.units, rows, transposed=True)


class LinearGroupPass:
    """Linear layers that have read one input, and what their backward pass needs of it."""

    def __init__(
        self, layers: Sequence[ExactLinear], inputs: RoundedActivations, rows: Packing
    ) -> None:
        self._layers = layers
        self._inputs = inputs
        self._rows = rows

    def forward(self, residual: Activations | None = None) -> list[Activations]:
        results = [layer.forward(self._inputs, residual) for layer in self._layers]
        self._low_ranks = [low_rank for _, low_rank in results]
        return [outputs for outputs, _ in results]

    def backward(
        self, gradients: Sequence[RoundedActivations], totals: GradientTotals
    ) -> Activations:
        """Add the adapters' gradients to `totals`, and return the gradient at the input."""
        grad_inputs = None
        for layer, gradient, low_rank in zip(self._layers, gradients, self._low_ranks, strict=True):
            grad_inputs, grad_low_rank = layer.backward(gradient, grad_inputs)
            if low_rank is not None:
                for_a, for_b = (grad_low_rank, self._inputs), (low_rank, gradient)
                layer.add_gradients(totals, for_a, for_b, self._rows)
        return grad_inputs
