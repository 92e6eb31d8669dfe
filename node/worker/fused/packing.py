"""Rows laid end to end, as one pass sees them."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from protocol.adapter import Vector
from protocol.rows import Row


class Packed:
    def __init__(self, rows: Sequence[Row], rotary: Any, device: torch.device) -> None:
        # A token matters only if a label follows it.
        lengths = [int(np.flatnonzero(row.labelled)[-1]) for row in rows]
        pairs = list(zip(rows, lengths, strict=True))
        self._left_out = [row.length - end for row, end in pairs]
        self.spans = [slice(*ends) for ends in pairwise(accumulate(lengths, initial=0))]

        def on_device(values: Any) -> torch.Tensor:
            return torch.from_numpy(values.astype(np.int64)).to(device)

        self.tokens = on_device(np.concatenate([row.tokens[:end] for row, end in pairs]))
        predicts = np.concatenate([row.labelled[1 : end + 1] for row, end in pairs])
        self.wanted = on_device(np.flatnonzero(predicts))
        self.targets = np.concatenate([row.tokens[row.labelled] for row in rows]).astype(np.int64)

        positions = on_device(np.concatenate([np.arange(length) for length in lengths]))
        cos, sin = rotary(torch.empty(0, device=device), positions[None])
        self._cos, self._sin = (each[0, :, None].chunk(2, -1)[0] for each in (cos, sin))

    def rotate(self, heads: torch.Tensor, direction: int) -> None:
        """Turns tokens × heads × width in place. The backward pass turns the other way."""
        first, second = heads.chunk(2, -1)
        turned_first = (first * self._cos).addcmul_(second, self._sin, value=-direction)
        torch.addcmul(second * self._cos, first, self._sin, value=direction, out=second)
        first.copy_(turned_first)

    def among_all(self, at_wanted: torch.Tensor) -> torch.Tensor:
        zeros = at_wanted.new_zeros(len(self.tokens), at_wanted.shape[1])
        return zeros.index_copy_(0, self.wanted, at_wanted)

    def by_row(self, gradient: torch.Tensor) -> list[Vector]:
        """With zeros for the tokens that were left out."""
        values, pairs = gradient.cpu().numpy(), zip(self.spans, self._left_out, strict=True)
        return [np.pad(values[span], ((0, count), (0, 0))) for span, count in pairs]
