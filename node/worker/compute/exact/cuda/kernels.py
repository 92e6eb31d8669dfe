"""The CUDA back end's host side: it allocates each operation's results and launches its kernels."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from node.worker.compute.exact.cuda import attention, loss, products, tokenwise
from node.worker.compute.exact.cuda import heads as head_kernels
from node.worker.compute.exact.cuda.launch import Grid, Launcher
from node.worker.compute.exact.cuda.tiles import ALIGNMENT, TOKEN_TILE
from node.worker.compute.exact.kernels import (
    HeadTransform,
    Indices,
    Kernels,
    LinearMap,
    NormWeights,
)
from protocol.exact.arithmetic import FEATURE_BLOCK, SUM_BLOCK, TOKEN_BLOCK, Floats

# Ranks and heads are padded to these sizes or to whole blocks. The test vectors have each of them.
_SMALL_RANK = 32
_SMALL_HEAD = 64
_NO_WINDOW = 2**30


class _Rounded(NamedTuple):
    integers: Tensor  # Rows × blocks × the block's size.
    scales: Tensor  # Blocks × rows.


class _Heads(NamedTuple):
    rounded: _Rounded  # A block for each head.
    width: int


class _Factors(NamedTuple):
    down: _Rounded  # A row for each rank.
    up: _Rounded  # A row for each feature of the result.
    rank: int


class _Packing(NamedTuple):
    row_spans: Tensor  # Each row's start and end.
    token_blocks: Tensor  # Each block's first token and its row's span, a row's last blocks first.
    positions: Tensor  # Of each token in its row.


class TritonKernels(Kernels):
    """`Kernels` in Triton, for NVIDIA GPUs. `tiles` says how values are laid out."""

    name = "cuda"
    row_alignment = 1
    parallel_passes = 1
    max_logits = 2**26

    def __init__(self, device: torch.device, launcher: Launcher | None = None) -> None:
        self.device = device
        self._launch = launcher or Launcher(device)
        # These stand for the arguments that a kernel is told not to read.
        self._absent = self._floats(1)
        self._no_factor = self._rounded(1, 1, _SMALL_RANK)

    def running_pass(self) -> AbstractContextManager[object]:
        return nullcontext()

    def upload(self, values: Floats) -> Tensor:
        return torch.tensor(np.ascontiguousarray(values), device=self.device)

    def zeros(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.int64, device=self.device)

    def download(self, values: Tensor) -> NDArray[np.int64]:
        return values.cpu().numpy()

    def matrix(self, integers: NDArray[np.int16]) -> Tensor:
        outputs, inputs = integers.shape
        shape = _round_up(outputs, FEATURE_BLOCK), _round_up(inputs, FEATURE_BLOCK)
        padded = torch.zeros(shape, dtype=torch.float16, device=self.device)
        padded[:outputs, :inputs] = torch.from_numpy(integers).to(self.device)
        return padded

    def factors(
        self, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor
    ) -> tuple[_Factors, _Factors]:
        a_down, a_up = self._round_factor(a, a_scales)
        b_down, b_up = self._round_factor(b.T, b_scales)
        return _Factors(a_down, b_up, len(a)), _Factors(b_down, a_up, len(a))

    def packing(self, starts: Sequence[int], lengths: Sequence[int]) -> _Packing:
        spans = [(start, start + length) for start, length in zip(starts, lengths, strict=True)]
        blocks = [(at, start, end) for start, end in spans for at in range(start, end, TOKEN_BLOCK)]
        # The blocks that see the most keys start first, so that none is left to run alone.
        blocks.sort(key=lambda block: block[1] - block[0])
        positions = np.concatenate([np.arange(length) for length in lengths])
        return _Packing(*(self._send(np.array(x, np.int32)) for x in (spans, blocks, positions)))

    def activations(self, values: Floats) -> Tensor:
        return self._activations(*values.shape).copy_(torch.from_numpy(values))

    def to_host(self, values: Tensor) -> Floats:
        return values.cpu().numpy()

    def take(self, values: Tensor, tokens: Indices) -> Tensor:
        return values.index_select(0, self._send(tokens))

    def put(self, add_to: Tensor, tokens: Indices, values: Tensor) -> Tensor:
        return add_to.index_copy_(0, self._send(tokens), values)

    def round(self, values: Tensor, scales: Tensor) -> _Rounded:
        rounded, grid = self._rounded_like(values)
        self._launch(tokenwise.round_scaled, grid, values, scales, *rounded, *values.shape)
        return rounded

    def norm(self, inputs: Tensor, norm: NormWeights, scales: Tensor) -> _Rounded:
        (count, width), (rounded, _) = inputs.shape, self._rounded_like(inputs)
        arguments = inputs, norm.weight, scales, *rounded, count, width, *_constants(norm, width)
        self._launch(tokenwise.norm, _token_grid(count), *arguments, warps=8)
        return rounded

    def norm_backward(
        self, gradient: Tensor, inputs: Tensor, norm: NormWeights, add_to: Tensor | None
    ) -> Tensor:
        count, width = inputs.shape
        results = self._activations(count, width)
        self._launch(
            tokenwise.norm_backward,
            _token_grid(count),
            *(gradient, inputs, norm.weight, self._or_absent(add_to), results),
            *(int(add_to is not None), count, width, *_constants(norm, width)),
            warps=8,
        )
        return results

    def project(
        self, inputs: _Rounded, linear: LinearMap, residual: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        (count, blocks, _), width = inputs.integers.shape, len(linear.scales)
        low_rank, low, up, rank_blocks = None, self._no_factor, self._no_factor, 0
        if linear.factors:
            low_rank, low = self._project_down(inputs, linear.factors)
            up, rank_blocks = linear.factors.up, len(low.scales)
        results = self._activations(count, width)
        self._launch(
            products.project,
            (_tiles(count, products.PRODUCT_TOKENS.value) * _tiles(width, FEATURE_BLOCK),),
            *(*inputs, linear.matrix, *low, *up, linear.scales),
            *(self._or_absent(linear.bias), self._or_absent(residual), results),
            *(int(linear.bias is not None), int(residual is not None)),
            *(count, blocks, rank_blocks, width, linear.is_backward, low.integers.shape[2]),
            warps=8,
        )
        return results, low_rank

    def add_factor_gradient(
        self,
        total: Tensor,
        low_rank: Tensor,
        wide: _Rounded,
        scales: Tensor,
        units: np.float32,
        rows: _Packing,
        *,
        transposed: bool,
    ) -> None:
        count, rank = low_rank.shape
        strides = total.stride()[::-1] if transposed else total.stride()
        self._launch(
            products.add_factor_gradient,
            (len(rows.row_spans), len(wide.scales), _tiles(rank, products.GRADIENT_RANKS.value)),
            *(total, low_rank, *wide, scales, rows.row_spans, float(units)),
            *(count, rank, len(scales), *strides),
        )

    def swiglu(self, gate: Tensor, up: Tensor, scales: Tensor) -> _Rounded:
        rounded, grid = self._rounded_like(gate)
        self._launch(tokenwise.swiglu, grid, gate, up, scales, *rounded, *gate.shape, warps=8)
        return rounded

    def swiglu_backward(
        self, gradient: Tensor, gate: Tensor, up: Tensor, gate_scales: Tensor, up_scales: Tensor
    ) -> tuple[_Rounded, _Rounded]:
        (grad_gate, grid), (grad_up, _) = self._rounded_like(gate), self._rounded_like(up)
        arguments = gradient, gate, up, gate_scales, up_scales, *grad_gate, *grad_up, *gate.shape
        self._launch(tokenwise.swiglu_backward, grid, *arguments, warps=8)
        return grad_gate, grad_up

    def round_heads(
        self, values: Tensor, heads: int, transform: HeadTransform | None, rows: _Packing
    ) -> _Heads:
        count, width = len(values), values.shape[1] // heads
        rounded = self._rounded(count, heads, _head_size(width))
        self._launch(
            head_kernels.round_heads,
            _token_grid(count, heads),
            *(values, *rounded, rows.positions, int(transform is not None)),
            *self._transform_arguments(transform, width),
            *(count, heads, width, _head_size(width)),
            warps=8,
        )
        return _Heads(rounded, width)

    def heads_backward(
        self,
        gradient: Tensor,
        inputs: Tensor | None,
        heads: int,
        transform: HeadTransform,
        rows: _Packing,
    ) -> Tensor:
        count, width = len(gradient), gradient.shape[1] // heads
        results = self._activations(count, heads * width)
        self._launch(
            head_kernels.heads_backward,
            _token_grid(count, heads),
            *(gradient, self._or_absent(inputs), results, rows.positions),
            *self._transform_arguments(transform, width),
            *(count, heads, width, _head_size(width)),
            warps=8,
        )
        return results

    def attend(
        self, queries: _Heads, keys: _Heads, values: _Heads, window: int | None, rows: _Packing
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        heads, count = queries.rounded.scales.shape
        results = self._activations(count, heads * queries.width)
        statistics = self._floats(heads, count), self._floats(heads, count)
        inputs = *queries.rounded, *keys.rounded, *values.rounded
        grid, sizes = _attention_layout(queries, keys, window, rows)
        self._launch(attention.attend, grid, *inputs, *statistics, results, *sizes)
        return results, statistics

    def attend_backward(
        self,
        gradient: _Heads,
        queries: _Heads,
        keys: _Heads,
        values: _Heads,
        statistics: tuple[Tensor, Tensor],
        window: int | None,
        rows: _Packing,
    ) -> tuple[Tensor, Tensor, Tensor]:
        (heads, count), width = queries.rounded.scales.shape, queries.width
        inputs = *gradient.rounded, *queries.rounded, *keys.rounded, *values.rounded
        kept = *statistics, self._floats(heads, count)
        grid, sizes = _attention_layout(queries, keys, window, rows)
        grad_queries = self._activations(count, heads * width)
        self._launch(attention.query_gradients, grid, *inputs, *kept, grad_queries, *sizes)
        # The gradients at the keys and at the values lie end to end, so one launch adds both.
        found = self._floats(2, count, heads * width)
        for results, at_values in zip(found, (False, True), strict=True):
            self._launch(attention.key_gradients, grid, *inputs, *kept, results, *sizes, at_values)
        key_heads = len(keys.rounded.scales)
        if key_heads < heads:
            by_head, found = found, self._floats(2, count, key_heads * width)
            self._launch(
                head_kernels.add_sharing_heads,
                _token_grid(2 * count, key_heads),
                *(by_head, found, 2 * count, key_heads, heads // key_heads, width),
            )
        return grad_queries, found[0], found[1]

    def cross_entropy(
        self, logits: Tensor, targets: Indices, scales: Tensor | None
    ) -> tuple[Floats, Floats, _Rounded | None]:
        (count, width), labels = logits.shape, self._send(targets)
        largest, blocks = logits.amax(1), _tiles(width, SUM_BLOCK)
        block_sums, terms = self._floats(blocks, count), self._activations(2, count)
        grid = _token_grid(count, blocks)
        self._launch(loss.sum_exp_blocks, grid, logits, largest, block_sums, count, width)
        arguments = logits, largest, block_sums, labels, *terms.unbind(), count, width
        self._launch(loss.loss_terms, _token_grid(count), *arguments, warps=1)
        rounded = None
        if scales is not None:
            rounded, grid = self._rounded_like(logits)
            arguments = logits, largest, terms[0], labels, scales, *rounded, count, width
            self._launch(loss.logit_gradients, grid, *arguments, warps=8)
        exp_sums, target_logits = self.to_host(terms)
        return exp_sums, target_logits, rounded

    def _round_factor(self, factor: Tensor, scales: Tensor) -> tuple[_Rounded, _Rounded]:
        rank, width = factor.shape
        size = _SMALL_RANK if rank <= _SMALL_RANK else FEATURE_BLOCK
        blocks, rank_blocks = _tiles(width, FEATURE_BLOCK), _tiles(rank, size)
        down = self._rounded(rank_blocks * size, blocks, FEATURE_BLOCK)
        up = self._rounded(blocks * FEATURE_BLOCK, rank_blocks, size)
        arguments = factor, scales, *down, *up, rank, width, *factor.stride(), size
        self._launch(products.round_factor, (blocks, rank_blocks), *arguments, warps=8)
        return down, up

    def _project_down(self, inputs: _Rounded, factors: _Factors) -> tuple[Tensor, _Rounded]:
        (blocks, count), (_, rank_blocks, size) = inputs.scales.shape, factors.up.integers.shape
        low_rank = self._activations(count, factors.rank)
        rounded = self._rounded(count, rank_blocks, size)
        self._launch(
            products.project_down,
            (_tiles(count, products.LOW_RANK_TOKENS.value), rank_blocks),
            *(*inputs, *factors.down, low_rank, *rounded, count, blocks, factors.rank, size),
        )
        return low_rank, rounded

    def _transform_arguments(self, transform: HeadTransform | None, width: int) -> tuple[Any, ...]:
        transform = transform or HeadTransform(None, self._absent, self._absent, 1.0)
        norm = transform.norm or NormWeights(self._absent, 0.0)
        return (
            *(transform.cos, transform.sin, norm.weight, int(transform.norm is not None)),
            *(_single(transform.scale), *_constants(norm, width)),
        )

    def _send(self, values: NDArray[Any]) -> Tensor:
        """Copy indices to the GPU without waiting for the work that it has queued."""
        return torch.from_numpy(np.ascontiguousarray(values)).to(self.device, non_blocking=True)

    def _or_absent(self, values: Tensor | None) -> Tensor:
        return self._absent if values is None else values

    def _floats(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def _activations(self, count: int, width: int) -> Tensor:
        padded = self._floats(count, _round_up(width, ALIGNMENT.value))
        return padded if padded.shape[1] == width else padded[:, :width]

    def _rounded(self, rows: int, blocks: int, size: int) -> _Rounded:
        integers = torch.empty((rows, blocks, size), dtype=torch.float16, device=self.device)
        return _Rounded(integers, self._floats(blocks, rows))

    def _rounded_like(self, values: Tensor) -> tuple[_Rounded, Grid]:
        """Allocate the rounded form of activations, and give a program to each of its tiles."""
        count, blocks = len(values), _tiles(values.shape[1], FEATURE_BLOCK)
        return self._rounded(count, blocks, FEATURE_BLOCK), _token_grid(count, blocks)


def _tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def _round_up(size: int, multiple: int) -> int:
    return _tiles(size, multiple) * multiple


def _token_grid(count: int, parts: int = 1) -> Grid:
    # One axis, since the others end at 65,535.
    return (_tiles(count, TOKEN_TILE.value) * parts,)


def _head_size(width: int) -> int:
    return _SMALL_HEAD if width <= _SMALL_HEAD else FEATURE_BLOCK


def _single(value: float) -> float:
    return float(np.float32(value))


def _constants(norm: NormWeights, width: int) -> tuple[float, float]:
    return _single(1 / width), _single(norm.epsilon)


def _attention_layout(
    queries: _Heads, keys: _Heads, window: int | None, rows: _Packing
) -> tuple[Grid, tuple[object, ...]]:
    """Give the grid of every attention kernel, and its last arguments."""
    count, heads, size = queries.rounded.integers.shape
    sizes = count, heads, len(keys.rounded.scales), queries.width, window or _NO_WINDOW, size
    return (len(rows.token_blocks) * heads,), (rows.token_blocks, *sizes)
