"""What the plain and the fast path both give for a step's rows, or some of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from protocol.adapter import Vector
from protocol.rows import Row


@dataclass(frozen=True)
class BatchGradient:
    loss: float
    gradient: torch.Tensor
    input_gradients: dict[int, Vector]  # By the row's position, if asked for.


def labels_in(rows: Sequence[Row]) -> int:
    return sum(int(row.labelled.sum()) for row in rows)


def tokens_read(row: Row) -> int:
    """A token matters only if a label follows it."""
    return row.label_bytes.rindex(1)


def targets_of(rows: Sequence[Row]) -> NDArray[np.int64]:
    return np.concatenate([row.tokens[row.labelled] for row in rows]).astype(np.int64)


def for_whole_row(at_inputs: Vector, row: Row) -> Vector:
    """The gradient at the tokens that were read, and zeros for the others."""
    read = tokens_read(row)
    return np.pad(at_inputs[:read], ((0, row.length - read), (0, 0)))


def summed_by_row(token_losses: torch.Tensor, rows: Sequence[Row]) -> list[float]:
    by_row = torch.split(token_losses, [labels_in([row]) for row in rows])
    return [each.sum().item() for each in by_row]
