"""Picks the device that a worker computes on, and sets it to round as the audit expects."""

import torch

from protocol.errors import UserError


def pick_device(name: str) -> torch.device:
    """Resolve a `--device` value, and turn off CUDA's reduced-precision shortcuts.

    Apple's GPUs are never picked: they have no float64, which the audit's slow path needs.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda":
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (device.index or 0) >= count:
            found = f"only {count}" if count else "no CUDA device"
            raise UserError(f"--device {name} was asked for, but torch finds {found}.")
        torch.cuda.set_device(device.index or 0)
        # TF32 has ten bits of mantissa, and would fail a float32 audit.
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.allow_tf32 = False
        # A CPU sums a bfloat16 product in float32 throughout.
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    return device
