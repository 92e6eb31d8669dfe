"""One decoder layer, with its backward pass written by hand.

The residual stream and its gradient are float32, and are changed in place.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention, silu

from node.worker.compute.fused.norm import RmsNorm
from node.worker.compute.fused.packing import PackedRows
from node.worker.compute.fused.projection import Projection

# Takes the gradient at the outputs and the adapter's flat gradient, which it adds to. Returns the
# gradient at the inputs.
Backward = Callable[[Tensor, Tensor], Tensor]
MakeProjection = Callable[..., Projection]


class DecoderLayer:
    """Attention and then the feed-forward block. A forward pass returns its own backward pass."""

    def __init__(self, module: Any, project: MakeProjection, is_last: bool) -> None:
        self._attention = _Attention(module, project, is_last)
        self._feed_forward = _FeedForward(module, project)

    def forward(self, residual: Tensor, rows: PackedRows) -> tuple[Tensor, Backward]:
        residual, attention_backward = self._attention.forward(residual, rows)
        residual, feed_forward_backward = self._feed_forward.forward(residual)

        def backward(gradient: Tensor, adapter_gradient: Tensor) -> Tensor:
            gradient = feed_forward_backward(gradient, adapter_gradient)
            return attention_backward(gradient, adapter_gradient)

        return residual, backward

    def forward_checkpointed(self, residual: Tensor, rows: PackedRows) -> tuple[Tensor, Backward]:
        """Run forward keeping only the input, and run forward again in the backward pass."""
        outputs, _ = self.forward(residual.clone(), rows)

        def backward(gradient: Tensor, adapter_gradient: Tensor) -> Tensor:
            return self.forward(residual, rows)[1](gradient, adapter_gradient)

        return outputs, backward


class _FeedForward:
    def __init__(self, module: Any, project: MakeProjection) -> None:
        self._norm = RmsNorm(module.post_attention_layernorm)
        self._gate_up_proj = project(module.mlp.gate_proj, module.mlp.up_proj)
        self._down_proj = project(module.mlp.down_proj)

    def forward(self, residual: Tensor) -> tuple[Tensor, Backward]:
        normed = self._norm.forward(residual)
        gate_up, gate_up_low_rank = self._gate_up_proj.forward(self._norm.outputs(normed))
        gate, up = gate_up.chunk(2, -1)
        down_low_rank = self._down_proj.add_to_residual(residual, silu(gate).mul_(up))

        def backward(gradient: Tensor, adapter_gradient: Tensor) -> Tensor:
            activated = silu(gate)
            grad_product = self._down_proj.backward(
                gradient, activated * up, down_low_rank, adapter_gradient
            )
            # `gate_up` is not needed again, and becomes its own gradient.
            torch.ops.aten.silu_backward.grad_input(up.mul_(grad_product), gate, grad_input=gate)
            torch.mul(activated, grad_product, out=up)
            grad_normed = self._gate_up_proj.backward(
                gate_up, self._norm.outputs(normed), gate_up_low_rank, adapter_gradient
            )
            return gradient.add_(self._norm.backward(grad_normed, normed))

        return residual, backward


class _Attention:
    def __init__(self, module: Any, project: MakeProjection, is_last: bool) -> None:
        attention = module.self_attn
        self._norm = RmsNorm(module.input_layernorm)
        self._qkv_proj = project(attention.q_proj, attention.k_proj, attention.v_proj)
        self._o_proj = project(attention.o_proj)
        self._head_width: int = attention.head_dim
        self._scale: float = attention.scaling
        config = attention.config
        self._heads = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
        names = [name for name in ("q_norm", "k_norm") if hasattr(attention, name)]
        self._head_norms = [RmsNorm(getattr(attention, name)) for name in names]
        self._is_last = is_last

    def forward(self, residual: Tensor, rows: PackedRows) -> tuple[Tensor, Backward]:
        normed = self._norm.forward(residual)
        qkv, qkv_low_rank = self._qkv_proj.forward(self._norm.outputs(normed))
        heads = qkv.view(len(qkv), -1, self._head_width)
        to_norm = list(zip(self._head_norms, heads.split_with_sizes(self._heads, 1), strict=False))
        normed_heads = [norm.forward(each) for norm, each in to_norm]
        for (norm, each), normed_head in zip(to_norm, normed_heads, strict=True):
            each.copy_(norm.outputs(normed_head))
        queries_and_keys = heads[:, : -self._heads[-1]]
        rows.rotate(queries_and_keys, 1)
        by_row = [self._attend(heads[span]) for span in rows.spans]

        def attended() -> Tensor:
            joined = torch.cat([outputs.detach()[0].transpose(0, 1) for _, outputs in by_row])
            return joined.flatten(1)[rows.loss_positions] if self._is_last else joined.flatten(1)

        if self._is_last:  # Nothing reads the other tokens again.
            residual = residual[rows.loss_positions]
        o_low_rank = self._o_proj.add_to_residual(residual, attended())

        def backward(gradient: Tensor, adapter_gradient: Tensor) -> Tensor:
            grad_attended = self._o_proj.backward(
                gradient, attended(), o_low_rank, adapter_gradient
            )
            if self._is_last:
                gradient = rows.scatter_to_all_tokens(gradient)
                grad_attended = rows.scatter_to_all_tokens(grad_attended)
            grad_outputs = grad_attended.view(1, len(heads), -1, self._head_width).transpose(1, 2)
            inputs, outputs = zip(*by_row, strict=True)
            found = torch.autograd.grad(
                outputs,
                [each for three in inputs for each in three],
                [grad_outputs[:, :, span] for span in rows.spans],
            )
            # `qkv` is not needed again, and becomes its own gradient.
            for kind, each in enumerate(heads.split_with_sizes(self._heads, 1)):
                torch.cat([row[0].transpose(0, 1) for row in found[kind::3]], out=each)
            rows.rotate(queries_and_keys, -1)
            for (norm, each), normed_head in zip(to_norm, normed_heads, strict=True):
                each.copy_(norm.backward(each, normed_head))
            grad_normed = self._qkv_proj.backward(
                qkv, self._norm.outputs(normed), qkv_low_rank, adapter_gradient
            )
            return gradient.add_(self._norm.backward(grad_normed, normed))

        return residual, backward

    def _attend(self, heads: Tensor) -> tuple[list[Tensor], Tensor]:
        """Run attention on one row, so that it sees no other. torch picks the kernels."""
        parts = heads[None].transpose(1, 2).split_with_sizes(self._heads, 1)
        inputs = query, key, value = [each.detach().requires_grad_() for each in parts]
        with torch.enable_grad():
            if heads.is_cuda and heads.dtype == torch.float32:
                # The one fused kernel that takes float32 does not share keys among heads.
                sharing = self._heads[0] // self._heads[1]
                key, value = (each.repeat_interleave(sharing, 1) for each in (key, value))
            outputs = scaled_dot_product_attention(
                query, key, value, is_causal=True, scale=self._scale, enable_gqa=True
            )
        return inputs, outputs
