"""From a user's file to examples. Needs no tokenizer."""

import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from node.data import formats, shapes
from node.data.examples import BadRow, Example, Text
from node.data.jsonl import parse_record
from node.data.lines import WINDOWS_1252, count_controls, detect_encoding, is_damaged, read_lines
from node.data.passages import Passage
from protocol.errors import UserError

_MAX_IGNORED_KEYS = 64


def check_readable(path: Path, *, skip_bad_rows: bool = False) -> None:
    """Fail early, before a model is fetched, if the file or its first row cannot be used."""
    first_fault = None
    for line, row in DataFile(path).rows():
        if not isinstance(row, BadRow):
            return
        if not skip_bad_rows:
            raise row.at(path, line)
        first_fault = first_fault or (line, row)
    raise no_usable_rows(path, first_fault)


def no_usable_rows(path: Path, first_fault: tuple[int, BadRow] | None) -> UserError:
    if first_fault is None:
        return UserError(f"{path}: the file is empty. Add the rows to train on.")
    line, fault = first_fault
    return UserError(f"{path}: no row can be used. The first is line {line}: {fault}. {fault.fix}.")


class DataFile:
    """A file in a format that we read. Its shape and notes fill in as the rows are read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _opening(path):
            head = _read_head(path)
            if (name := formats.format_by_magic(head)) is not None:
                raise _unsupported(path, name)
            self._encoding = detect_encoding(path, head)
        self._format = formats.detect_format(path, head.decode(self._encoding, "replace"))
        if self._format not in (formats.JSONL, formats.PLAIN_TEXT):
            raise _unsupported(path, self._format)
        self.shape = formats.PLAIN_TEXT if self._format == formats.PLAIN_TEXT else ""
        self._ignored_keys: set[str] = set()

    def rows(self) -> Iterator[tuple[int, Example | BadRow]]:
        """Each row, or what is wrong with it, with the number of its first line."""
        with _opening(self.path):
            lines = read_lines(self.path, self._encoding)
            yield from self._records(lines) if self._format == formats.JSONL else _passages(lines)

    @property
    def notes(self) -> list[str]:
        notes = []
        if self._encoding == WINDOWS_1252:
            notes.append("The file is not UTF-8, so it was read as Windows-1252.")
        if self._ignored_keys:
            notes.append(f"Not trained on: the keys {shapes.listed(sorted(self._ignored_keys))}.")
        return notes

    def _records(self, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, Example | BadRow]]:
        for number, line in lines:
            try:
                yield number, _find_damage(line) or self._example(line)
            except BadRow as fault:
                yield number, fault

    def _example(self, line: str) -> Example:
        record = parse_record(line)
        shape = self.shape or shapes.detect_shape(record)
        example = shapes.to_example(record, shape)
        self.shape = shape
        if len(self._ignored_keys) < _MAX_IGNORED_KEYS:
            self._ignored_keys |= record.keys() - shapes.SHAPE_KEYS[shape]
        return example


def _passages(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, Example | BadRow]]:
    passage = Passage()
    for number, line in lines:
        if (fault := _find_damage(line)) is not None:
            yield number, fault
            continue
        passage.add(number, line)
        if passage.is_complete:
            yield passage.first_line, Text(passage.text)
            passage = Passage()
    if passage.text:
        yield passage.first_line, Text(passage.text)


def _find_damage(line: str) -> BadRow | None:
    if is_damaged(line):
        return BadRow("damaged text", "holds bytes that are not UTF-8", "Save the file as UTF-8")
    if count_controls(line):
        return BadRow("damaged text", "holds binary control characters", "Remove them")
    return None


def _read_head(path: Path) -> bytes:
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        raise UserError(f"{path}: this is a folder. Give one JSONL or plain text file.")
    if not stat.S_ISREG(mode):
        raise UserError(f"{path}: this is a pipe or a device. Save the data to a file first.")
    with path.open("rb") as file:
        return file.read(formats.HEAD_BYTES)


def _unsupported(path: Path, format_name: str) -> UserError:
    return UserError(
        f"{path}: this looks like {format_name}, which is not supported. "
        'Convert it to JSONL, one object on each line: {"prompt": "...", "completion": "..."} '
        'or {"text": "..."}.'
    )


@contextmanager
def _opening(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise UserError(f"{path}: no such file. Check the path.") from error
    except OSError as error:
        raise UserError(
            f"{path}: cannot be read ({error.strerror}). Check the path and its permissions."
        ) from error
