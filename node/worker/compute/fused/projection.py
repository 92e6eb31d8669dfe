"""Linear layers that read the same input, run as one product, with their adapters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from node.worker.compute.fused.products import linear


@dataclass(frozen=True)
class LoraFactors:
    """One layer's A and B, as views of the flat weights, and where in those they lie."""

    a: Tensor
    b: Tensor
    a_span: slice
    b_span: slice
    scale: float


@dataclass(frozen=True)
class _Part:
    outputs: slice
    ranks: slice
    factors: LoraFactors


class Projection:
    """Frozen linear layers that share an input, such as Q, K and V, and their adapters."""

    def __init__(self, layers: Sequence[Any], adapters: Mapping[Any, LoraFactors]) -> None:
        bases = [getattr(layer, "base_layer", layer) for layer in layers]
        outputs = spans_of([base.out_features for base in bases])
        self._weight = _concatenated([base.weight for base in bases])
        self._bias = None if bases[0].bias is None else _concatenated([base.bias for base in bases])
        adapted = [
            (at, adapters[x]) for at, x in zip(outputs, layers, strict=True) if x in adapters
        ]
        ranks = spans_of([len(factors.a) for _, factors in adapted])
        self._parts = [
            _Part(at, rank, factors) for (at, factors), rank in zip(adapted, ranks, strict=True)
        ]

    def refresh_weights(self) -> None:
        """Rebuild the adapters' scaled copies, after the flat weights have changed."""
        if self._parts:
            dtype = self._weight.dtype
            self._a = torch.cat([part.factors.a for part in self._parts]).to(dtype)
            self._bs = [(part.factors.b * part.factors.scale).to(dtype) for part in self._parts]

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Compute the outputs, and the adapters' low-rank activations for the backward pass."""
        outputs = linear(inputs, self._weight, self._bias)
        if not self._parts:
            return outputs, None
        low_rank = linear(inputs, self._a)
        for part, b in zip(self._parts, self._bs, strict=True):
            outputs[:, part.outputs].addmm_(low_rank[:, part.ranks], b.T)
        return outputs, low_rank

    def add_to_residual(self, residual: Tensor, inputs: Tensor) -> Tensor | None:
        outputs, low_rank = self.forward(inputs)
        residual.add_(outputs)
        return low_rank

    def backward(
        self, gradient: Tensor, inputs: Tensor, low_rank: Tensor | None, adapter_gradient: Tensor
    ) -> Tensor:
        """Add the adapters' gradients to `adapter_gradient`, and return that of the inputs."""
        gradient = gradient.to(self._weight.dtype)
        grad_inputs = linear(gradient, self._weight.T)
        if low_rank is None:
            return grad_inputs
        grad_parts = [gradient[:, part.outputs] for part in self._parts]
        grad_low_rank = torch.cat(
            [grad_part @ b for grad_part, b in zip(grad_parts, self._bs, strict=True)], 1
        )
        grad_a = grad_low_rank.T @ inputs
        for part, grad_part in zip(self._parts, grad_parts, strict=True):
            factors = part.factors
            adapter_gradient[factors.a_span].view_as(factors.a).add_(grad_a[part.ranks])
            grad_b = (low_rank[:, part.ranks].T @ grad_part).T
            adapter_gradient[factors.b_span].view_as(grad_b).add_(grad_b, alpha=factors.scale)
        return grad_inputs.addmm_(grad_low_rank, self._a)


def spans_of(sizes: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def _concatenated(parameters: Sequence[Tensor]) -> Tensor:
    """Concatenate parameters, and make them views of the result so that none is held twice."""
    if len(parameters) == 1:
        return parameters[0].data
    joined = torch.cat([each.data for each in parameters])
    for each, span in zip(parameters, spans_of([len(each) for each in parameters]), strict=True):
        each.data = joined[span]
    return joined
