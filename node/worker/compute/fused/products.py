"""Matrix products, through the quicker of torch's libraries."""

import platform

import torch
from torch import Tensor

# torch gives float32 products to MKL, which is slower than oneDNN on AMD's processors.
_HAS_ONEDNN = platform.machine() == "x86_64" and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `inputs @ weight.T + bias`."""
    if _HAS_ONEDNN and inputs.is_cpu and inputs.dtype == torch.float32:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        return outputs
    return torch.nn.functional.linear(inputs, weight, bias)
