"""A batch's gradient, and the operations on rows that every back end needs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from protocol.adapter import Vector
from protocol.rows import Row


@dataclass(frozen=True)
class BatchGradient:
    """The loss and unclipped gradient of a batch, or what some of its rows add to them."""

    loss: float
    gradient: torch.Tensor
    input_gradients: dict[int, Vector]  # By the row's position, if a witness was asked for.


def as_tensor(weights: Vector) -> torch.Tensor:
    """View the weights as a tensor. They are copied only if torch cannot use their memory."""
    return torch.from_numpy(np.require(weights, requirements=("W", "A")))


def labels_in(rows: Sequence[Row]) -> int:
    return sum(int(row.labelled.sum()) for row in rows)


def tokens_read(row: Row) -> int:
    """Count the tokens before the row's last label. Later ones affect no loss."""
    return row.label_bytes.rindex(1)


def targets_of(rows: Sequence[Row]) -> NDArray[np.int64]:
    return np.concatenate([row.tokens[row.labelled] for row in rows]).astype(np.int64)


def pad_to_row(input_gradient: Vector, row: Row) -> Vector:
    """Extend the gradient at the tokens that were read with zeros for the row's others."""
    read = tokens_read(row)
    return np.pad(input_gradient[:read], ((0, row.length - read), (0, 0)))


def sum_by_row(token_losses: torch.Tensor, rows: Sequence[Row]) -> list[float]:
    by_row = torch.split(token_losses, [labels_in([row]) for row in rows])
    return [each.sum().item() for each in by_row]
