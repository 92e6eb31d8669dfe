"""Targets in the readers of a user's data. None needs a tokenizer."""

import csv
import io
import json
from contextlib import suppress
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from node.data.readers.examples import BadRow
from node.data.readers.read import DataFile
from protocol.errors import UserError
from tests.fuzz.cases import Case, Target, require_showable
from tests.fuzz.damage import damage_bytes, damage_value
from tests.node.data.reading import SAVED_AS

_ENCODINGS = ("bom", "utf-16", "utf-16-be, no mark", "utf-32", "windows-1252", "crlf", "cr", "gzip")
_UNWRITABLE = (AttributeError, LookupError, OverflowError, TypeError, ValueError)
_ASKED = {"role": "user", "content": [{"type": "text", "text": "How warm is it?"}]}
_CALL = {"id": "1", "type": "function", "function": {"name": "heat", "arguments": '{"at": 1}'}}
_TOOL = {"name": "heat", "description": "Measures.", "parameters": {"type": "object"}}
_FLAT_ROWS = (
    {"prompt": "Un café?", "completion": 'Yes, "two",\nplease.'},
    {"instruction": "Add.", "input": "1 and 2", "output": "3"},
    {"question": "Why?", "context": "It rained.", "answer": "Rain."},
    {"text": "Once upon a time.", "source": "a book"},
)
_NESTED_ROWS = (
    {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
    {
        "system": "Be brief.",
        "prompt": [{"role": "user", "content": "Hi"}],
        "completion": [{"role": "assistant", "content": "Hello", "weight": 1}],
    },
)
_WITH_TOOLS = {
    "messages": [
        _ASKED,
        {"role": "assistant", "content": None, "tool_calls": [_CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "20"},
        {"role": "assistant", "content": "Mild."},
    ],
    "tools": [{"type": "function", "function": _TOOL}],
}


def _text(text):
    return text.encode(errors="surrogatepass")


def _jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def _json(rows):
    return json.dumps(rows, indent=1).encode()


def _wrapped_json(rows):
    return _text(json.dumps({"version": 1, "data": rows}, ensure_ascii=False))


def _table(delimiter, rows):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([rows[0], *(row.values() for row in rows)])
    return _text(text.getvalue())


def _parquet(rows):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file, compression="none")
    return file.getvalue()


def _prose(rows):
    return _text("\n\n".join(f"It was said that {row['text']}" for row in rows))


def data_file(name, write, samples, chance, folder):
    rows, path = [chance.choice(samples)] * 3, folder / name
    valid = write(rows)
    if write is not _parquet and chance.random() < 0.3:
        # A gzip header holds the time, in its bytes 4 to 7.
        valid = SAVED_AS[chance.choice(_ENCODINGS)](valid.decode())
        valid = valid[:4] + bytes(4) + valid[8:] if valid[:2] == b"\x1f\x8b" else valid

    def damage(chance, data):
        if chance.random() < 0.6:
            # The format may be unable to hold the damaged rows.
            with suppress(pa.ArrowException, csv.Error, *_UNWRITABLE):
                return write(damage_value(chance, rows))
        return damage_bytes(chance, data)

    def read(data):
        path.write_bytes(data)
        file = DataFile(path)
        found = list(file.rows())
        faults = [row.at(location) for location, row in found if isinstance(row, BadRow)]
        for message in (*faults, *file.notes):
            require_showable(str(message))
        if faults:
            raise faults[0]
        return [row for _, row in found]

    def holds(data, examples):
        for example in examples:  # A tokenizer takes only text that UTF-8 can hold.
            json.dumps(example, default=vars, ensure_ascii=False).encode()
        return data != valid or len(examples) == len(rows)

    yield Case(valid, damage, read, UserError, holds)


_ALL_ROWS = (*_FLAT_ROWS, *_NESTED_ROWS, *[_WITH_TOOLS] * 3)
TARGETS = [
    Target(f"data:{name}", partial(data_file, name, write, samples), 4)
    for name, write, samples in (
        ("rows.jsonl", _jsonl, _ALL_ROWS),
        ("rows.json", _json, _ALL_ROWS),
        ("wrapped.json", _wrapped_json, _ALL_ROWS),
        ("rows.csv", partial(_table, ","), _FLAT_ROWS),
        ("rows.tsv", partial(_table, "\t"), _FLAT_ROWS),
        ("rows.parquet", _parquet, _FLAT_ROWS + _NESTED_ROWS),
        ("prose.txt", _prose, _FLAT_ROWS[-1:]),
    )
]
