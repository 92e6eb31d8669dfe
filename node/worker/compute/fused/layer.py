"""One decoder layer. Each half runs forward, and gives the function that runs it backward.

The sum of the layers' outputs, and its gradient, are float32 and are changed in place.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention, silu

from node.worker.compute.fused.norm import Norm
from node.worker.compute.fused.packing import Packed
from node.worker.compute.fused.projection import Projection

Backward = Callable[[Tensor, Tensor], Tensor]  # Also takes the flat gradient, and adds to it.
MakeProjection = Callable[..., Projection]


class Layer:
    def __init__(self, module: Any, project: MakeProjection, is_last: bool) -> None:
        self._attention = _Attention(module, project, is_last)
        self._feed_forward = _FeedForward(module, project)

    def forward(self, stream: Tensor, rows: Packed) -> tuple[Tensor, Backward]:
        stream, through_attention = self._attention.forward(stream, rows)
        stream, through_feed_forward = self._feed_forward.forward(stream)
        return stream, lambda gradient, total: through_attention(
            through_feed_forward(gradient, total), total
        )

    def forward_keeping_little(self, stream: Tensor, rows: Packed) -> tuple[Tensor, Backward]:
        outputs, _ = self.forward(stream.clone(), rows)
        return outputs, lambda gradient, total: self.forward(stream, rows)[1](gradient, total)


class _FeedForward:
    def __init__(self, module: Any, project: MakeProjection) -> None:
        self._norm = Norm(module.post_attention_layernorm)
        self._widen = project(module.mlp.gate_proj, module.mlp.up_proj)
        self._narrow = project(module.mlp.down_proj)

    def forward(self, stream: Tensor) -> tuple[Tensor, Backward]:
        normed = self._norm.forward(stream)
        wide, widen_middle = self._widen.forward(self._norm.outputs(normed))
        gate, up = wide.chunk(2, -1)
        narrow_middle = self._narrow.add_onto(stream, silu(gate).mul_(up))

        def backward(gradient: Tensor, total: Tensor) -> Tensor:
            opened = silu(gate)
            at_product = self._narrow.backward(gradient, opened * up, narrow_middle, total)
            # `wide` is not needed again, and becomes its own gradient.
            torch.ops.aten.silu_backward.grad_input(up.mul_(at_product), gate, grad_input=gate)
            torch.mul(opened, at_product, out=up)
            at_normed = self._widen.backward(wide, self._norm.outputs(normed), widen_middle, total)
            return gradient.add_(self._norm.backward(at_normed, normed))

        return stream, backward


class _Attention:
    def __init__(self, module: Any, project: MakeProjection, is_last: bool) -> None:
        attention = module.self_attn
        self._norm = Norm(module.input_layernorm)
        self._spread = project(attention.q_proj, attention.k_proj, attention.v_proj)
        self._gather = project(attention.o_proj)
        self._head_width: int = attention.head_dim
        self._scale: float = attention.scaling
        config = attention.config
        self._heads = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
        names = [name for name in ("q_norm", "k_norm") if hasattr(attention, name)]
        self._head_norms = [Norm(getattr(attention, name)) for name in names]
        self._is_last = is_last

    def forward(self, stream: Tensor, rows: Packed) -> tuple[Tensor, Backward]:
        normed = self._norm.forward(stream)
        spread, spread_middle = self._spread.forward(self._norm.outputs(normed))
        heads = spread.view(len(spread), -1, self._head_width)
        to_norm = list(zip(self._head_norms, heads.split_with_sizes(self._heads, 1), strict=False))
        normed_heads = [norm.forward(each) for norm, each in to_norm]
        for (norm, each), normed_head in zip(to_norm, normed_heads, strict=True):
            each.copy_(norm.outputs(normed_head))
        turning = heads[:, : -self._heads[-1]]  # Queries and keys.
        rows.rotate(turning, 1)
        by_row = [self._attend(heads[span]) for span in rows.spans]

        def mixed() -> Tensor:
            joined = torch.cat([outputs.detach()[0].transpose(0, 1) for _, outputs in by_row])
            return joined.flatten(1)[rows.wanted] if self._is_last else joined.flatten(1)

        if self._is_last:  # Nothing reads the other tokens again.
            stream = stream[rows.wanted]
        gather_middle = self._gather.add_onto(stream, mixed())

        def backward(gradient: Tensor, total: Tensor) -> Tensor:
            at_mixed = self._gather.backward(gradient, mixed(), gather_middle, total)
            if self._is_last:
                gradient, at_mixed = rows.among_all(gradient), rows.among_all(at_mixed)
            at_outputs = at_mixed.view(1, len(heads), -1, self._head_width).transpose(1, 2)
            inputs, outputs = zip(*by_row, strict=True)
            found = torch.autograd.grad(
                outputs,
                [each for three in inputs for each in three],
                [at_outputs[:, :, span] for span in rows.spans],
            )
            # `spread` is not needed again, and becomes its own gradient.
            for kind, each in enumerate(heads.split_with_sizes(self._heads, 1)):
                torch.cat([row[0].transpose(0, 1) for row in found[kind::3]], out=each)
            rows.rotate(turning, -1)
            for (norm, each), normed_head in zip(to_norm, normed_heads, strict=True):
                each.copy_(norm.backward(each, normed_head))
            at_normed = self._spread.backward(
                spread, self._norm.outputs(normed), spread_middle, total
            )
            return gradient.add_(self._norm.backward(at_normed, normed))

        return stream, backward

    def _attend(self, heads: Tensor) -> tuple[list[Tensor], Tensor]:
        """Row by row, so that none sees another. torch picks the kernel and its backward."""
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
