"""The CPU back end's `Kernels`: each allocates its results, and runs compiled code on threads."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
from numpy.typing import NDArray

from node.worker.compute.exact.cpu import attention, elementwise, linear
from node.worker.compute.exact.cpu.arithmetic import GROUP
from node.worker.compute.exact.cpu.compiler import load_kernels
from node.worker.compute.exact.cpu.language import LANES, Routine
from node.worker.compute.exact.cpu.products import BLOCK_TILES, PANEL
from node.worker.compute.exact.cpu.threads import KernelThreads
from node.worker.compute.exact.cpu.tiles import (
    AlignedVectors,
    HostArray,
    PackedMatrix,
    RoundedTiles,
    TilePacking,
    Tiles,
    address_of,
    ceil_div,
)
from node.worker.compute.exact.kernels import (
    HeadTransform,
    Indices,
    Kernels,
    LinearMap,
    NormWeights,
)
from protocol.exact.arithmetic import TOKEN_BLOCK, Floats

TileFactors = tuple[RoundedTiles, RoundedTiles]
_ELEMENTWISE_WORK = 30  # About so many instructions for each vector.


class CpuKernels(Kernels):
    """`Kernels` for one of `targets.instruction_sets()`. It needs neither torch nor a compiler."""

    row_alignment = LANES
    max_logits = 2**23

    def __init__(self, threads: int, instruction_set: str) -> None:
        self.name = instruction_set
        self.parallel_passes = threads
        self._compiled = load_kernels(instruction_set)
        self._threads = KernelThreads(threads)

    def running_pass(self) -> AbstractContextManager[object]:
        return self._threads.running_pass()

    def upload(self, values: Floats) -> HostArray:
        return np.array(values, np.float32, order="C").view(HostArray)

    def zeros(self, size: int) -> HostArray:
        return np.zeros(size, np.int64).view(HostArray)

    def download(self, values: HostArray) -> NDArray[np.int64]:
        return np.asarray(values)

    def matrix(self, integers: NDArray[np.int16]) -> PackedMatrix:
        return PackedMatrix(integers)

    def factors(
        self, a: Floats, b: Floats, a_scales: HostArray, b_scales: HostArray
    ) -> tuple[TileFactors, TileFactors]:
        with np.errstate(all="ignore"):
            a, b = a * a_scales, b * b_scales[:, None]
        rank = ceil_div(len(a), LANES) * LANES

        def rounded(down: Floats, up: Floats) -> TileFactors:
            return self.round(self.activations(down)), self.round(self.activations(up, rank))

        return rounded(a, b), rounded(b.T, a.T)

    def packing(self, starts: Sequence[int], lengths: Sequence[int]) -> TilePacking:
        return TilePacking(starts, lengths)

    def activations(self, values: Floats, padded_width: int | None = None) -> Tiles:
        tokens, width = values.shape
        result = Tiles(ceil_div(tokens, LANES), padded_width or width)
        steps = (each // values.itemsize for each in values.strides)
        to_tiles = self._compiled[elementwise.to_tiles]
        to_tiles(tokens, width, values.ctypes.data, *steps, result.stride, result.address)
        return result

    def to_host(self, values: Tiles) -> Floats:
        return values.floats.transpose(0, 2, 1).reshape(-1, values.width)

    def take(self, values: Tiles, tokens: Indices) -> Tiles:
        return self.activations(values.floats[tokens // LANES, :, tokens % LANES])

    def put(self, add_to: Tiles, tokens: Indices, values: Tiles) -> Tiles:
        add_to.floats[tokens // LANES, :, tokens % LANES] = self.to_host(values)[: len(tokens)]
        return add_to

    def round(self, values: Tiles, scales: HostArray | None = None) -> RoundedTiles:
        result = RoundedTiles(values.tiles, values.width)
        self._by_tile(elementwise.round_tiles, values, address_of(scales), *result.addresses)
        return result

    def norm(self, inputs: Tiles, norm: NormWeights, scales: HostArray) -> RoundedTiles:
        result = RoundedTiles(inputs.tiles, inputs.width)
        self._by_tile(elementwise.norm, inputs, *_of(norm), address_of(scales), *result.addresses)
        return result

    def norm_backward(
        self, gradient: Tiles, inputs: Tiles, norm: NormWeights, add_to: Tiles | None
    ) -> Tiles:
        result = add_to or Tiles(inputs.tiles, inputs.width)
        arguments = inputs.address, *_of(norm), add_to is not None, result.address
        self._by_tile(elementwise.norm_backward, gradient, *arguments)
        return result

    def project(
        self, inputs: RoundedTiles, layer: LinearMap, residual: Tiles | None
    ) -> tuple[Tiles, Tiles | None]:
        tiles, width, low_rank = inputs.tiles, inputs.width, None
        adapter = [0] * 5
        if layer.factors:
            down, up = layer.factors
            low_rank, rounded = Tiles(tiles, up.width), RoundedTiles(tiles, up.width)
            self._run(
                linear.project_down,
                ceil_div(tiles, linear.LOW_RANK_TILES),
                tiles * width * up.width // 2,
                *(tiles, width, up.width, *inputs.addresses, *down.addresses),
                *(low_rank.address, *rounded.addresses),
            )
            adapter = [up.width, *rounded.addresses, *up.addresses]
        outputs = layer.matrix.shape[layer.is_backward]
        result = Tiles(tiles, outputs, ceil_div(outputs, GROUP) * GROUP)
        self._run(
            linear.project,
            ceil_div(outputs, PANEL) * ceil_div(tiles, linear.MAX_TILES),
            tiles * width * outputs // 2,
            *(tiles, width, outputs, *inputs.addresses),
            *(layer.matrix.address, layer.is_backward, *adapter),
            *(address_of(layer.scales), address_of(layer.bias)),
            *(residual.address if residual else 0, result.address),
        )
        return result, low_rank

    def add_factor_gradient(
        self,
        total: HostArray,
        low_rank: Tiles,
        wide: RoundedTiles,
        scales: HostArray,
        units: np.float32,
        rows: TilePacking,
        *,
        transposed: bool,
    ) -> None:
        self._run(
            linear.add_factor_gradient,
            wide.blocks * low_rank.width // LANES,
            wide.tiles * wide.width * low_rank.width,
            *(*rows.rows, total.shape[transposed], low_rank.address, wide.width, *wide.addresses),
            *(address_of(scales), float(units), transposed, address_of(total)),
        )

    def swiglu(self, gate: Tiles, up: Tiles, scales: HostArray) -> RoundedTiles:
        result = RoundedTiles(gate.tiles, gate.width)
        self._by_tile(elementwise.swiglu, gate, up.address, address_of(scales), *result.addresses)
        return result

    def swiglu_backward(
        self, gradient: Tiles, gate: Tiles, up: Tiles, gate_scales: HostArray, up_scales: HostArray
    ) -> tuple[RoundedTiles, RoundedTiles]:
        grad_gate, grad_up = RoundedTiles(up.tiles, up.width), RoundedTiles(up.tiles, up.width)
        self._by_tile(
            elementwise.swiglu_backward,
            gradient,
            *(gate.address, up.address, address_of(gate_scales), address_of(up_scales)),
            *(*grad_gate.addresses, *grad_up.addresses),
        )
        return grad_gate, grad_up

    def round_heads(
        self, values: Tiles, heads: int, transform: HeadTransform | None, rows: TilePacking
    ) -> RoundedTiles:
        result = RoundedTiles(values.tiles, values.width, heads)
        self._by_head(elementwise.round_heads, values, heads, transform, rows, *result.addresses)
        return result

    def heads_backward(
        self,
        gradient: Tiles,
        inputs: Tiles | None,
        heads: int,
        transform: HeadTransform,
        rows: TilePacking,
    ) -> Tiles:
        result = Tiles(gradient.tiles, gradient.width)
        addresses = inputs.address if inputs else 0, result.address
        self._by_head(elementwise.heads_backward, gradient, heads, transform, rows, *addresses)
        return result

    def attend(
        self,
        queries: RoundedTiles,
        keys: RoundedTiles,
        values: RoundedTiles,
        window: int | None,
        rows: TilePacking,
    ) -> tuple[Tiles, None]:
        result = Tiles(queries.tiles, queries.width)
        units = queries.blocks * ceil_div(rows.longest, TOKEN_BLOCK)
        self._attention(
            attention.attend, units, queries, keys, values, window, rows, result.address
        )
        return result, None

    def attend_backward(
        self,
        gradient: RoundedTiles,
        queries: RoundedTiles,
        keys: RoundedTiles,
        values: RoundedTiles,
        statistics: None,
        window: int | None,
        rows: TilePacking,
    ) -> tuple[Tiles, Tiles, Tiles]:
        grad_q, grad_k, grad_v = (Tiles(queries.tiles, queries.width) for _ in range(3))
        self._attention(
            attention.attend_backward,
            queries.blocks * rows.rows[0],
            *(queries, keys, values, window, rows),
            *(*gradient.addresses, grad_q.address, grad_k.address, grad_v.address),
        )
        return grad_q, self._add_sharing_heads(grad_k, keys), self._add_sharing_heads(grad_v, keys)

    def cross_entropy(
        self, logits: Tiles, targets: Indices, scales: HostArray | None
    ) -> tuple[Floats, Floats, RoundedTiles | None]:
        padded = np.zeros(logits.tiles * LANES, np.int32)
        padded[: len(targets)] = targets
        exp_sums, target_logits = np.empty((2, len(padded)), np.float32)
        gradient = None if scales is None else RoundedTiles(logits.tiles, logits.stride)
        self._by_tile(
            elementwise.cross_entropy,
            logits,
            *(each.ctypes.data for each in (padded, exp_sums, target_logits)),
            address_of(scales),
            *(gradient.addresses if gradient else (0, 0)),
        )
        return exp_sums[: len(targets)], target_logits[: len(targets)], gradient

    def _run(self, kernel: Routine, units: int, work: int, *arguments: float) -> None:
        self._threads.run(self._compiled[kernel], self._threads.count_for(units, work), *arguments)

    def _by_tile(self, kernel: Routine, values: Tiles, *arguments: float) -> None:
        tiles, width = values.tiles, values.width
        work = tiles * width * _ELEMENTWISE_WORK
        self._run(kernel, tiles, work, tiles, width, values.address, *arguments)

    def _by_head(
        self,
        kernel: Routine,
        values: Tiles,
        heads: int,
        transform: HeadTransform | None,
        rows: TilePacking,
        *arguments: float,
    ) -> None:
        settings: list[float] = [0] * 5
        if transform:
            if not rows.rotary:
                tables = transform.cos, transform.sin
                rows.rotary = [self.activations(each[: rows.longest]) for each in tables]
            cos, sin = rows.rotary
            settings = [cos.address, sin.address, transform.scale, *_of(transform.norm)]
        self._run(
            kernel,
            values.tiles * heads,
            values.tiles * values.width * _ELEMENTWISE_WORK,
            *(values.tiles, heads, values.width // heads, values.address, rows.places),
            *(*settings, *arguments),
        )

    def _attention(
        self,
        kernel: Routine,
        units: int,
        queries: RoundedTiles,
        keys: RoundedTiles,
        values: RoundedTiles,
        window: int | None,
        rows: TilePacking,
        *arguments: float,
    ) -> None:
        reach = min(window or rows.longest, rows.longest)
        threads = self._threads.count_for(units, queries.tiles * queries.width * reach)
        # Scores and their gradients, for a window that is widened to whole blocks at both ends.
        size = 2 * BLOCK_TILES * (reach + 2 * TOKEN_BLOCK)
        scratch = AlignedVectors(threads * size)
        self._threads.run(
            self._compiled[kernel],
            threads,
            *(*rows.rows, queries.blocks, keys.blocks, keys.width // keys.blocks, reach),
            *(*queries.addresses, *keys.addresses, *values.addresses, scratch.address, size),
            *arguments,
        )

    def _add_sharing_heads(self, gradient: Tiles, keys: RoundedTiles) -> Tiles:
        if gradient.width == keys.width:
            return gradient
        result, groups = Tiles(keys.tiles, keys.width), keys.tiles * keys.blocks
        self._run(
            attention.add_sharing_heads,
            groups,
            gradient.tiles * gradient.width,
            *(groups, gradient.width // keys.width, keys.width // keys.blocks),
            *(gradient.address, result.address),
        )
        return result


def _of(norm: NormWeights | None) -> tuple[int, float]:
    return (address_of(norm.weight), norm.epsilon) if norm else (0, 0.0)
