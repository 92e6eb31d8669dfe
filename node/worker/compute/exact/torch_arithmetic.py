"""`protocol.exact.arithmetic` in plain torch operations, for any device.

Each line keeps to operations that torch rounds once, and alike on every device. That rules out
`add(alpha=)`, `addcmul`, float32 `sqrt`, dividing by a scalar, and every sum of floats.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from protocol.exact import arithmetic
from protocol.exact.arithmetic import FEATURE_BLOCK, SUM_BLOCK, TOKEN_BLOCK


class RoundedTensor(NamedTuple):
    """Rows that are cut into blocks, each a scale times whole numbers."""

    integers: Tensor  # ... × width, in float16, which holds them exactly.
    scales: Tensor  # ... × blocks.

    def rows(self, which: slice) -> "RoundedTensor":
        return RoundedTensor(self.integers[..., which, :], self.scales[..., which, :])


def inverse(values: Tensor) -> Tensor:
    return torch.ones_like(values) / values


def square_root(values: Tensor) -> Tensor:
    return values.double().sqrt().float()


def clamp(values: Tensor, limit: float) -> Tensor:
    return values.nan_to_num(-limit).clamp_(-limit, limit)


def in_blocks(values: Tensor, size: int) -> Tensor:
    """Cut the last axis into blocks. A lone block is padded only as far as a tree needs."""
    width = values.shape[-1]
    size = min(size, 1 << (width - 1).bit_length())
    padded = pad(values, (0, -width % size)) if width % size else values
    return torch.unflatten(padded, -1, (-1, size))


def tree_sum(blocks: Tensor) -> Tensor:
    while blocks.shape[-1] > 1:
        blocks = blocks[..., 0::2] + blocks[..., 1::2]
    return blocks[..., 0]


def total(values: Tensor) -> Tensor:
    result, *others = tree_sum(in_blocks(values, SUM_BLOCK)).unbind(-1)
    for each in others:
        result = result + each
    return result[..., None]


def exp(values: Tensor) -> Tensor:
    exponent = clamp(values * float(arithmetic.LOG2_E), float(arithmetic.MAX_EXPONENT))
    whole = exponent.round()
    fraction = exponent.sub_(whole)
    first, *others = map(float, arithmetic.EXP2_COEFFICIENTS)
    power = torch.full_like(fraction, first)
    for coefficient in others:
        power.mul_(fraction).add_(coefficient)
    return power.mul_(((whole.int() + 127) << 23).view(torch.float32))


def round_features(values: Tensor) -> RoundedTensor:
    blocks = in_blocks(clamp(values, float(arithmetic.LARGEST)), FEATURE_BLOCK)
    by_norm = square_root(tree_sum(blocks * blocks)) * float(arithmetic.PER_NORM)
    integers, scales = _rounded(blocks, by_norm, values.shape[-1])
    return RoundedTensor(integers.half().contiguous(), scales.contiguous())


def _round_tokens(values: Tensor) -> tuple[Tensor, Tensor]:
    blocks = in_blocks(clamp(values, float(arithmetic.LARGEST)), TOKEN_BLOCK)
    by_norm = tree_sum(blocks.abs()) * float(arithmetic.PER_ABSOLUTE_SUM)
    return _rounded(blocks, by_norm, values.shape[-1])


def _rounded(blocks: Tensor, by_norm: Tensor, width: int) -> tuple[Tensor, Tensor]:
    by_largest = blocks.abs().amax(-1) * float(arithmetic.PER_LARGEST)
    scales = torch.maximum(by_norm, by_largest).clamp_min_(float(arithmetic.SMALLEST_SCALE))
    return (blocks * inverse(scales)[..., None]).round_().flatten(-2)[..., :width], scales


def dot(
    left: RoundedTensor, integers: Tensor, scales: Tensor | None, start: Tensor | None = None
) -> Tensor:
    """Compute `start + left @ right.T`, from the right side's integers and any scales."""
    result = start
    pairs = (torch.split(each, FEATURE_BLOCK, -1) for each in (left.integers, integers))
    for block, (ours, theirs) in enumerate(zip(*pairs, strict=True)):
        term = (ours.float() @ theirs.float().mT).mul_(left.scales[..., block, None])
        if scales is not None:
            term.mul_(scales[..., None, :, block])
        result = term if result is None else term.add_(result)
    assert result is not None
    return result


def weighted_sum(weights: Tensor, values: RoundedTensor, start: Tensor | None = None) -> Tensor:
    """Compute `start + weights @ values`, where `values` has a row for each token."""
    # Feature blocks become a batch axis: ... × blocks × rows × tokens.
    integers, scales = _round_tokens(weights[..., None, :, :] * values.scales.mT[..., None, :])
    by_block = in_blocks(values.integers.float(), FEATURE_BLOCK).transpose(-3, -2)
    width, result = values.integers.shape[-1], start
    pairs = torch.split(integers, TOKEN_BLOCK, -1), torch.split(by_block, TOKEN_BLOCK, -2)
    for number, (ours, theirs) in enumerate(zip(*pairs, strict=True)):
        term = (ours @ theirs).mul_(scales[..., number, None])
        term = term.transpose(-3, -2).flatten(-2)[..., :width]
        result = term if result is None else result + term
    assert result is not None
    return result
