"""Telling a file's format, so that one we cannot read is never trained on as plain text."""

import csv
import re
from pathlib import Path

from node.data.lines import count_controls

JSONL = "JSONL"
PLAIN_TEXT = "plain text"
HEAD_BYTES = 2**16

_SAMPLE_LINES = 20
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".json")
_BY_MAGIC = {
    b"\x1f\x8b": "a gzip file",
    b"BZh91AY": "a bzip2 file",
    b"\xfd7zXZ": "an xz file",
    b"\x28\xb5\x2f\xfd": "a Zstandard file",
    b"PK\x03\x04": "a ZIP archive or an Office document",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"SQLite format 3": "an SQLite database",
    b"%PDF-": "a PDF file",
    b"{\\rtf": "an RTF document",
}
_BY_SUFFIX = {
    ".csv": "a CSV file",
    ".tsv": "a TSV file",
    ".tab": "a TSV file",
    ".parquet": "a Parquet file",
    ".arrow": "an Arrow file",
    ".gz": "a gzip file",
    ".xml": "an XML file",
    ".html": "an HTML file",
    ".htm": "an HTML file",
    ".yaml": "a YAML file",
    ".yml": "a YAML file",
    ".toml": "a TOML file",
}
_BY_OPENING = {
    "<?xml": "an XML file",
    "<!doctype html": "an HTML file",
    "<html": "an HTML file",
    "version https://git-lfs": "a Git LFS pointer (run `git lfs pull`)",
}
_BY_DELIMITER = {"\t": "a TSV file", ",": "a CSV file", ";": "a CSV file"}
_COLUMN_NAMES = frozenset(
    {"text", "prompt", "completion", "question", "answer", "instruction", "output", "response"}
)
_OBJECT_START = re.compile(r"""\s*\{\s*["']""")
_ARRAY_START = re.compile(r'\s*\[\s*(\{|\[\s*["{]|"[^"\n]*"\s*[,\]]|\]\s*\Z)')


def format_by_magic(head: bytes) -> str | None:
    return next((name for magic, name in _BY_MAGIC.items() if head.startswith(magic)), None)


def detect_format(path: Path, head: str) -> str:
    """`JSONL`, `PLAIN_TEXT`, or what else the file is, worded for a message."""
    if count_controls(head) > len(head) // 50:
        return "a binary file"
    head = head.lstrip("\ufeff").lstrip()
    lines = [line for line in re.split(r"[\r\n]+", head) if line.strip()][:_SAMPLE_LINES]
    suffix = path.suffix.lower()
    if _ARRAY_START.match(head):
        return "a JSON array"
    if _OBJECT_START.match(head):
        is_indented = len(lines) > 1 and lines[0].strip() == "{"
        return "JSON spread over several lines" if is_indented else JSONL
    for opening, name in _BY_OPENING.items():
        if head[: len(opening)].lower() == opening:
            return name
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    if 2 * sum(bool(_OBJECT_START.match(line)) for line in lines) >= max(len(lines), 1):
        return JSONL
    for delimiter, name in _BY_DELIMITER.items():
        if _is_table(lines, delimiter):
            return name
    return JSONL if suffix in _JSON_SUFFIXES else PLAIN_TEXT


def _is_table(lines: list[str], delimiter: str) -> bool:
    rows = [next(csv.reader([line.strip()], delimiter=delimiter), []) for line in lines]
    if len(rows) < 2:
        return False
    # The header may sit under a title.
    for row in rows[:5]:
        names = {cell.strip().lower() for cell in row}
        is_terse = all(len(name.split()) <= 1 for name in names)
        if len(names) > 1 and is_terse and names & _COLUMN_NAMES:
            return True
    is_grid = len(rows) > 2 and len(rows[0]) > 1 and all(len(row) == len(rows[0]) for row in rows)
    # Prose puts a space after its commas, except inside a number.
    is_prose = delimiter != "\t" and re.search(rf"{delimiter} |\d,\d{{3}}\b", lines[0]) is not None
    return is_grid and not is_prose
