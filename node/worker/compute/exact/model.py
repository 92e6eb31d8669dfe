"""A whole model on any exact back end: its frozen layers, and passes over a batch's rows."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from typing import Protocol, TypeVar

import numpy as np

from node.worker.compute.exact.kernels import Activations, Array, Indices, Kernels, NormWeights
from node.worker.compute.exact.layer import Backward, ExactDecoderLayer, PassRows
from node.worker.compute.exact.linear import ExactLinear, GradientTotals
from node.worker.compute.row_splitting import split_into_passes
from node.worker.memory_estimate import MicroBatchPlan
from protocol.adapter import Layout, Vector
from protocol.exact.architecture import GROUPS, Architecture
from protocol.exact.arithmetic import Floats
from protocol.exact.frozen import freeze
from protocol.exact.step import ExactSums, loss_units, read_row, row_witness, units_per_gradient
from protocol.rows import Row

S = TypeVar("S")
T = TypeVar("T")


class BaseWeights(Protocol):
    """A base model's tensors, each widened to float32 when it is asked for."""

    def tensor(self, name: str) -> Floats: ...

    def embeddings(self, tokens: Indices) -> Floats: ...


class ExactModel:
    """A frozen base model and a LoRA adapter. Call `set_adapter` first.

    Its results equal `ReferenceModel`'s, whatever the kernels, the plan or the threads.
    """

    def __init__(
        self, architecture: Architecture, base: BaseWeights, kernels: Kernels, threads: int = 1
    ) -> None:
        """`threads` is how many derive the frozen weights."""
        self.architecture = architecture
        self.kernels = kernels
        self._base = base
        self._linears: list[ExactLinear] = []
        head = freeze([base.tensor(architecture.output_layer)])[0]
        self._head = ExactLinear(kernels, "lm_head", head, None)
        self._final_norm = self._load_norm("model.norm")
        layers = list(zip(architecture.layer_prefixes(), architecture.windows, strict=True))
        self._layers = _map_in_threads(self._load_layer, layers, threads)
        self._rotary: tuple[Array, Array] = [], []

    def set_adapter(self, layout: Layout, weights: Vector, scale: float) -> None:
        """Use this adapter in later calls. `scale` is LoRA's alpha over its rank."""
        self._layout = layout
        tensors = self._by_name(self.kernels.upload(weights))
        for linear in self._linears:
            linear.set_adapter(tensors, scale)

    def row_losses(self, rows: Sequence[Row], plan: MicroBatchPlan) -> list[int]:
        """Compute each row's summed loss, in its units."""
        losses, _ = self._run_passes(rows, plan, None, witness=False)
        return losses

    def gradient(
        self, rows: Sequence[Row], labels: int, plan: MicroBatchPlan, *, witness: bool = False
    ) -> ExactSums:
        """Compute what `rows` add to a batch that has `labels` labelled tokens."""
        total = self.kernels.zeros(self._layout.size)
        totals = GradientTotals(self._by_name(total), units_per_gradient(labels))
        losses, witnesses = self._run_passes(rows, plan, totals, witness=witness)
        return ExactSums(self.kernels.download(total), sum(losses), witnesses)

    def parallel_passes(self, rows: Sequence[Row]) -> int:
        """Count the passes that could run side by side. They share a plan's tokens."""
        return min(self.kernels.parallel_passes, len(rows))

    def _run_passes(
        self,
        rows: Sequence[Row],
        plan: MicroBatchPlan,
        totals: GradientTotals | None,
        *,
        witness: bool,
    ) -> tuple[list[int], dict[int, bytes]]:
        if max(row.tokens.max() for row in rows) >= self.architecture.vocabulary:
            raise ValueError("a token is outside the vocabulary")  # Kernels check no index.
        longest = max(row.length for row in rows)
        if longest > len(self._rotary[0]):
            cos, sin = self.architecture.rotary.tables(1 << longest.bit_length())
            self._rotary = self.kernels.upload(cos), self.kernels.upload(sin)
        losses, witnesses = [0] * len(rows), {}

        def run(positions: list[int]) -> None:
            packed = _PackedPass([rows[at] for at in positions], self.kernels.row_alignment)
            with self.kernels.running_pass():
                token_losses, grad_inputs = self._run_pass(packed, totals, plan.recomputes)
            for at, span in zip(positions, packed.label_spans, strict=True):
                losses[at] = int(token_losses[span].sum())
            if witness:
                found = self.kernels.to_host(grad_inputs)
                for at, span in zip(positions, packed.spans, strict=True):
                    witnesses[at] = row_witness(found[span])

        threads = max(1, min(self.parallel_passes(rows), plan.tokens // longest))
        passes = split_into_passes(rows, range(len(rows)), plan.tokens // threads, threads)
        _map_in_threads(run, passes, threads)
        return losses, witnesses

    def _run_pass(
        self, packed: "_PackedPass", totals: GradientTotals | None, recomputes: bool
    ) -> tuple[Indices, Activations | None]:
        """Give each labelled token's loss. With `totals`, run the backward pass too."""
        embedded = np.zeros((packed.size, self.architecture.width), np.float32)
        embedded[packed.places] = self._base.embeddings(packed.tokens)
        residual = self.kernels.activations(embedded)
        starts = [span.start for span in packed.spans]
        packing = self.kernels.packing(starts, [span.stop - span.start for span in packed.spans])
        rows = PassRows(packing, *self._rotary)
        if totals is None:
            for layer in self._layers:
                residual = layer.forward(residual, rows)[0]
            return self._output_layer(residual, packed, None)

        backwards: list[Backward] = []
        for layer in self._layers:
            forward = layer.forward_checkpointed if recomputes else layer.forward
            residual, backward = forward(residual, rows)
            backwards.append(backward)
        zeros = self.kernels.activations(np.zeros_like(embedded))
        losses, gradient = self._output_layer(residual, packed, zeros)
        while backwards:
            gradient = backwards.pop()(gradient, totals)
        return losses, gradient

    def _output_layer(
        self, residual: Activations, packed: "_PackedPass", gradient: Activations | None
    ) -> tuple[Indices, Activations | None]:
        """Compute the losses, and fill in `gradient` if there is one, a few tokens at a time."""
        kernels, head, norm = self.kernels, self._head, self._final_norm
        scales = None if gradient is None else head.gradient_scales
        labels = len(packed.targets)
        count = min(labels, -(-labels * self.architecture.vocabulary // kernels.max_logits))
        size = -(-labels // (count * kernels.row_alignment)) * kernels.row_alignment
        losses = []
        for first in range(0, labels, size):
            places = packed.label_places[first : first + size]
            hidden = kernels.take(residual, places)
            exp_sums, target_logits, grad_logits = kernels.cross_entropy(
                head.forward(kernels.norm(hidden, norm, head.input_scales))[0],
                packed.targets[first : first + size],
                scales,
            )
            losses.append(loss_units(exp_sums, target_logits))
            if gradient is not None:
                grad_hidden = kernels.norm_backward(
                    head.backward(grad_logits)[0], hidden, norm, None
                )
                gradient = kernels.put(gradient, places, grad_hidden)
        return np.concatenate(losses), gradient

    def _load_layer(self, layer: tuple[str, int | None]) -> ExactDecoderLayer:
        (prefix, window), read, linears = layer, self._base.tensor, {}
        for group in GROUPS:
            matrices = freeze([read(f"{prefix}{name}.weight") for name in group])
            for name, matrix in zip(group, matrices, strict=True):
                bias = read(f"{prefix}{name}.bias") if name in self.architecture.biased else None
                linears[name] = ExactLinear(self.kernels, prefix + name, matrix, bias)
        self._linears += linears.values()
        names = ["input_layernorm", "post_attention_layernorm"]
        if self.architecture.has_head_norms:
            names += ["self_attn.q_norm", "self_attn.k_norm"]
        norms = {name: self._load_norm(prefix + name) for name in names}
        return ExactDecoderLayer(self.kernels, self.architecture, window, linears, norms)

    def _load_norm(self, name: str) -> NormWeights:
        weight = self.kernels.upload(self._base.tensor(name + ".weight"))
        return NormWeights(weight, self.architecture.epsilon)

    def _by_name(self, flat: Array) -> dict[str, Array]:
        return {each.name: flat[span].reshape(each.shape) for each, span in self._layout.spans()}


class _PackedPass:
    """Rows laid end to end, each from a multiple of `alignment`. A place is an index in that."""

    def __init__(self, rows: Sequence[Row], alignment: int) -> None:
        tokens, positions, targets = zip(*map(read_row, rows), strict=True)
        sizes = (-(-len(each) // alignment) * alignment for each in tokens)
        *starts, self.size = accumulate(sizes, initial=0)
        self.spans = [slice(at, at + len(each)) for at, each in zip(starts, tokens, strict=True)]
        self.tokens, self.targets = np.concatenate(tokens), np.concatenate(targets)
        self.places = np.concatenate([np.arange(span.start, span.stop) for span in self.spans])
        self.label_places = np.concatenate([a + b for a, b in zip(starts, positions, strict=True)])
        label_ends = accumulate(map(len, targets), initial=0)
        self.label_spans = [slice(*ends) for ends in pairwise(label_ends)]


def _map_in_threads(work: Callable[[S], T], items: Sequence[S], threads: int) -> list[T]:
    """Run `work` on each item. If one fails, the others have ended before the error is raised."""
    if threads == 1:
        return [work(each) for each in items]
    with ThreadPoolExecutor(threads, "exact") as pool:
        return list(pool.map(work, items))
