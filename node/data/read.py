"""From a user's file to examples. Needs no tokenizer."""

import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from node.data import formats, shapes
from node.data.columns import Columns
from node.data.examples import BadRow, Example, Text
from node.data.jsonl import parse_record
from node.data.lines import WINDOWS_1252, count_controls, detect_encoding, is_damaged, read_lines
from node.data.passages import Passage
from node.data.places import Place as Place
from protocol.errors import UserError

_DETECTED = Columns()


def check_readable(
    path: Path, *, skip_bad_rows: bool = False, columns: Columns = _DETECTED
) -> None:
    """Fail early, before a model is fetched, if the file or its first row cannot be used."""
    first_fault = None
    for place, row in DataFile(path, columns).rows():
        if not isinstance(row, BadRow):
            return
        if not skip_bad_rows:
            raise row.at(place)
        first_fault = first_fault or (place, row)
    raise no_usable_rows(path, first_fault)


def no_usable_rows(path: Path, first_fault: tuple[Place, BadRow] | None) -> UserError:
    if first_fault is None:
        return UserError(f"{path}: the file is empty. Add the rows to train on.")
    place, fault = first_fault
    return UserError(f"{path}: no row can be used. The first is {place}: {fault}. {fault.fix}.")


class DataFile:
    """A file in a format that we read. Its shape and notes fill in as the rows are read."""

    def __init__(self, path: Path, columns: Columns = _DETECTED) -> None:
        self.path = path
        with _opening(path):
            head = _read_head(path)
            if (name := formats.format_by_magic(head)) is not None:
                raise _unsupported(path, name)
            self._encoding = detect_encoding(path, head)
        self._format = formats.detect_format(path, head.decode(self._encoding, "replace"))
        if self._format not in (formats.JSONL, formats.PLAIN_TEXT):
            raise _unsupported(path, self._format)
        self._shapes = shapes.ShapeReader(columns)

    @property
    def shape(self) -> str:
        return formats.PLAIN_TEXT if self._format == formats.PLAIN_TEXT else self._shapes.shape

    def rows(self) -> Iterator[tuple[Place, Example | BadRow]]:
        """Each row, or what is wrong with it, with the number of its first line."""
        with _opening(self.path):
            lines = read_lines(self.path, self._encoding)
            rows = self._records(lines) if self._format == formats.JSONL else _passages(lines)
            yield from ((Place(self.path, number), row) for number, row in rows)

    @property
    def notes(self) -> list[str]:
        notes = []
        if self._encoding == WINDOWS_1252:
            notes.append("The file is not UTF-8, so it was read as Windows-1252.")
        return notes + self._shapes.notes

    def _records(self, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, Example | BadRow]]:
        for number, line in lines:
            try:
                yield number, _find_damage(line) or self._shapes.example(parse_record(line))
            except BadRow as fault:
                yield number, fault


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
