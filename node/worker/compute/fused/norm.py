"""RMS normalisation over the last dimension, with a frozen weight."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Normalized:
    """Inputs scaled to a root mean square of one, and the factor that did it."""

    unit: Tensor
    inverse_rms: Tensor


class RmsNorm:
    """One RMSNorm layer, which computes in float32 and has its own backward pass."""

    def __init__(self, module: Any) -> None:
        self._dtype = module.weight.dtype
        self._weight: Tensor = module.weight.data.float()
        self._epsilon = module.variance_epsilon

    def forward(self, inputs: Tensor) -> Normalized:
        inputs = inputs.float()
        squares = torch.linalg.vecdot(inputs, inputs)[..., None]
        inverse_rms = squares.div_(inputs.shape[-1]).add_(self._epsilon).rsqrt_()
        return Normalized(inputs * inverse_rms, inverse_rms)

    def outputs(self, normed: Normalized) -> Tensor:
        """Apply the weight. The result is quicker to compute again than to keep."""
        return (normed.unit * self._weight).to(self._dtype)

    def backward(self, gradient: Tensor, normed: Normalized) -> Tensor:
        """Compute the gradient at the inputs, overwriting `gradient`."""
        grad_unit = gradient.float().mul_(self._weight)
        along = torch.linalg.vecdot(grad_unit, normed.unit)[..., None]
        grad_unit.addcmul_(normed.unit, along, value=-1 / gradient.shape[-1])
        return grad_unit.mul_(normed.inverse_rms)
