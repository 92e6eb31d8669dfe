import json

import pytest

from protocol.bounded_json import MAX_DEPTH, bracket_depths, is_too_deep, parse_json


@pytest.mark.parametrize("limit", [MAX_DEPTH, 32])
def test_the_depth_limit_and_one_more(limit):
    deepest = b"[" * limit + b"]" * (limit - 1) + b", []]"
    assert parse_json(deepest, limit) == json.loads(deepest)
    with pytest.raises(ValueError, match=f"nested more than {limit} deep"):
        parse_json(b"[" + deepest + b"]", limit)


def test_brackets_in_strings_do_not_count():
    assert not is_too_deep(json.dumps({"text": '\\"[{' * 100}), 1)
    assert list(bracket_depths(r'["\\", {"]": 1}]', 0, 16)) == [(1, 1), (8, 2), (15, 1), (16, 0)]


@pytest.mark.parametrize("body", [b"\xff", b"{", "1".encode("utf-16"), b'"' + b"[" * 20])
def test_what_is_not_json_in_utf8_is_a_value_error(body):
    with pytest.raises(ValueError, match=r"line 1|can't decode"):
        parse_json(body)
