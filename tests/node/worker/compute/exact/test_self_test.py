"""The test on known answers notices the faults that real hardware and libraries have."""

import pytest
import torch

from node.worker.compute.exact import portable, torch_arithmetic
from node.worker.compute.exact.portable import PortableKernels
from node.worker.compute.exact.self_test import find_fault

MATMUL = torch.Tensor.__matmul__


def fault():
    return find_fault(PortableKernels(torch.device("cpu")))


def short_accumulator(left, right):
    """Sums are right up to 2^23, which ordinary data never reaches."""
    sums = MATMUL(left, right)
    return torch.where(sums.abs() < 2**23, sums, (sums / 2).trunc() * 2)


def test_an_accumulator_that_is_one_bit_short(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__matmul__", short_accumulator)
    assert "worst-case sums over features" in fault()


def test_the_same_in_batched_products_only(monkeypatch):
    def multiply(left, right):
        return (short_accumulator if left.dim() > 2 else MATMUL)(left, right)

    monkeypatch.setattr(torch.Tensor, "__matmul__", multiply)
    assert "worst-case sums over tokens" in fault()


def test_products_in_bfloat16(monkeypatch):
    def multiply(left, right):
        return MATMUL(left.bfloat16().float(), right.bfloat16().float())

    monkeypatch.setattr(torch.Tensor, "__matmul__", multiply)
    assert "not exact" in fault()


def test_flushed_denormals():
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush denormals")
    try:
        found = fault()
    finally:
        torch.set_flush_denormal(False)
    assert "flushes denormal" in found


@pytest.mark.parametrize(
    ("module", "name", "wrong"),
    [
        (portable, "total", lambda values: values.sum(-1, keepdim=True)),
        (portable, "square_root", lambda values: values * values.rsqrt()),
        (torch_arithmetic, "clamp", lambda x, limit: x.nan_to_num(limit).clamp(-limit, limit)),
    ],
    ids=["another order of summation", "an approximate root", "NaN sent upwards"],
)
def test_an_operation_that_is_only_nearly_right(monkeypatch, module, name, wrong):
    monkeypatch.setattr(module, name, wrong)
    assert fault() is not None


def test_the_maths_library_s_exponential(monkeypatch):
    monkeypatch.setattr(portable, "exp", torch.exp)
    assert "exponential" in fault()


def test_an_exponential_that_breaks_ties_upwards(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "round", lambda values: (values + 0.5).floor())
    assert "exponential" in fault()
