"""The portable back end: the exact kernels in plain torch operations, on any device."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from node.worker.compute.exact.kernels import (
    HeadTransform,
    Indices,
    Kernels,
    LinearMap,
    NormWeights,
)
from node.worker.compute.exact.torch_arithmetic import (
    RoundedTensor,
    clamp,
    dot,
    exp,
    inverse,
    round_features,
    square_root,
    total,
    weighted_sum,
)
from protocol.exact.arithmetic import TOKEN_BLOCK, Floats
from protocol.exact.step import MAX_GRADIENT_UNITS

_QUERIES_AT_ONCE = 2 * TOKEN_BLOCK
RoundedFactors = tuple[RoundedTensor, RoundedTensor]


class TensorPacking(NamedTuple):
    """Where a pass's rows lie, and each token's position in its row."""

    spans: list[slice]
    positions: Tensor


class PortableKernels(Kernels):
    """`Kernels` on tensors of tokens × features. Rounded heads are heads × tokens × features."""

    name = "portable"
    row_alignment = 1
    parallel_passes = 1

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.max_logits = 2**23 if device.type == "cpu" else 2**26

    def running_pass(self) -> AbstractContextManager[object]:
        return nullcontext()

    def upload(self, values: Floats) -> Tensor:
        return torch.tensor(values, device=self.device)

    def zeros(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.int64, device=self.device)

    def download(self, values: Tensor) -> NDArray[np.int64]:
        return values.cpu().numpy()

    def matrix(self, integers: NDArray[np.int16]) -> Tensor:
        return torch.from_numpy(integers).to(self.device).half()

    def factors(
        self, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor
    ) -> tuple[RoundedFactors, RoundedFactors]:
        a, b = a * a_scales, b * b_scales[:, None]
        return (round_features(a), round_features(b)), (round_features(b.T), round_features(a.T))

    def packing(self, starts: Sequence[int], lengths: Sequence[int]) -> TensorPacking:
        spans = [slice(at, at + length) for at, length in zip(starts, lengths, strict=True)]
        return TensorPacking(spans, self._indices(np.concatenate([np.arange(x) for x in lengths])))

    def activations(self, values: Floats) -> Tensor:
        return self.upload(values)

    def to_host(self, values: Tensor) -> Floats:
        return values.cpu().numpy()

    def take(self, values: Tensor, tokens: Indices) -> Tensor:
        return values[self._indices(tokens)]

    def put(self, add_to: Tensor, tokens: Indices, values: Tensor) -> Tensor:
        return add_to.index_copy_(0, self._indices(tokens), values)

    def round(self, values: Tensor, scales: Tensor) -> RoundedTensor:
        return round_features(values * scales)

    def norm(self, inputs: Tensor, norm: NormWeights, scales: Tensor) -> RoundedTensor:
        return round_features(inputs * _inverse_rms(inputs, norm) * norm.weight * scales)

    def norm_backward(
        self, gradient: Tensor, inputs: Tensor, norm: NormWeights, add_to: Tensor | None
    ) -> Tensor:
        result = _norm_backward(gradient, inputs, norm)
        return result if add_to is None else result.add_(add_to)

    def project(
        self, inputs: RoundedTensor, linear: LinearMap, residual: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        outputs = dot(inputs, linear.matrix.T if linear.is_backward else linear.matrix, None)
        low_rank = None
        if linear.factors:
            down, up = linear.factors
            low_rank = dot(inputs, down.integers, down.scales)
            outputs = dot(round_features(low_rank), up.integers, up.scales, outputs)
        outputs.mul_(linear.scales)
        for each in (linear.bias, residual):
            if each is not None:
                outputs.add_(each)
        return outputs, low_rank

    def add_factor_gradient(
        self,
        total: Tensor,
        low_rank: Tensor,
        wide: RoundedTensor,
        scales: Tensor,
        units: np.float32,
        rows: TensorPacking,
        *,
        transposed: bool,
    ) -> None:
        for span in rows.spans:
            gradient = weighted_sum(low_rank[span].T, wide.rows(span)) * scales
            integers = clamp(gradient * float(units), float(MAX_GRADIENT_UNITS)).round_().long()
            total.add_(integers.T if transposed else integers)

    def swiglu(self, gate: Tensor, up: Tensor, scales: Tensor) -> RoundedTensor:
        return round_features(gate * inverse(exp(-gate) + 1) * up * scales)

    def swiglu_backward(
        self, gradient: Tensor, gate: Tensor, up: Tensor, gate_scales: Tensor, up_scales: Tensor
    ) -> tuple[RoundedTensor, RoundedTensor]:
        sigmoid = inverse(exp(-gate) + 1)
        activated = gate * sigmoid
        grad_gate = gradient * up * (sigmoid + activated * (-sigmoid + 1))
        grad_up = gradient * activated
        return round_features(grad_gate * gate_scales), round_features(grad_up * up_scales)

    def round_heads(
        self, values: Tensor, heads: int, transform: HeadTransform | None, rows: TensorPacking
    ) -> RoundedTensor:
        values = _split_heads(values, heads)
        if transform:
            if norm := transform.norm:
                values = values * _inverse_rms(values, norm) * norm.weight
            cos, sin = transform.cos[rows.positions], transform.sin[rows.positions]
            values = _rotate(values, cos, sin) * _single(transform.scale)
        return round_features(values)

    def heads_backward(
        self,
        gradient: Tensor,
        inputs: Tensor | None,
        heads: int,
        transform: HeadTransform,
        rows: TensorPacking,
    ) -> Tensor:
        cos, sin = transform.cos[rows.positions], transform.sin[rows.positions]
        gradient = _rotate(_split_heads(gradient, heads) * _single(transform.scale), cos, -sin)
        if transform.norm:
            assert inputs is not None
            gradient = _norm_backward(gradient, _split_heads(inputs, heads), transform.norm)
        return _join_heads(gradient)

    def attend(
        self,
        queries: RoundedTensor,
        keys: RoundedTensor,
        values: RoundedTensor,
        window: int | None,
        rows: TensorPacking,
    ) -> tuple[Tensor, object]:
        queries, keys, values = _by_key_head(keys, queries, keys, values)
        outputs = torch.empty_like(queries.integers, dtype=torch.float32)
        for asking, seen, exps in _exp_scores(queries, keys, window, rows):
            outputs[..., asking, :] = weighted_sum(exps, values.rows(seen)) * inverse(total(exps))
        return _join_heads(outputs.flatten(0, 1)), None

    def attend_backward(
        self,
        gradient: RoundedTensor,
        queries: RoundedTensor,
        keys: RoundedTensor,
        values: RoundedTensor,
        statistics: object,
        window: int | None,
        rows: TensorPacking,
    ) -> tuple[Tensor, Tensor, Tensor]:
        gradient, queries, keys, values = _by_key_head(keys, gradient, queries, keys, values)
        grad_queries, grad_keys, grad_values = (
            torch.zeros_like(queries.integers, dtype=torch.float32) for _ in range(3)
        )
        for asking, seen, exps in _exp_scores(queries, keys, window, rows):
            weights = exps * inverse(total(exps))
            grad_weights = dot(gradient.rows(asking), *values.rows(seen))
            grad_scores = weights * (grad_weights - total(weights * grad_weights))
            grad_queries[..., asking, :] = weighted_sum(grad_scores, keys.rows(seen))
            for sums, left, right in (
                (grad_keys, grad_scores, queries),
                (grad_values, weights, gradient),
            ):
                sums[..., seen, :] = weighted_sum(left.mT, right.rows(asking), sums[..., seen, :])
        grad_q = _join_heads(grad_queries.flatten(0, 1))
        return grad_q, add_sharing_heads(grad_keys), add_sharing_heads(grad_values)

    def cross_entropy(
        self, logits: Tensor, targets: Indices, scales: Tensor | None
    ) -> tuple[Floats, Floats, RoundedTensor | None]:
        at_targets = self._indices(np.arange(len(targets))), self._indices(targets)
        exps = exp(logits.sub_(logits.amax(1, keepdim=True)))
        exp_sums, rounded = total(exps), None
        if scales is not None:
            exps.mul_(inverse(exp_sums))[at_targets] -= 1
            rounded = round_features(exps.mul_(scales))
        return self.to_host(exp_sums[:, 0]), self.to_host(logits[at_targets]), rounded

    def _indices(self, values: Indices) -> Tensor:
        return torch.from_numpy(values).to(self.device)


def add_sharing_heads(gradient: Tensor) -> Tensor:
    """From key heads × sharing heads × tokens × features, add in order to tokens × features."""
    result, *others = gradient.unbind(1)
    for each in others:
        result = result + each
    return _join_heads(result)


def _single(value: float) -> float:
    return float(np.float32(value))


def _inverse_rms(inputs: Tensor, norm: NormWeights) -> Tensor:
    mean_square = total(inputs * inputs) * _single(1 / inputs.shape[-1])
    return inverse(square_root(mean_square + _single(norm.epsilon)))


def _norm_backward(gradient: Tensor, inputs: Tensor, norm: NormWeights) -> Tensor:
    inverse_rms = _inverse_rms(inputs, norm)
    unit, weighted = inputs * inverse_rms, gradient * norm.weight
    along = total(weighted * unit) * _single(1 / inputs.shape[-1])
    result: Tensor = (weighted - unit * along) * inverse_rms
    return result


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _split_heads(values: Tensor, heads: int) -> Tensor:
    return values.view(len(values), heads, -1).transpose(0, 1)


def _join_heads(heads: Tensor) -> Tensor:
    return heads.transpose(0, 1).flatten(1).contiguous()


def _by_key_head(keys: RoundedTensor, *heads: RoundedTensor) -> Iterator[RoundedTensor]:
    """Group heads by the key head that they share, so that keys and values broadcast."""
    count = len(keys.integers)
    for each in heads:
        yield RoundedTensor(*(part.view(count, -1, *part.shape[1:]) for part in each))


def _exp_scores(
    queries: RoundedTensor, keys: RoundedTensor, window: int | None, rows: TensorPacking
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield a few queries at a time, the blocks of keys that they see, and e^(score - largest)."""
    for span in rows.spans:
        length = span.stop - span.start
        reach = window or length
        for first in range(0, length, _QUERIES_AT_ONCE):
            end = span.start + min(first + _QUERIES_AT_ONCE, length)
            first_key = max(0, first - reach + 1) // TOKEN_BLOCK * TOKEN_BLOCK
            asking, seen = slice(span.start + first, end), slice(span.start + first_key, end)
            behind = rows.positions[asking, None] - rows.positions[seen]
            is_hidden = (behind < 0) | (behind >= reach)
            scores = dot(queries.rows(asking), *keys.rows(seen))
            largest = scores.masked_fill(is_hidden, -torch.inf).amax(-1, keepdim=True)
            yield asking, seen, exp(scores - largest).masked_fill_(is_hidden, 0)
