"""What the plain and the fast path both give for a step's rows, or some of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from protocol.adapter import Vector
from protocol.rows import Row


@dataclass(frozen=True)
class Sums:
    loss: float
    gradient: torch.Tensor
    input_gradients: dict[int, Vector]  # By the row's position, if asked for.


def labels_in(rows: Sequence[Row]) -> int:
    return sum(int(row.labelled.sum()) for row in rows)


def summed_by_row(token_losses: torch.Tensor, rows: Sequence[Row]) -> list[float]:
    by_row = torch.split(token_losses, [labels_in([row]) for row in rows])
    return [each.sum().item() for each in by_row]
