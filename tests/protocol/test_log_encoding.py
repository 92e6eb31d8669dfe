import numpy as np
import pytest
import torch

from protocol.log_encoding import entry_width, from_entry, rounded, rounding_share, to_entry
from protocol.task import Precision


@pytest.mark.parametrize("precision", Precision)
@pytest.mark.parametrize("size", [0, 1, 2, 2**15, 2**16 + 3])
def test_an_entry_gives_back_the_rounded_values_and_rounding_twice_changes_nothing(size, precision):
    values = np.random.default_rng(size).normal(size=size).astype(np.float32)
    entry, near = to_entry(values, precision), rounded(values, precision)

    assert len(entry) == size * entry_width(precision)
    assert from_entry(entry, precision).tobytes() == near.tobytes()
    assert to_entry(near, precision) == entry
    assert (np.abs(near - values) <= rounding_share(precision) * np.abs(values)).all()


@pytest.mark.parametrize(
    ("bits", "entry"),
    [
        (0x3F80007F, "00803f"),
        (0x3F800080, "00803f"),
        (0x3F800081, "01803f"),
        (0x3F800180, "02803f"),
        (0xBFFFFFFF, "0000c0"),
    ],
)
def test_a_float32_entry_is_the_three_leading_bytes_with_ties_to_even(bits, entry):
    assert to_entry(np.array([bits], np.uint32).view(np.float32), Precision.FLOAT32).hex() == entry


@pytest.mark.parametrize("dropped_bits", [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
def test_a_bfloat16_entry_rounds_as_torch_does(dropped_bits):
    values = (np.arange(2**16, dtype=np.uint32) << 16 | dropped_bits).view(np.float32)
    values = values[np.isfinite(values)]
    entry = to_entry(values, Precision.BFLOAT16)

    expected = torch.tensor(values).bfloat16().float().numpy()
    assert from_entry(entry, Precision.BFLOAT16).tobytes() == expected.tobytes()
