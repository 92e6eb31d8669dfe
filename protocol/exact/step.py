"""From rows' results to a training step: integer sums, clipping, and the rule for divergence.

Each row's loss and gradient become integers before they are added. Threads, passes and processes
can then add them in any order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from protocol.exact.arithmetic import Floats, clamp, log, tree_sum
from protocol.hashing import digest
from protocol.rows import Row

GRADIENT_UNIT = 2.0**-36
MAX_GRADIENT_UNITS = np.float32(2.0**50)  # From one row. A batch has at most 2^12 rows.
MAX_GRADIENT_NORM = 2.0**14  # What one saturated coordinate gives.
LOSS_UNIT = 2.0**-22
MAX_TOKEN_LOSS = 2.0**10


@dataclass
class ExactSums:
    """What some of a batch's rows add to its loss and its gradient."""

    gradient: NDArray[np.int64]  # Of the batch's mean loss, in units of 2^-36.
    loss: int = 0  # Summed over the labelled tokens, in units of 2^-22.
    witnesses: dict[int, bytes] = field(default_factory=dict)  # By the row's position, if asked.

    def add(self, other: Self) -> Self:
        self.gradient += other.gradient
        self.loss += other.loss
        self.witnesses |= other.witnesses
        return self


class ExactStep(NamedTuple):
    """One training step, as every machine finds it."""

    loss: float  # The mean over the labelled tokens.
    gradient: Floats  # Clipped.
    diverges: bool  # If so, the job ends before this step.


def read_row(row: Row) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """Give the tokens before the last label, the position before each label, and the labels."""
    labelled = np.flatnonzero(row.labelled)
    tokens = row.tokens.astype(np.int64)
    return tokens[: labelled[-1]], labelled - 1, tokens[labelled]


def loss_units(exp_sums: Floats, target_logits: Floats) -> NDArray[np.int64]:
    """Compute each token's loss from its logits, once the largest has been subtracted from them."""
    losses = log(exp_sums.astype(np.float64)) - target_logits
    return np.rint(np.minimum(losses, MAX_TOKEN_LOSS) / LOSS_UNIT).astype(np.int64)


def units_per_gradient(labels: int) -> np.float32:
    """Give the factor from the gradient of a row's summed loss to its share of the batch's mean."""
    return np.float32(1 / GRADIENT_UNIT / labels)


def gradient_units(gradient: Floats, factor: np.float32) -> NDArray[np.int64]:
    return np.rint(clamp(gradient * factor, MAX_GRADIENT_UNITS)).astype(np.int64)


def row_witness(input_gradient: Floats) -> bytes:
    """Hash the gradient at a row's input embeddings, which only a whole backward pass yields."""
    canonical = clamp(input_gradient, np.finfo(np.float32).max) + np.float32(0)  # No NaN, no -0.
    return digest("exact witness", canonical.astype("<f4").tobytes())


def finish_step(sums: ExactSums, labels: int, clip_norm: float, vocabulary: int) -> ExactStep:
    """Turn a whole batch's sums into its mean loss and its clipped gradient."""
    gradient = sums.gradient.astype(np.float32)
    gradient *= np.float32(GRADIENT_UNIT)
    norm = np.sqrt(_sum_of_squares(gradient))
    if norm > np.float32(clip_norm):
        gradient *= np.float32(clip_norm) / norm
    loss = sums.loss * LOSS_UNIT / labels
    # Four times the loss of a uniform guess.
    max_loss = 4 * float(log(np.array(float(vocabulary))))
    return ExactStep(loss, gradient, bool(loss > max_loss or norm >= MAX_GRADIENT_NORM))


def _sum_of_squares(values: Floats, size: int = 2**15) -> Floats:
    """Sum the squares as one tree, a subtree at a time so that it stays in a cache."""
    parts: Sequence[Floats] = np.split(values, range(size, len(values), size))
    return tree_sum(np.array([tree_sum(part * part) for part in parts]))
