"""Declares and launches Triton kernels, with the compiler options that exactness depends on."""

from collections.abc import Callable
from typing import Any

import torch
import triton

# By default Triton fuses a multiplication with an addition, and flushes some denormals to zero.
EXACT_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
_OLDEST_CAPABILITY = 8
_SHARED_BYTES_FOR_THREE_STAGES = 160 * 1024

Kernel = Any
Grid = tuple[int, ...]


def kernel(function: Callable[..., None]) -> Kernel:
    """Make a kernel that is compiled once for all values of its `int` arguments.

    The start-up test then runs the very programs that any model will, and no job waits for more.
    """
    sizes = [name for name, kind in function.__annotations__.items() if kind is int]
    return triton.jit(function, do_not_specialize=sizes)


def pipeline_stages(shared_bytes: int) -> int:
    """Choose how far ahead loops load their tiles, from the shared memory that a program gets."""
    return 3 if shared_bytes >= _SHARED_BYTES_FOR_THREE_STAGES else 2


class Launcher:
    """Runs kernels on one NVIDIA GPU, or on the CPU if Triton's interpreter is on."""

    def __init__(self, device: torch.device) -> None:
        self._gpu, self.stages = -1, 1  # torch takes a negative index as no GPU.
        if device.type == "cuda":
            properties: Any = torch.cuda.get_device_properties(device)
            if torch.version.hip or properties.major < _OLDEST_CAPABILITY:
                raise RuntimeError(
                    f"it needs an NVIDIA GPU of compute capability {_OLDEST_CAPABILITY}.0 or later"
                )
            self._gpu = torch.cuda.current_device() if device.index is None else device.index
            self.stages = pipeline_stages(properties.shared_memory_per_block_optin)

    def __call__(self, kernel: Kernel, grid: Grid, *arguments: object, warps: int = 4) -> None:
        options = {"num_warps": warps, "num_stages": self.stages, **EXACT_OPTIONS}
        self.run(kernel, grid, arguments, options)

    def run(
        self, kernel: Kernel, grid: Grid, arguments: tuple[object, ...], options: dict[str, int]
    ) -> None:
        with torch.cuda.device(self._gpu):
            kernel[grid](*arguments, **options)
