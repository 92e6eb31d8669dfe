import datetime
import decimal
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from node.data.readers import limits
from node.data.readers.examples import Text
from node.data.readers.limits import MAX_DEPTH
from tests.node.data.reading import examples, first_error, notes, pair, refusal

USER = {"role": "user", "content": "a"}


def parquet(columns, **options):
    out = io.BytesIO()
    pq.write_table(pa.table(columns), out, **options)
    return out.getvalue()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_every_row_group_is_read_whatever_the_name(save, pack):
    texts = [f"{number:03}" for number in range(300)]
    path = save(pack(parquet({" Text": texts}, row_group_size=70)), "a.bin")
    assert examples(path) == list(map(Text, texts))


def test_messages_read_as_they_do_in_jsonl(save):
    def call(**arguments):
        calls = [{"function": {"name": "find", "arguments": arguments}}]
        return [USER, {"role": "assistant", "content": None, "tool_calls": calls}]

    chats = [
        [USER, {"role": "assistant", "content": "b", "weight": 1}],
        call(userId=7),
        call(q="x"),
    ]
    rows = examples(save(parquet({"messages": chats}), "a.parquet"))
    assert rows == examples(save("\n".join(json.dumps({"messages": chat}) for chat in chats)))
    assert rows[1].messages[1].calls[0].arguments == {"userId": 7}


@pytest.mark.parametrize(
    ("column", "text"),
    [
        (pa.array([2**62 + 1]), "4611686018427387905"),
        (pa.array([0.1], pa.float32()), "0.1"),
        (pa.array([decimal.Decimal("1.50")]), "1.50"),
        (pa.array([datetime.date(2026, 5, 1)]), "2026-05-01"),
        (pa.array(["007"]).dictionary_encode(), "007"),
        (pa.array(["NA"], pa.large_string()), "NA"),
    ],
)
def test_a_value_is_its_usual_text(save, column, text):
    path = save(parquet({"question": ["a"], "answer": column}), "a.parquet")
    assert examples(path) == [pair("a", text)]


def test_maps_and_json_columns_hold_messages(save):
    chat = [USER, {"role": "assistant", "content": "b"}]
    maps = pa.array([chat], pa.list_(pa.map_(pa.string(), pa.string())))
    for column in (maps, pa.array([list(map(json.dumps, chat))]).cast(pa.list_(pa.json_()))):
        assert examples(save(parquet({"messages": column}), "a.parquet")) == [pair("a", "b")]


@pytest.mark.parametrize(("value", "cause"), [(None, "null"), (float("nan"), "NaN")])
def test_a_missing_value_is_a_bad_row_and_a_blank_row_is_skipped(save, value, cause):
    columns = {"prompt": ["a", None, "c"], "completion": [1.5, None, value]}
    message = first_error(save(parquet(columns), "a.parquet"))
    assert message.startswith(f' row 3: "completion" is {cause}')


def test_the_index_that_pandas_adds_is_not_a_column(save):
    assert not notes(save(parquet({"text": ["a"], "__index_level_0__": [4]}), "a.parquet"))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("image", {"bytes": b"\x89PNG", "path": "a.png"}, '"image" holds image data'),
        ("pages", [[b"\0"]], '"pages" holds binary data'),
        ("TEXT", "b", 'two columns are named "text"'),
        ("deep", json.loads("[" * (MAX_DEPTH + 1) + "1" + "]" * (MAX_DEPTH + 1)), "nested more"),
    ],
)
def test_a_column_that_is_not_text_is_refused_by_name(save, name, value, cause):
    path = save(parquet({"text": ["a"], name: [value]}), "a.parquet")
    assert cause in refusal(path, skip_bad_rows=True)


@pytest.mark.parametrize("content", [parquet({"text": ["a"]})[:-20], b"PAR1", b"Not found"])
def test_a_damaged_file_is_refused(save, content):
    assert "damaged or cut short" in refusal(save(content, "a.parquet"))


def test_limits_are_checked_before_any_row(save, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 2)
    monkeypatch.setattr(limits, "MAX_DATA_BYTES", 50_000)
    assert "more than 2 rows" in refusal(save(parquet({"text": ["a"] * 3}), "a.parquet"))
    for texts in (["a" * 50_001], ["a" * 30_000] * 2):
        assert "GiB of data" in refusal(save(parquet({"text": texts}), "a.parquet"))


def test_a_long_row_is_refused(save):
    path = save(parquet({"text": ["a", "a" * limits.MAX_ROW_CHARS]}), "a.parquet")
    assert first_error(path).startswith(" row 2: longer than")
