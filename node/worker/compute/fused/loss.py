"""The output layer and the loss in one sweep over the vocabulary, with no whole row of logits.

Each chunk is summed apart, which keeps the digits of the many tiny terms. The target is left out of
the sums, so a loss near zero and its gradient are not a difference of near-equal numbers.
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
    """Compute each token's cross-entropy and, if asked, its gradient at `hidden`."""
    order = np.argsort(targets, kind="stable")
    starts = range(0, len(weight) + VOCABULARY_CHUNK, VOCABULARY_CHUNK)
    chunk_spans = pairwise(np.searchsorted(targets[order], starts).tolist())
    tokens, columns, target_ids = (
        torch.from_numpy(each).to(hidden.device)
        for each in (order, targets[order] % VOCABULARY_CHUNK, targets)
    )
    target_logits, others_sum = hidden.new_zeros((2, len(hidden)), dtype=torch.float32)
    largest = torch.full_like(target_logits, -math.inf)
    gradient = torch.zeros_like(hidden, dtype=torch.float32)

    for chunk, (first, end) in zip(torch.split(weight, VOCABULARY_CHUNK), chunk_spans, strict=True):
        logits = linear(hidden, chunk).float()
        if first < end:
            here = tokens[first:end], columns[first:end]
            target_logits[here[0]] = logits[here]
            logits[here] = -math.inf
        before, largest = largest, torch.maximum(largest, logits.amax(1))
        rescale = (before - largest).exp_()
        exps = logits.sub_(largest[:, None]).exp_()
        others_sum.mul_(rescale).add_(exps.sum(1))
        if with_gradient:
            gradient = torch.addcmul(
                linear(exps.to(chunk.dtype), chunk.T), gradient, rescale[:, None], out=gradient
            )

    log_odds_against = others_sum.log() + (largest - target_logits)
    losses = torch.logaddexp(log_odds_against, torch.zeros_like(target_logits))
    if not with_gradient:
        return losses, None
    gradient.div_(others_sum[:, None]).sub_(weight[target_ids])
    return losses, gradient.mul_(log_odds_against.sigmoid()[:, None])
