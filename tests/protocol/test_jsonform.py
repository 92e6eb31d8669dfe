import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from protocol.codec import Hash, Record, Wei, encode
from protocol.jsonform import from_json, to_json
from protocol.task import Precision, Spec
from protocol.votes import Verdict
from tests.protocol.samples import SEEDED, SPEC


class Entry(Record, frozen=True):
    hashes: tuple[Hash, ...] = ()
    verdict: Verdict | None = None
    data: bytes | None = None
    wei: Wei = 0
    share: float = 1.0
    text: str = ""


ENTRY = Entry((b"\xab" * 32,), Verdict.FORGED, b"", 2**256 - 1, 0.1, "é")
WORDS = ["", "0x", "0xab", "forged", "wei", "\ud800"]
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner),
    max_leaves=4,
)


def test_bytes_are_hex_and_codes_are_names():
    assert to_json(ENTRY) == {
        "hashes": ["0x" + "ab" * 32],
        "verdict": "forged",
        "data": "0x",
        "wei": 2**256 - 1,
        "share": 0.1,
        "text": "é",
    }


@pytest.mark.parametrize("record", [ENTRY, Entry(), SPEC])
def test_a_record_round_trips_through_json_text(record):
    assert from_json(json.loads(json.dumps(to_json(record))), type(record)) == record


def test_a_whole_number_in_a_float_field_gets_the_floats_hash():
    document = to_json(SPEC)
    document["recipe"]["alpha"] = 8
    assert from_json(document, Spec).hash == SPEC.hash


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("hashes", ["0xab"]),
        ("hashes", "0xab"),
        ("data", "0xzz"),
        ("data", "0xabc"),
        ("verdict", "guilty"),
        ("verdict", 99),
        ("wei", "1"),
        ("wei", True),
        ("wei", -1),
        ("share", 10**400),
        ("unheard_of", 1),
    ],
    ids=lambda value: str(value)[:12],
)
def test_an_invalid_field_is_named(field, value):
    with pytest.raises(ValueError, match=field):
        from_json({field: value}, Entry)


@pytest.mark.parametrize("document", [{"wei": 2**256}, {"text": "\ud800"}, {"\ud800": 1}])
def test_a_value_that_has_no_encoding_is_refused(document):
    with pytest.raises(ValueError) as raised:
        from_json(document, Entry)
    assert str(raised.value).isprintable()


@SEEDED
@given(st.dictionaries(st.sampled_from(Entry.__struct_fields__), json_values, max_size=2))
def test_any_json_is_refused_or_can_be_encoded(document):
    record = Entry()
    with suppress(ValueError):
        record = from_json(document, Entry)
    assert encode(record)


def test_only_an_exact_recipe_has_the_key_that_released_receipts_lack():
    exact = replace(SPEC.recipe, precision=Precision.EXACT, arithmetic="exact-1")
    assert "arithmetic" not in to_json(SPEC.recipe)
    assert to_json(exact)["arithmetic"] == "exact-1"
    assert to_json(SPEC)["start_adapter"] is None
