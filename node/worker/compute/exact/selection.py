"""Picks the fastest exact back end that proves itself on this machine."""

import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch

from node.worker.compute.exact.cpu.kernels import CpuKernels
from node.worker.compute.exact.cpu.targets import instruction_sets
from node.worker.compute.exact.kernels import Kernels
from node.worker.compute.exact.portable import PortableKernels
from node.worker.compute.exact.self_test import find_fault
from node.worker.messages import BackendTest
from protocol.errors import LocalError, excerpt

BACKEND_VARIABLE = "PEERTUNE_EXACT_BACKEND"  # Names the only back end to try.
Selection = tuple[Kernels | None, list[BackendTest]]
_proved: dict[tuple[torch.device, int, str | None], Selection] = {}


def candidates(device: torch.device, threads: int) -> dict[str, Callable[[], Kernels]]:
    """List, by name and from the fastest, the back ends that might run on this device."""
    found: dict[str, Callable[[], Kernels]] = {}
    if device.type == "cpu":
        found |= {name: partial(CpuKernels, threads, name) for name in instruction_sets()}
    if device.type == "cuda":
        found["cuda"] = partial(_triton_kernels, device)
    return found | {"portable": partial(PortableKernels, device)}


def _triton_kernels(device: torch.device) -> Kernels:
    if find_spec("triton") is None:
        raise LocalError("Triton is not installed. torch's CUDA build for Linux comes with it")
    from node.worker.compute.exact.cuda.kernels import TritonKernels

    return TritonKernels(device)


def select_kernels(device: torch.device, threads: int) -> Selection:
    """Test back ends until one passes. Give that one, if any, and the result of each test."""
    builders, tests = candidates(device, threads), []
    if forced := os.environ.get(BACKEND_VARIABLE, "").strip().lower():
        if forced not in builders:
            unknown = f"{BACKEND_VARIABLE} names it, but the choices here are {', '.join(builders)}"
            return None, [BackendTest(excerpt(forced), unknown)]
        builders = {forced: builders[forced]}
    for name, build in builders.items():
        try:
            kernels = build()
            fault = find_fault(kernels)
        except Exception as error:  # Compilers and drivers fail with errors of every type.
            fault = f"it does not run: {' '.join(str(error).split())[:200] or type(error).__name__}"
        tests.append(BackendTest(name, fault))
        if fault is None:
            return kernels, tests
    return None, tests


def backend_tests(device: torch.device, threads: int) -> tuple[BackendTest, ...]:
    """Give the result of each test that this process ran to choose its back end."""
    return tuple(_select_once(device, threads)[1])


def proved_kernels(device: torch.device, threads: int) -> Kernels:
    """Give the fastest back end that has passed its test in this process, or say why none has."""
    kernels, tests = _select_once(device, threads)
    if kernels is None:
        faults = " ".join(f'"{test.backend}" is not used: {test.fault}.' for test in tests)
        raise LocalError(f"No back end has proved its exact arithmetic on {device}. {faults}")
    return kernels


def _select_once(device: torch.device, threads: int) -> Selection:
    """Remember only a success, since a failure may be a passing lack of memory."""
    key = device, threads, os.environ.get(BACKEND_VARIABLE)
    selection = _proved.get(key) or select_kernels(device, threads)
    if selection[0] is not None:
        _proved[key] = selection
    return selection
