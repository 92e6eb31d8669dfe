import json
import pickle
from contextlib import suppress

import numpy as np
import pytest
import safetensors.numpy

from protocol.adapter import (
    MalformedAdapterError,
    initial_weights,
    max_adapter_bytes,
    read_adapter,
    write_adapter,
)
from protocol.hashing import HashStream
from tests.protocol.samples import LAYOUT, mutations

A, B = (tensor.name for tensor in LAYOUT.tensors)
WEIGHTS = HashStream("weights").uniform(LAYOUT.size)
FILE = write_adapter(LAYOUT, WEIGHTS)
TENSORS = safetensors.numpy.load(FILE)
HEADER_END = 8 + int.from_bytes(FILE[:8], "little")


def with_tensors(changes):
    return safetensors.numpy.save({n: t for n, t in (TENSORS | changes).items() if t is not None})


def with_last_value(value):
    return write_adapter(LAYOUT, np.append(WEIGHTS[:-1], np.float32(value)))


def with_header(text):
    return len(text).to_bytes(8, "little") + text + FILE[HEADER_END:]


def with_entry(**changes):
    header = json.loads(FILE[8:HEADER_END])
    return with_header(json.dumps(header | {B: header[B] | changes}).encode())


MALFORMED = {
    "empty": (b"", "not a safetensors file"),
    "truncated": (FILE[:-1], "not a safetensors file"),
    "bytes after the end": (FILE + b"\0", "not a safetensors file"),
    "a pickle": (pickle.dumps(TENSORS), "not a safetensors file"),
    "a huge header": (b"\xff" * 8 + FILE[8:], "not a safetensors file"),
    "a deep header": (with_header(b'{"a":' + b"[" * 100_000), "not a safetensors file"),
    "overlapping tensors": (with_entry(data_offsets=[0, 800]), "not a safetensors file"),
    "a shape that overflows": (with_entry(shape=[2**62, 2**62]), "not a safetensors file"),
    "an unknown type": (with_entry(dtype="\x1b[2J"), "not a safetensors file"),
    "a missing tensor": (with_tensors({B: None}), f"{B} is missing"),
    "an extra tensor": (with_tensors({"lm_head": TENSORS[A]}), "'lm_head' is not one"),
    "an empty extra tensor": (with_tensors({"\n": np.zeros(0, "f4")}), "is not one"),
    "half precision": (with_tensors({A: TENSORS[A].astype("f2")}), "is F16, expected F32"),
    "integers": (with_entry(dtype="I32"), "is I32, expected F32"),
    "transposed": (with_entry(shape=[4, 50]), r"shape \(4, 50\), expected \(50, 4\)"),
    "flattened": (with_entry(shape=[200]), "has shape"),
    "not a number": (with_last_value("nan"), f"{B} has values that are not finite"),
    "infinite": (with_last_value("-inf"), "not finite"),
}


def test_an_adapter_reads_back_bit_for_bit():
    assert read_adapter(LAYOUT, FILE).tobytes() == WEIGHTS.tobytes()


@pytest.mark.parametrize("kind", MALFORMED)
def test_a_malformed_adapter_is_refused_with_its_reason(kind):
    data, reason = MALFORMED[kind]
    with pytest.raises(MalformedAdapterError, match=reason) as raised:
        read_adapter(LAYOUT, data)
    assert str(raised.value).isprintable()


def test_the_file_stops_at_its_size_limit():
    padded = FILE[8:HEADER_END] + b" " * (max_adapter_bytes(LAYOUT.size) - len(FILE))
    assert read_adapter(LAYOUT, with_header(padded)).tobytes() == WEIGHTS.tobytes()
    with pytest.raises(MalformedAdapterError, match="too large"):
        read_adapter(LAYOUT, with_header(padded + b" "))


def test_a_damaged_header_is_refused_or_harmless():
    for header in mutations(FILE[8:HEADER_END], 2000):
        with suppress(MalformedAdapterError):
            assert read_adapter(LAYOUT, with_header(header)).tobytes() == WEIGHTS.tobytes()


def test_training_starts_from_a_uniform_a_and_a_zero_b():
    tensors = safetensors.numpy.load(write_adapter(LAYOUT, initial_weights(LAYOUT, 1)))
    assert 0.95 / 6 < np.abs(tensors[A]).max() <= np.float32(1 / 6)
    assert not tensors[B].any()


def test_the_seed_picks_the_initial_weights():
    assert initial_weights(LAYOUT, 1).tobytes() != initial_weights(LAYOUT, 2).tobytes()
