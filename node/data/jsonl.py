"""One line of JSONL as a record with tidy keys."""

import json
from typing import Any

from node.data.examples import BadRow
from node.data.nesting import MAX_DEPTH, is_too_deep


def parse_record(line: str) -> dict[str, Any]:
    """Numbers come back as the text that was written, so `1.50` and long ids keep every digit."""
    if is_too_deep(line):
        raise BadRow("nested too deep", f"nested more than {MAX_DEPTH} levels deep")
    try:
        record = _DECODER.decode(line)
    except json.JSONDecodeError as error:
        raise BadRow(
            "not valid JSON",
            f"not valid JSON at column {error.colno} ({_cause(error)})",
            "Write one JSON object on each line",
        ) from error
    if not isinstance(record, dict):
        raise BadRow("not a JSON object", "not a JSON object", "Write one JSON object on each line")
    return record


def _cause(error: json.JSONDecodeError) -> str:
    line = error.doc.lstrip()
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if line.startswith(("#", "//")):
        return "a comment"
    if line.startswith("```"):
        return "a Markdown fence"
    if after == "," or (before.endswith(",") and after.startswith(("}", "]"))):
        return "a trailing comma"
    return error.msg.removesuffix(" at").removesuffix(" starting").lower()


def _tidy_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        name = key.strip().lower()
        if record.setdefault(name, value) is not value and record[name] != value:
            raise BadRow("repeated key", f"the key {quoted(name)} appears twice")
    return record


def quoted(text: str) -> str:
    """Text from a file, made short and safe to print."""
    shown = text if len(text) <= 40 else text[:40] + "..."
    return json.dumps(shown, ensure_ascii=not shown.isprintable())


_DECODER = json.JSONDecoder(object_pairs_hook=_tidy_keys, parse_int=str, parse_float=str)
