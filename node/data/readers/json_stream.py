"""JSON that is not one row to a line: an array, indented objects, or an object around the rows."""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn, TextIO

from node.data.readers.examples import BadRow, Columns, RowLocation
from node.data.readers.jsonl import Records, quoted, read_record, syntax_cause
from node.data.readers.limits import MAX_DEPTH, MAX_ROW_CHARS
from node.data.readers.schemas import is_header
from node.data.readers.text_file import TextFile
from protocol.bounded_json import bracket_depths
from protocol.errors import UserError

_CHUNK_CHARS = 4 * MAX_ROW_CHARS
_SPACE = re.compile(r"[ \t\n\ufeff\x1a]*")
_SCALAR = re.compile(r'"(?:[^"\\]++|\\.)*+"|[^\s,:"\]}]++')
_LIST_OF_OBJECTS = re.compile(r"\[\s*\{")
# Checks the syntax alone: it leaves keys as they are, and takes numbers of any length.
_PLAIN = json.JSONDecoder(parse_int=str)


def read_json(file: TextFile, columns: Columns, notes: list[str]) -> Records:
    """A syntax error refuses the whole file: past it, nobody can tell where a row starts."""
    with file.open() as stream:
        cursor = _Cursor(file, stream)
        if cursor.peek() == "{" and _wraps_rows(cursor, columns):
            yield from _wrapped_rows(cursor, notes)
            if cursor.peek():
                cursor.fail("more data after the object that holds the rows")
        while first := cursor.peek():
            if first == "[":
                yield from _array_rows(cursor)
            elif first == "{":
                yield cursor.record()
            else:
                cursor.fail("a comma outside an array" if first == "," else "expected { or [")


def _array_rows(cursor: "_Cursor") -> Records:
    for row, _ in enumerate(cursor.items("[", "]"), 1):
        yield cursor.record(row)


def _wraps_rows(cursor: "_Cursor", columns: Columns) -> bool:
    """Whether the first object holds the rows, as in `{"data": [...]}`, rather than being one."""
    end = cursor.value_end()
    if end is None:
        return True
    if not cursor.is_last(end):
        return False
    outer = cursor.decode(end)
    firsts = (value[0] for value in outer.values() if isinstance(value, list) and value)
    rows = [first for first in firsts if _may_be_row(first)]
    if any(is_header(row, columns) for row in rows):
        return True
    return bool(rows) and not is_header(outer, columns)


def _may_be_row(item: Any) -> bool:
    """An object, but not a message or a part of one."""
    if not isinstance(item, dict):
        return False
    keys = {key.strip().lower() for key in item}
    return keys.isdisjoint(("role", "from")) and keys != {"type", "text"}


def _wrapped_rows(cursor: "_Cursor", notes: list[str]) -> Records:
    start, rows_key = cursor.place(), None
    for _ in cursor.items("{", "}"):
        if cursor.peek() != '"':
            cursor.fail("expected a key in double quotes")
        key = cursor.value()
        cursor.expect(":")
        if not _may_be_row(cursor.first_object()):
            cursor.value()
        elif rows_key is None:
            rows_key = key
            notes.append(f"The rows were taken from the list {quoted(key)}.")
            yield from _array_rows(cursor)
        else:
            raise UserError(
                f"{cursor.place()}: both {quoted(rows_key)} and {quoted(key)} hold a list of rows. "
                "Save the one to train on as a file of its own."
            )
    if rows_key is None:
        raise _too_long(start)


class _Cursor:
    """A position in the text, with at least a row's worth of what follows it in memory."""

    def __init__(self, file: TextFile, stream: TextIO) -> None:
        self._path = file.path
        self._stream = stream
        self._text = ""
        self._at = 0
        self._line = 1
        self._column = 1  # Of the start of `_text`.
        self._has_ended = False

    def place(self) -> RowLocation:
        return RowLocation(self._path, self._line)

    def peek(self) -> str:
        """Moves to the next character that is not white space. Empty at the end of the file."""
        while True:
            self._refill()
            end = _match_end(_SPACE, self._text, self._at)
            if end == self._at:
                return self._text[end : end + 1]
            self._move_to(end)

    def first_object(self) -> Any:
        """Without moving, the object that opens the array here, if there is one."""
        self.peek()
        match = _LIST_OF_OBJECTS.match(self._text, self._at)
        if match is None:
            return None
        at, line = self._at, self._line
        self._move_to(match.end() - 1)
        end = self.value_end()
        first = {} if end is None else self.decode(end)
        self._at, self._line = at, line
        return first

    def is_last(self, end: int) -> bool:
        return self._has_ended and _match_end(_SPACE, self._text, end) == len(self._text)

    def expect(self, marks: str) -> str:
        mark = self.peek()
        if not mark or mark not in marks:
            self.fail("expected " + " or ".join(f"'{each}'" for each in marks))
        self._at += 1
        return mark

    def items(self, opening: str, closing: str) -> Iterator[None]:
        """Stops before each item of an array or object, for the caller to take it."""
        self.expect(opening)
        if self.peek() == closing:
            self._at += 1
            return
        while True:
            yield
            if self.expect("," + closing) == closing:
                return
            line = self.place()
            if self.peek() == closing:
                raise UserError(f"{line}: not valid JSON (a trailing comma). Remove it.")

    def record(self, row: int = 0) -> tuple[RowLocation, dict[str, Any] | BadRow]:
        end = self._require_value()
        place = RowLocation(self._path, self._line, row)
        record = read_record(self._text[self._at : end])
        if isinstance(record, BadRow):
            self.decode(end)
        self._move_to(end)
        return place, record

    def value(self) -> Any:
        end = self._require_value()
        value = self.decode(end)
        self._move_to(end)
        return value

    def value_end(self) -> int | None:
        """None if the value does not end within a row's length."""
        stop = self._at + MAX_ROW_CHARS
        if self._text[self._at] not in "[{":
            match = _SCALAR.match(self._text, self._at, stop)
            return match.end() if match else None
        for end, depth in bracket_depths(self._text, self._at, stop):
            if depth == 0:
                return end
            if depth > MAX_DEPTH:
                # An earlier unclosed bracket or quote is the likelier cause.
                self._check_start(end)
                raise UserError(
                    f"{self.place()}: nested more than {MAX_DEPTH} levels deep. Flatten the row."
                )
        return None

    def decode(self, end: int) -> Any:
        try:
            return _PLAIN.decode(self._text[self._at : end])
        except json.JSONDecodeError as error:
            self._fail_at(error)

    def fail(self, cause: str) -> NoReturn:
        if self._at == len(self._text) and self._has_ended:
            raise UserError(
                f"{self.place()}: the JSON ends before its last bracket, so the file may be cut "
                "short. Copy or save it again."
            )
        if self._text.startswith(("//", "/*", "#"), self._at):
            cause = "a comment"
        elif self._text.startswith("```", self._at):
            cause = "a Markdown fence"
        raise UserError(
            f"{self.place()}: not valid JSON at column {self._column_here()} ({cause}). "
            "Fix the file there."
        )

    def _require_value(self) -> int:
        if not self.peek():
            self.fail("expected a value")
        end = self.value_end()
        if end is not None:
            return end
        stop = self._at + MAX_ROW_CHARS
        if stop >= len(self._text):
            self.decode(stop)
        self._check_start(stop)
        raise _too_long(self.place())

    def _check_start(self, stop: int) -> None:
        """Fails on a syntax error before `stop`, but not on one that stopping there causes."""
        try:
            _PLAIN.decode(self._text[self._at : stop])
        except json.JSONDecodeError as error:
            longest_token = len(r"\ud83d\ude00")
            is_cut = error.pos >= len(error.doc) - longest_token or "Unterminated" in error.msg
            if not is_cut:
                self._fail_at(error)

    def _fail_at(self, error: json.JSONDecodeError) -> NoReturn:
        self._move_to(self._at + error.pos)
        self.fail(syntax_cause(error))

    def _move_to(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _column_here(self) -> int:
        line_end = self._text.rfind("\n", 0, self._at)
        return self._at - line_end if line_end >= 0 else self._column + self._at

    def _refill(self) -> None:
        if self._has_ended or len(self._text) - self._at > MAX_ROW_CHARS:
            return
        chunk = self._stream.read(_CHUNK_CHARS)
        self._has_ended = len(chunk) < _CHUNK_CHARS
        self._column = self._column_here()
        self._text, self._at = self._text[self._at :] + chunk, 0


def _match_end(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _too_long(place: RowLocation) -> UserError:
    return UserError(f"{place}: a row is longer than {MAX_ROW_CHARS:,} characters. Split it.")
