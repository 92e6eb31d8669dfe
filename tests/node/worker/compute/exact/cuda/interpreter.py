"""Runs the CUDA back end in Triton's interpreter, which must be on before Triton is imported.

So all of this runs in a process of its own.
"""

import gc
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch

from node.worker.compute.exact import self_test

# OpenBLAS's threads would spend more time in waiting than these small products take.
ENVIRONMENT = {"TRITON_INTERPRET": "1", "OPENBLAS_NUM_THREADS": "1"}
_arguments = []  # Of the kernel that is running.


def start():
    import triton.language as tl
    from triton.runtime import interpreter

    np.seterr(all="ignore")
    torch.set_num_threads(1)
    torch.empty = _empty_with_nan
    builder = interpreter.interpreter_builder
    for name, mask_at in (("masked_load", 1), ("masked_store", 2)):
        _check_bounds(builder, f"create_{name}", 0, mask_at)
    _check_bounds(builder, "create_atomic_rmw", 1, 3)

    # The rest saves time. The interpreter would patch the language anew at each call in a kernel,
    # and test each integer operation for an overflow that it does not report.
    patch_language = interpreter._patch_lang

    def patch_once(function):
        is_patched = not any(map(tl.core.is_builtin, (tl.load, tl.core.load)))
        return None if is_patched else patch_language(function)

    interpreter._patch_lang = patch_once
    builder.options = replace(builder.options, sanitize_overflow=False)
    gc.set_threshold(100_000)


def _empty_with_nan(shape, **options):
    """Make a result show it if a kernel reads what none has written."""
    return torch.full(shape, torch.nan, **options)


def _check_bounds(builder, name, pointers_at, mask_at):
    """Fail on an address outside the kernel's arguments, which on a GPU could end the process."""
    access = getattr(builder, name)

    def checked(*arguments):
        pointers, mask = arguments[pointers_at].data, arguments[mask_at].data
        used = pointers[np.broadcast_to(mask, pointers.shape).astype(bool)]
        if used.size:
            first, last = int(used.min()), int(used.max())
            if not any(start <= first and last < end for start, end in _arguments):
                raise IndexError("an address is outside every argument")
        return access(*arguments)

    setattr(builder, name, checked)


def _kernels():
    from node.worker.compute.exact.cuda.kernels import TritonKernels
    from node.worker.compute.exact.cuda.launch import Launcher

    class BoundedLauncher(Launcher):
        def run(self, kernel, grid, arguments, options):
            storages = [x.untyped_storage() for x in arguments if isinstance(x, torch.Tensor)]
            _arguments[:] = [(x.data_ptr(), x.data_ptr() + x.nbytes()) for x in storages]
            super().run(kernel, grid, arguments, options)

    return TritonKernels(torch.device("cpu"), BoundedLauncher(torch.device("cpu")))


def run(function):
    return function(_kernels())


def find_fault(names):
    """Run the start-up test, with only these of its test vectors."""
    steps = [each for each in self_test.KNOWN_STEPS if each.name in names]
    with patch.object(self_test, "KNOWN_STEPS", steps):
        return self_test.find_fault(_kernels())


def round_with_too_few_scales():
    kernels = _kernels()
    values = kernels.activations(np.ones((1, 16), np.float32))
    kernels.round(values, kernels.upload(np.ones(15, np.float32)))
