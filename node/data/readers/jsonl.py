"""The JSON text of one row as a record with normalised keys, and files of such lines."""

import json
from collections.abc import Iterator
from typing import Any

from node.data.readers.examples import BadRow, JsonNumber, NormalizedObject, RowLocation
from node.data.readers.limits import MAX_DEPTH
from node.data.readers.text_file import TextFile, find_damage
from protocol.bounded_json import bracket_depths, is_too_deep

Records = Iterator[tuple[RowLocation, dict[str, Any] | BadRow]]

_NOT_JSON = "not valid JSON"


def read_jsonl(file: TextFile) -> Records:
    for number, line in file.nonblank_lines():
        location, record = RowLocation(file.path, number), read_record(line)
        if _is_syntax_error(record) and (joined := _joined_records(line)):
            yield from ((location, each) for each in joined)
        else:
            yield location, record


def read_record(text: str) -> dict[str, Any] | BadRow:
    try:
        return find_damage(text) or parse_record(text)
    except BadRow as fault:
        return fault


def parse_record(line: str) -> dict[str, Any]:
    """Parse one row. Numbers stay as they were written, so `1.50` and long ids keep every digit."""
    if is_too_deep(line, MAX_DEPTH):
        raise BadRow("nested too deep", f"nested more than {MAX_DEPTH} levels deep")
    try:
        record = _DECODER.decode(line)
    except json.JSONDecodeError as error:
        raise BadRow(
            _NOT_JSON,
            f"not valid JSON at column {error.colno} ({syntax_cause(error)})",
            "Write one JSON object on each line",
        ) from error
    if not isinstance(record, dict):
        raise BadRow("not a JSON object", "not a JSON object", 'Write it as in {"text": "..."}')
    return record


def _joined_records(line: str) -> list[dict[str, Any] | BadRow]:
    """Split a line that holds several rows, as joining files with no final line end leaves."""
    ends = [end for end, depth in bracket_depths(line, 0, len(line)) if depth == 0]
    if len(ends) < 2 or ends[-1] != len(line):
        return []
    texts = (line[start:end] for start, end in zip([0, *ends], ends, strict=False))
    records = [read_record(text.lstrip("\ufeff")) for text in texts]
    return [] if any(map(_is_syntax_error, records)) else records


def _is_syntax_error(record: dict[str, Any] | BadRow) -> bool:
    return isinstance(record, BadRow) and record.reason == _NOT_JSON


def syntax_cause(error: json.JSONDecodeError) -> str:
    line = error.doc.lstrip()
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if line.startswith(("#", "//")) or after.startswith(("#", "//", "/*")):
        return "a comment"
    if line.startswith("```"):
        return "a Markdown fence"
    if after == "," or (before.endswith(",") and after.startswith(("}", "]"))):
        return "a trailing comma"
    if after.startswith(("'", "None", "True", "False")):
        return "Python's notation"
    if after.startswith("\n") and "control character" in error.msg:
        return "a line break inside a string, or a missing quote"
    return error.msg.removesuffix(" at").removesuffix(" starting").lower()


def _normalize_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    is_changed = False
    for key, value in pairs:
        name = key.strip().lower()
        is_changed = is_changed or name != key
        if record.setdefault(name, value) is not value and record[name] != value:
            raise BadRow("repeated key", f"the key {quoted(name)} appears twice")
    if not is_changed:
        return record
    normalized = NormalizedObject(record)
    normalized.original_pairs = pairs
    return normalized


def quoted(text: str) -> str:
    """Quote text from a file, shortened and made safe to print."""
    shown = text if len(text) <= 40 else text[:40] + "..."
    return json.dumps(shown, ensure_ascii=not shown.isprintable())


_DECODER = json.JSONDecoder(
    object_pairs_hook=_normalize_keys, parse_int=JsonNumber, parse_float=JsonNumber
)
