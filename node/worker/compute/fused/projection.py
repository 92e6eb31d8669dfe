"""Linear layers that read the same input, run as one product, with their adapters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from node.worker.compute.fused.products import linear


@dataclass(frozen=True)
class Factors:
    """One layer's adapter, as views of the flat weights, and where in them it lies."""

    a: Tensor
    b: Tensor
    a_span: slice
    b_span: slice
    scale: float


@dataclass(frozen=True)
class _Part:
    outputs: slice
    ranks: slice
    factors: Factors


class Projection:
    def __init__(self, layers: Sequence[Any], adapters: Mapping[Any, Factors]) -> None:
        bases = [getattr(layer, "base_layer", layer) for layer in layers]
        outputs = spans_of([base.out_features for base in bases])
        self._weight = _joined([base.weight for base in bases])
        self._bias = None if bases[0].bias is None else _joined([base.bias for base in bases])
        adapted = [
            (at, adapters[x]) for at, x in zip(outputs, layers, strict=True) if x in adapters
        ]
        ranks = spans_of([len(factors.a) for _, factors in adapted])
        self._parts = [
            _Part(at, rank, factors) for (at, factors), rank in zip(adapted, ranks, strict=True)
        ]

    def take_weights(self) -> None:
        """Once a step, after the flat weights have changed."""
        if self._parts:
            dtype = self._weight.dtype
            self._a = torch.cat([part.factors.a for part in self._parts]).to(dtype)
            self._bs = [(part.factors.b * part.factors.scale).to(dtype) for part in self._parts]

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """The outputs, and the adapters' narrow middle, which the backward pass needs."""
        outputs = linear(inputs, self._weight, self._bias)
        if not self._parts:
            return outputs, None
        middle = linear(inputs, self._a)
        for part, b in zip(self._parts, self._bs, strict=True):
            outputs[:, part.outputs].addmm_(middle[:, part.ranks], b.T)
        return outputs, middle

    def add_onto(self, stream: Tensor, inputs: Tensor) -> Tensor | None:
        outputs, middle = self.forward(inputs)
        stream.add_(outputs)
        return middle

    def backward(
        self, gradient: Tensor, inputs: Tensor, middle: Tensor | None, total: Tensor
    ) -> Tensor:
        """Adds the adapters' gradients to `total`, and gives that of the inputs."""
        gradient = gradient.to(self._weight.dtype)
        at_inputs = linear(gradient, self._weight.T)
        if middle is None:
            return at_inputs
        shares = [gradient[:, part.outputs] for part in self._parts]
        at_middle = torch.cat([share @ b for share, b in zip(shares, self._bs, strict=True)], 1)
        at_a = at_middle.T @ inputs
        for part, share in zip(self._parts, shares, strict=True):
            factors = part.factors
            total[factors.a_span].view_as(factors.a).add_(at_a[part.ranks])
            at_b = (middle[:, part.ranks].T @ share).T
            total[factors.b_span].view_as(at_b).add_(at_b, alpha=factors.scale)
        return at_inputs.addmm_(at_middle, self._a)


def spans_of(sizes: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def _joined(parameters: Sequence[Tensor]) -> Tensor:
    """The model's own parameters become views of the result, so no weight is held twice."""
    if len(parameters) == 1:
        return parameters[0].data
    joined = torch.cat([each.data for each in parameters])
    for each, span in zip(parameters, spans_of([len(each) for each in parameters]), strict=True):
        each.data = joined[span]
    return joined
