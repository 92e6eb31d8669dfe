"""Picks the fastest exact back end that proves itself on this machine."""

from collections.abc import Callable
from functools import partial

import torch

from node.worker.compute.exact.kernels import Kernels
from node.worker.compute.exact.portable import PortableKernels
from node.worker.compute.exact.self_test import find_fault
from node.worker.messages import BackendTest


def candidates(device: torch.device, threads: int) -> dict[str, Callable[[], Kernels]]:
    """List, by name and from the fastest, the back ends that might run on this device."""
    return {"portable": partial(PortableKernels, device)}


def select_kernels(device: torch.device, threads: int) -> tuple[Kernels | None, list[BackendTest]]:
    """Test back ends until one passes. Give that one, if any, and the result of each test."""
    tests = []
    for name, build in candidates(device, threads).items():
        try:
            kernels = build()
            fault = find_fault(kernels)
        except Exception as error:  # Compilers and drivers fail with errors of every type.
            fault = f"it does not run: {' '.join(str(error).split())[:200] or type(error).__name__}"
        tests.append(BackendTest(name, fault))
        if fault is None:
            return kernels, tests
    return None, tests
