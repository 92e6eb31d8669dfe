"""Sequence packing: rows laid end to end, with no padding."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from node.worker.compute.batch import pad_to_row, targets_of, tokens_read
from protocol.adapter import Vector
from protocol.rows import Row


class PackedRows:
    """One pass's rows as a single sequence, with their rotary positions and their targets.

    `spans` says where each row lies, and `loss_positions` which tokens a label follows.
    """

    def __init__(self, rows: Sequence[Row], rotary: Any, device: torch.device) -> None:
        lengths = [tokens_read(row) for row in rows]
        pairs = list(zip(rows, lengths, strict=True))
        self._rows = rows
        self.spans = [slice(*ends) for ends in pairwise(accumulate(lengths, initial=0))]

        def on_device(values: Any) -> torch.Tensor:
            return torch.from_numpy(values.astype(np.int64)).to(device)

        self.tokens = on_device(np.concatenate([row.tokens[:end] for row, end in pairs]))
        predicts = np.concatenate([row.labelled[1 : end + 1] for row, end in pairs])
        self.loss_positions = on_device(np.flatnonzero(predicts))
        self.targets = targets_of(rows)

        positions = on_device(np.concatenate([np.arange(length) for length in lengths]))
        cos, sin = rotary(torch.empty(0, device=device), positions[None])
        self._cos, self._sin = (each[0, :, None].chunk(2, -1)[0] for each in (cos, sin))

    def rotate(self, heads: torch.Tensor, direction: int) -> None:
        """Apply rotary embeddings to tokens × heads × width in place. -1 is for backward."""
        first, second = heads.chunk(2, -1)
        rotated_first = (first * self._cos).addcmul_(second, self._sin, value=-direction)
        torch.addcmul(second * self._cos, first, self._sin, value=direction, out=second)
        first.copy_(rotated_first)

    def scatter_to_all_tokens(self, values: torch.Tensor) -> torch.Tensor:
        """Place `values` at the loss positions, with zeros at the other tokens."""
        zeros = values.new_zeros(len(self.tokens), values.shape[1])
        return zeros.index_copy_(0, self.loss_positions, values)

    def by_row(self, gradient: torch.Tensor) -> list[Vector]:
        values, pairs = gradient.cpu().numpy(), zip(self.spans, self._rows, strict=True)
        return [pad_to_row(values[span], row) for span, row in pairs]
