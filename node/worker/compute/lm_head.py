"""Runs the output layer only at labelled positions, with a backward pass that keeps its digits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

VOCABULARY_CHUNK = 1024


class _ChunkedBackward(torch.autograd.Function):
    """The output layer's backward pass, summed over the vocabulary in chunks.

    The gradient sums one large term and tens of thousands of tiny ones. Some BLAS paths add them
    one by one and lose the tiny ones, which is enough to fail a float32 audit.
    """

    @staticmethod
    def forward(ctx: Any, _hidden: torch.Tensor, logits: torch.Tensor, weight: torch.Tensor) -> Any:
        ctx.weight = weight
        ctx.mark_dirty(logits)
        return logits

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        chunks = gradients[0].split(VOCABULARY_CHUNK, dim=-1)
        pairs = zip(chunks, ctx.weight.split(VOCABULARY_CHUNK), strict=True)
        return sum(chunk @ rows for chunk, rows in pairs), None, None


@contextmanager
def head_only_at(head: torch.nn.Module, mask: torch.Tensor) -> Iterator[None]:
    """Make the output layer, the model's largest, compute only the positions in `mask`."""
    # Narrower products already accumulate in a wider type, and wider ones have digits to spare.
    chunked = isinstance(head, torch.nn.Linear) and head.weight.dtype == torch.float32
    hidden: list[torch.Tensor] = []

    def select(_module: Any, inputs: Any) -> torch.Tensor:
        hidden.append(inputs[0][mask][None])
        return hidden[-1].detach() if chunked else hidden[-1]

    def reattach(_module: Any, _inputs: Any, logits: torch.Tensor) -> Any:
        apply: Any = _ChunkedBackward.apply
        return apply(hidden[-1], logits, head.weight) if chunked else logits

    with head.register_forward_pre_hook(select), head.register_forward_hook(reattach):
        yield
