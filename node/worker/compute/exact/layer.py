"""One decoder layer on any exact back end. A forward pass returns its own backward pass."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from node.worker.compute.exact.kernels import (
    Activations,
    Array,
    HeadTransform,
    Kernels,
    NormWeights,
    Packing,
)
from node.worker.compute.exact.linear import ExactLinear, GradientTotals, LinearGroupPass
from protocol.exact.architecture import GROUPS, Architecture

Backward = Callable[[Activations, GradientTotals], Activations]


@dataclass(frozen=True)
class PassRows:
    """A pass's rows, and rotary tables that reach the end of the longest."""

    packing: Packing
    cos: Array
    sin: Array


class ExactDecoderLayer:
    """Attention and then the feed-forward block. `linears` and `norms` go by their short names."""

    def __init__(
        self,
        kernels: Kernels,
        architecture: Architecture,
        window: int | None,
        linears: Mapping[str, ExactLinear],
        norms: Mapping[str, NormWeights],
    ) -> None:
        self._kernels = kernels
        self._architecture = architecture
        self._window = window
        self._norms = norms
        self._qkv, self._output, self._gate_up, self._down = (
            [linears[name] for name in group] for group in GROUPS
        )

    def forward(self, residual: Activations, rows: PassRows) -> tuple[Activations, Backward]:
        residual, attention_backward = self._attention(residual, rows)
        residual, feed_forward_backward = self._feed_forward(residual, rows.packing)

        def backward(gradient: Activations, totals: GradientTotals) -> Activations:
            return attention_backward(feed_forward_backward(gradient, totals), totals)

        return residual, backward

    def forward_checkpointed(
        self, residual: Activations, rows: PassRows
    ) -> tuple[Activations, Backward]:
        """Run forward keeping only the input, and run forward again in the backward pass."""

        def backward(gradient: Activations, totals: GradientTotals) -> Activations:
            return self.forward(residual, rows)[1](gradient, totals)

        return self.forward(residual, rows)[0], backward

    def _feed_forward(self, residual: Activations, rows: Packing) -> tuple[Activations, Backward]:
        kernels, norm = self._kernels, self._norms["post_attention_layernorm"]
        normed = kernels.norm(residual, norm, self._gate_up[0].input_scales)
        gate_up = LinearGroupPass(self._gate_up, normed, rows)
        gate, up = gate_up.forward()
        inner = kernels.swiglu(gate, up, self._down[0].input_scales)
        down = LinearGroupPass(self._down, inner, rows)

        def backward(gradient: Activations, totals: GradientTotals) -> Activations:
            rounded = kernels.round(gradient, self._down[0].gradient_scales)
            scales = (each.gradient_scales for each in self._gate_up)
            grads = kernels.swiglu_backward(down.backward([rounded], totals), gate, up, *scales)
            return kernels.norm_backward(gate_up.backward(grads, totals), residual, norm, gradient)

        return down.forward(residual)[0], backward

    def _attention(self, residual: Activations, rows: PassRows) -> tuple[Activations, Backward]:
        kernels, sizes, packing = self._kernels, self._architecture, rows.packing
        norm = self._norms["input_layernorm"]
        normed = kernels.norm(residual, norm, self._qkv[0].input_scales)
        qkv = LinearGroupPass(self._qkv, normed, packing)
        q, k, v = qkv.forward()
        q_norm, k_norm = (self._norms.get(f"self_attn.{name}") for name in ("q_norm", "k_norm"))
        of_queries = HeadTransform(q_norm, rows.cos, rows.sin, 1 / math.sqrt(sizes.head_width))
        of_keys = HeadTransform(k_norm, rows.cos, rows.sin, 1.0)
        heads = (
            kernels.round_heads(q, sizes.heads, of_queries, packing),
            kernels.round_heads(k, sizes.key_heads, of_keys, packing),
            kernels.round_heads(v, sizes.key_heads, None, packing),
        )
        if not sizes.has_head_norms:
            q = k = None  # Or the backward pass would keep them.
        attended, statistics = kernels.attend(*heads, self._window, packing)
        output = LinearGroupPass(
            self._output, kernels.round(attended, self._output[0].input_scales), packing
        )

        def backward(gradient: Activations, totals: GradientTotals) -> Activations:
            rounded = kernels.round(gradient, self._output[0].gradient_scales)
            grad_attended = output.backward([rounded], totals)
            grad_heads = kernels.round_heads(grad_attended, sizes.heads, None, packing)
            grad_q, grad_k, grad_v = kernels.attend_backward(
                grad_heads, *heads, statistics, self._window, packing
            )
            grad_q = kernels.heads_backward(grad_q, q, sizes.heads, of_queries, packing)
            grad_k = kernels.heads_backward(grad_k, k, sizes.key_heads, of_keys, packing)
            pairs = zip((grad_q, grad_k, grad_v), self._qkv, strict=True)
            grads = [kernels.round(each, layer.gradient_scales) for each, layer in pairs]
            return kernels.norm_backward(qkv.backward(grads, totals), residual, norm, gradient)

        return output.forward(residual)[0], backward
