"""Telling a file's format, so that one we cannot read is never trained on as plain text."""

import csv
import re

from node.data.readers.csv_header import declares_delimiter, find_known_header
from node.data.readers.examples import Columns
from node.data.readers.source import GZIP_MAGIC, suffix_of
from node.data.readers.text_file import TextFile, count_controls
from protocol.bounded_json import bracket_depths

JSONL = "JSONL"
JSON = "JSON"
TABLE = "CSV or TSV"
PARQUET = "Parquet"
PLAIN_TEXT = "plain text"

_JSONL_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_PARQUET_SUFFIXES = (".parquet", ".pq")
DATA_SUFFIXES = (*_JSONL_SUFFIXES, ".json", *_TABLE_SUFFIXES, *_PARQUET_SUFFIXES, ".txt", ".md")

_SAMPLE_LINES = 20
_TAR_MAGIC, _TAR_MAGIC_AT = b"ustar", 257
_BY_MAGIC = {
    b"PAR1": PARQUET,
    GZIP_MAGIC: "a gzip file inside another",
    b"BZh91AY": "a bzip2 file",
    b"\xfd7zXZ": "an xz file",
    b"\x28\xb5\x2f\xfd": "a Zstandard file",
    b"PK\x03\x04": "a ZIP archive or an Office document",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"ARROW1": "an Arrow file",
    b"SQLite format 3": "an SQLite database",
    b"%PDF-": "a PDF file",
    b"{\\rtf": "an RTF document",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
}
_BY_SUFFIX = {
    **dict.fromkeys(_TABLE_SUFFIXES, TABLE),
    **dict.fromkeys(_PARQUET_SUFFIXES, PARQUET),
    ".arrow": "an Arrow file",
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
_COLUMN_NAMES = frozenset(
    {"text", "prompt", "completion", "question", "answer", "instruction", "output", "response"}
)
_OBJECT_START = re.compile(r"""\s*\{\s*["']""")
_ARRAY_START = re.compile(r'\s*\[\s*(\{|\[\s*["{]|"[^"\n]*"\s*[,\]]|\]\s*\Z)')


def format_by_magic(head: bytes) -> str | None:
    if head.startswith((_TAR_MAGIC + b"\0", _TAR_MAGIC + b"  \0"), _TAR_MAGIC_AT):
        return "a tar archive (unpack it, and give the folder)"
    return next((name for magic, name in _BY_MAGIC.items() if head.startswith(magic)), None)


def detect_format(file: TextFile, columns: Columns) -> str:
    """Return one of the formats above, or what else the file is, worded for a message."""
    if count_controls(file.head) > len(file.head) // 50:
        return "a binary file"
    head = file.head.lstrip()
    lines = [line.strip() for line in head.split("\n") if line.strip()][:_SAMPLE_LINES]
    suffix = suffix_of(file.path)
    if _ARRAY_START.match(head):
        return JSON
    if _OBJECT_START.match(head):
        return JSONL if _is_row_per_line(file, lines) else JSON
    for opening, name in _BY_OPENING.items():
        if head[: len(opening)].lower() == opening:
            return name
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    if 2 * sum(bool(_OBJECT_START.match(line)) for line in lines) >= max(len(lines), 1):
        return JSONL
    if declares_delimiter(file) or _has_header(file, columns):
        return TABLE
    if any(_is_table(lines, delimiter) for delimiter in "\t,;"):
        return TABLE
    if suffix == ".json" or head.startswith("```json"):
        return JSON
    return JSONL if suffix in _JSONL_SUFFIXES else PLAIN_TEXT


def _is_row_per_line(file: TextFile, lines: list[str]) -> bool:
    """Whether to read the file as JSONL, in which a row with broken syntax can be skipped."""
    if len(lines) == 1:
        return suffix_of(file.path) in _JSONL_SUFFIXES and not file.is_all_in_head
    first, second = lines[:2]
    if any(depth == 0 for _, depth in bracket_depths(first, 0, len(first))):
        return True
    return not first.endswith(("[", ":", ",", "{")) and second.startswith("{")


def _has_header(file: TextFile, columns: Columns) -> bool:
    """Whether a file that is not named as a table opens with a header.

    Prose may also hold a column's name, alone or between commas.
    """
    header = find_known_header(file, columns)
    if header is None:
        return False
    if columns != Columns():
        return True
    names = header.names
    is_terse = len(names) > 1 and all(len(name.split()) <= 1 for name in names)
    return is_terse and (header.title_line is None or header.line <= 5)


def _is_table(lines: list[str], delimiter: str) -> bool:
    rows = [next(csv.reader([line], delimiter=delimiter), []) for line in lines]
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
