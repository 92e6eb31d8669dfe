"""RMS normalisation over the last dimension, with a frozen weight."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Normed:
    unit: Tensor
    inverse_size: Tensor


class Norm:
    def __init__(self, module: Any) -> None:
        self._dtype = module.weight.dtype
        self._weight: Tensor = module.weight.data.float()
        self._epsilon = module.variance_epsilon

    def forward(self, inputs: Tensor) -> Normed:
        inputs = inputs.float()
        squares = torch.linalg.vecdot(inputs, inputs)[..., None]
        inverse_size = squares.div_(inputs.shape[-1]).add_(self._epsilon).rsqrt_()
        return Normed(inputs * inverse_size, inverse_size)

    def outputs(self, normed: Normed) -> Tensor:
        """Quicker to make again than to keep."""
        return (normed.unit * self._weight).to(self._dtype)

    def backward(self, gradient: Tensor, normed: Normed) -> Tensor:
        """Overwrites `gradient`."""
        at_unit = gradient.float().mul_(self._weight)
        along = torch.linalg.vecdot(at_unit, normed.unit)[..., None]
        at_unit.addcmul_(normed.unit, along, value=-1 / gradient.shape[-1])
        return at_unit.mul_(normed.inverse_size)
