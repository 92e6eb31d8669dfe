"""The output layer and the loss in one sweep over the vocabulary, with no whole row of logits.

Each piece is summed apart, which keeps the digits of the many tiny terms. The right token is left
out of the sums, so a loss near zero and its gradient are not a difference of near-equal numbers.
"""

import math
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from node.worker.compute.fused.products import linear
from node.worker.compute.lm_head import VOCABULARY_CHUNK


def token_losses(
    hidden: Tensor, weight: Tensor, targets: NDArray[np.int64], *, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """Each token's loss, and its gradient at `hidden`."""
    order = np.argsort(targets, kind="stable")
    starts = range(0, len(weight) + VOCABULARY_CHUNK, VOCABULARY_CHUNK)
    shares = pairwise(np.searchsorted(targets[order], starts).tolist())
    tokens, columns, right_rows = (
        torch.from_numpy(each).to(hidden.device)
        for each in (order, targets[order] % VOCABULARY_CHUNK, targets)
    )
    right, others = hidden.new_zeros((2, len(hidden)), dtype=torch.float32)
    largest = torch.full_like(right, -math.inf)
    pull = torch.zeros_like(hidden, dtype=torch.float32)

    for rows, (first, end) in zip(torch.split(weight, VOCABULARY_CHUNK), shares, strict=True):
        logits = linear(hidden, rows).float()
        if first < end:
            here = tokens[first:end], columns[first:end]
            right[here[0]] = logits[here]
            logits[here] = -math.inf
        before, largest = largest, torch.maximum(largest, logits.amax(1))
        fade = (before - largest).exp_()
        odds = logits.sub_(largest[:, None]).exp_()
        others.mul_(fade).add_(odds.sum(1))
        if with_gradient:
            pull = torch.addcmul(linear(odds.to(rows.dtype), rows.T), pull, fade[:, None], out=pull)

    odds_against = others.log() + (largest - right)  # As a logarithm.
    losses = torch.logaddexp(odds_against, torch.zeros_like(right))
    if not with_gradient:
        return losses, None
    pull.div_(others[:, None]).sub_(weight[right_rows])
    return losses, pull.mul_(odds_against.sigmoid()[:, None])
