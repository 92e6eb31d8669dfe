"""The CUDA back end on a real GPU, and what a machine does that cannot run it."""

import sys
from types import SimpleNamespace

import pytest
import torch

from node.worker.compute.exact import selection
from node.worker.compute.exact.portable import PortableKernels
from tests.node.worker.compute.exact.cuda import cases

GPU = torch.device("cuda", 0)
needs_gpu = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability(GPU) < (8, 0),
    reason="needs an NVIDIA GPU of compute capability 8.0 or later",
)
LARGE_SHAPES = [
    (cases.attention, {"lengths": (1500, 700), "heads": 8, "key_heads": 2, "width": 128}),
    (cases.attention, {"lengths": (900,), "heads": 9, "key_heads": 3, "width": 64, "window": None}),
    (cases.adapter, {"count": 1100, "inputs": 4096, "outputs": 1024, "rank": 16}),
    (cases.cross_entropy, {"count": 70, "vocabulary": 151_936}),
]


@needs_gpu
def test_a_gpu_proves_the_cuda_back_end():
    _, tests = selection.select_kernels(GPU, 1)
    assert [(each.backend, each.fault) for each in tests] == [("cuda", None)]


@needs_gpu
@pytest.mark.parametrize(("case", "shape"), [(each, {}) for each in cases.CASES] + LARGE_SHAPES)
def test_a_gpu_gives_the_cpus_bits(case, shape):
    kernels = selection.candidates(GPU, 1)["cuda"]()
    cases.assert_equal(case(kernels, **shape), case(PortableKernels(torch.device("cpu")), **shape))


def test_only_a_gpu_tries_the_cuda_back_end_and_then_the_portable_one():
    assert list(selection.candidates(GPU, 1)) == ["cuda", "portable"]
    assert "cuda" not in selection.candidates(torch.device("cpu"), 1)


def fault_of_cuda(monkeypatch):
    monkeypatch.setenv(selection.BACKEND_VARIABLE, "cuda")
    kernels, (test,) = selection.select_kernels(GPU, 1)
    assert kernels is None
    return test.fault


def test_a_machine_without_triton_is_told_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "Triton is not installed" in fault_of_cuda(monkeypatch)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is built only for Linux")
@pytest.mark.parametrize(("major", "hip"), [(7, None), (9, "7.0")])
def test_an_older_gpu_or_one_from_amd_is_told_what_is_needed(monkeypatch, major, hip):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major))
    monkeypatch.setattr(torch.version, "hip", hip)
    assert "needs an NVIDIA GPU of compute capability 8.0" in fault_of_cuda(monkeypatch)
