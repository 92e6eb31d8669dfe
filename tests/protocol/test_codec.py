import struct
import tracemalloc
from contextlib import suppress
from typing import Any

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from protocol.codec import MAX_DEPTH, Count, Record, Wei, decode, encode, max_items
from protocol.errors import PeerError
from protocol.messages import Progress
from protocol.rows import ProvenRows
from protocol.task import Spec
from tests.protocol.samples import SEEDED, SPEC, make_row, mutations


class Note(Record, frozen=True):
    wei: Wei
    count: Count = 0
    data: bytes = b""
    share: float | None = None


class Numbers(Record, frozen=True):
    values: tuple[int, ...]


class Chain(Record, frozen=True):
    link: "Chain | None" = None


def big(value, size=32, code=1):
    return msgpack.packb({"wei": msgpack.ExtType(code, value.to_bytes(size))})


def test_fields_are_in_name_order_and_defaults_are_left_out():
    assert encode(Note(1, count=2)) == b"\x82\xa5count\x02\xa3wei\x01"


@pytest.mark.parametrize("wei", [0, 127, 128, 2**32, 2**64 - 1, 2**64, 2**256 - 1])
def test_any_amount_that_the_chain_can_hold_round_trips(wei):
    assert decode(encode(Note(wei)), Note) == Note(wei)


def test_an_amount_past_64_bits_is_a_32_byte_extension():
    assert encode(Note(2**64)) == big(2**64)


def test_minus_zero_is_encoded_as_zero():
    assert encode(Note(1, share=-0.0)) == encode(Note(1, share=0.0))


NOT_CANONICAL = {
    "fields out of order": msgpack.packb({"wei": 1, "count": 2}),
    "a field twice": b"\x82\xa3wei\x01\xa3wei\x01",
    "a default written out": msgpack.packb({"count": 0, "wei": 1}),
    "a wide integer": b"\x81\xa3wei\xcc\x01",
    "a signed integer": b"\x81\xa3wei\xd0\x01",
    "a wide name": b"\x81\xd9\x03wei\x01",
    "a wide map": b"\xde\x00\x01\xa3wei\x01",
    "a small amount as an extension": big(2**64 - 1),
    "a 32-bit float": msgpack.packb({"share": 0.5, "wei": 1}, use_single_float=True),
    "an integer for a float": msgpack.packb({"share": 1, "wei": 1}),
    "minus zero": msgpack.packb({"share": -0.0, "wei": 1}),
}
INVALID = {
    "nothing": b"",
    "bytes after the end": encode(Note(1)) + b"\0",
    "an end cut off": encode(Note(1, data=b"abc"))[:-1],
    "an unknown field": msgpack.packb({"wei": 1, "zeal": 1}),
    "a missing field": msgpack.packb({}),
    "an array for a map": msgpack.packb([1]),
    "a number as a name": msgpack.packb({1: 1}),
    "text and bytes as names": msgpack.packb({b"data": 1, "wei": 1}),
    "a name that is not UTF-8": b"\x81\xa1\xff\x01",
    "text for bytes": msgpack.packb({"data": "YQ==", "wei": 1}),
    "a boolean for a number": msgpack.packb({"wei": True}),
    "a float for an integer": msgpack.packb({"wei": 1.0}),
    "a negative amount": msgpack.packb({"wei": -1}),
    "an amount of 33 bytes": big(2**256, 33),
    "an unknown extension": big(2**64, code=2),
    "a timestamp": msgpack.packb({"wei": msgpack.Timestamp(1)}),
    "the reserved byte": b"\xc1",
    "deep arrays": b"\x91" * 200_000 + b"\0",
    "four gigabytes that never come": b"\xc6\xff\xff\xff\xff",
}


@pytest.mark.parametrize("form", NOT_CANONICAL)
def test_another_encoding_of_a_valid_record_is_refused(form):
    with pytest.raises(PeerError, match="not in canonical form"):
        decode(NOT_CANONICAL[form], Note)


@pytest.mark.parametrize("form", INVALID)
def test_an_invalid_record_is_refused_with_a_reason(form):
    with pytest.raises(PeerError, match=r"malformed Note: \S"):
        decode(INVALID[form], Note)


def test_a_count_stops_where_json_readers_would_round_it():
    assert decode(encode(Note(1, 2**53 - 1)), Note).count == 2**53 - 1
    with pytest.raises(PeerError, match="count"):
        decode(encode(Note(1, 2**53)), Note)


@pytest.mark.parametrize("loss", ["nan", "inf", "-inf"])
def test_a_bounded_float_must_be_finite(loss):
    valid = encode(Progress(bytes(32), 1, 1.5, 1))
    data = valid.replace(struct.pack(">d", 1.5), struct.pack(">d", float(loss)))
    with pytest.raises(PeerError, match="loss"):
        decode(data, Progress)


def test_nesting_stops_at_its_limit():
    def chain(depth):
        return b"\x81\xa4link" * depth + b"\x80"

    assert decode(chain(MAX_DEPTH), Chain).link
    with pytest.raises(PeerError, match="nested"):
        decode(chain(MAX_DEPTH + 1), Chain)


def test_items_stop_at_their_limit():
    overhead = len(encode(Numbers((0,) * 2**16))) - 2**16
    most = max(n for n in range(2**16, 2**17) if n + 3 <= max_items(n + overhead))
    assert len(decode(encode(Numbers((0,) * most)), Numbers).values) == most
    with pytest.raises(PeerError, match="too many items"):
        decode(encode(Numbers((0,) * (most + 1))), Numbers)


def test_the_shortest_rows_are_within_the_item_limit():
    def items(count):
        return 5 * count + 4

    size = len(encode(make_row(0, length=2)))
    assert items(2_000_000) <= max_items(2_000_000 * size)
    rows = ProvenRows((make_row(0, length=2),) * 20_000, b"")
    assert decode(encode(rows), ProvenRows) == rows


@pytest.mark.parametrize(
    "data",
    [
        ((b"\xdd" + (2**16).to_bytes(4)) * 500).ljust(2**20, b"\0"),
        b"\xdd" + (2**20).to_bytes(4) + b"\x90" * 2**20,
        b"\xdc\x04\x00" + (b"\xdc\x04\x00" + b"\x80" * 1024) * 1024,
    ],
    ids=["lengths that lie", "one array of empty ones", "many arrays of empty maps"],
)
def test_a_megabyte_cannot_ask_for_a_hundred(data):
    tracemalloc.start()
    try:
        with pytest.raises(PeerError):
            decode(data, Note)
        assert tracemalloc.get_traced_memory()[1] < 20 * len(data)
    finally:
        tracemalloc.stop()


def test_an_error_does_not_pass_on_terminal_codes():
    with pytest.raises(PeerError, match="unknown field") as raised:
        decode(msgpack.packb({"\x1b[2J\n" + "x" * 5000: 1, "wei": 1}), Note)
    assert str(raised.value).isprintable()
    assert len(str(raised.value)) < 300


@SEEDED
@given(st.binary(max_size=40))
def test_random_bytes_are_refused_or_canonical(data):
    with suppress(PeerError):
        assert encode(decode(data, Note)) == data


def test_a_damaged_spec_is_refused_or_is_another_spec():
    for data in mutations(encode(SPEC), 3000):
        with suppress(PeerError):
            assert decode(data, Spec).hash != SPEC.hash


def test_a_timestamp_is_refused_even_where_any_type_is_allowed():
    class Open(Record, frozen=True):
        value: Any

    with pytest.raises(PeerError, match="malformed Open"):
        decode(msgpack.packb({"value": msgpack.Timestamp(1)}), Open)
