"""JSON that is not one row to a line: an array, indented objects, or an object around the rows."""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from node.data.readers.examples import BadRow, Columns, RowLocation
from node.data.readers.jsonl import Records, quoted, read_record, syntax_cause
from node.data.readers.limits import MAX_DEPTH, MAX_ROW_CHARS
from node.data.readers.schemas import is_header
from node.data.readers.text_file import TextFile
from protocol.bounded_json import bracket_depths
from protocol.errors import UserError

_NOT_SPACE = re.compile(r"[^ \t\n\ufeff\x1a]")
_LIST_OF_OBJECTS = re.compile(r"\[\s*\{")
_LONGEST_TOKEN_CHARS = len(r"\ud83d\ude00")
# Checks the syntax alone: it leaves keys as they are, and takes numbers of any length.
_DECODER = json.JSONDecoder(parse_int=str)


def read_json(file: TextFile, columns: Columns, notes: list[str]) -> Records:
    """Yield each row. A syntax error refuses the whole file, as the next row cannot be found."""
    cursor = _Cursor(file)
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
    decoded = cursor.decode(cursor.at)
    if decoded is None:
        return True
    outer, end = decoded
    if _NOT_SPACE.search(cursor.text, end):
        return False
    firsts = (value[0] for value in outer.values() if isinstance(value, list) and value)
    rows = [first for first in firsts if _may_be_row(first)]
    if any(is_header(row, columns) for row in rows):
        return True
    return bool(rows) and not is_header(outer, columns)


def _may_be_row(item: Any) -> bool:
    """Whether it is an object, but not a message or a part of one."""
    if not isinstance(item, dict):
        return False
    keys = {key.strip().lower() for key in item}
    return keys.isdisjoint(("role", "from")) and keys != {"type", "text"}


def _wrapped_rows(cursor: "_Cursor", notes: list[str]) -> Records:
    start, rows_key = cursor.location(), None
    for _ in cursor.items("{", "}"):
        if cursor.peek() != '"':
            cursor.fail("expected a key in double quotes")
        key = cursor.value()
        cursor.expect(":")
        if not _is_at_list_of_rows(cursor):
            cursor.value()
        elif rows_key is None:
            rows_key = key
            notes.append(f"The rows were taken from the list {quoted(key)}.")
            yield from _array_rows(cursor)
        else:
            raise UserError(
                f"{cursor.location()}: both {quoted(rows_key)} and {quoted(key)} hold a list of "
                "rows. Save the one to train on as a file of its own."
            )
    if rows_key is None:
        raise _too_long(start)


def _is_at_list_of_rows(cursor: "_Cursor") -> bool:
    cursor.peek()
    opening = _LIST_OF_OBJECTS.match(cursor.text, cursor.at)
    if opening is None:
        return False
    decoded = cursor.decode(opening.end() - 1)
    return decoded is None or _may_be_row(decoded[0])


class _Cursor:
    """A position in a file's text, from which values are decoded one at a time."""

    def __init__(self, file: TextFile) -> None:
        self.text = file.read()
        self.at = 0
        self._path = file.path
        self._line = 1

    def location(self, row: int = 0) -> RowLocation:
        return RowLocation(self._path, self._line, row)

    def peek(self) -> str:
        """Move to the next character that is not white space, and return it. Empty at the end."""
        found = _NOT_SPACE.search(self.text, self.at)
        self._move_to(found.start() if found else len(self.text))
        return found[0] if found else ""

    def expect(self, marks: str) -> str:
        mark = self.peek()
        if not mark or mark not in marks:
            self.fail("expected " + " or ".join(f"'{each}'" for each in marks))
        self.at += 1
        return mark

    def items(self, opening: str, closing: str) -> Iterator[None]:
        """Stop before each item of an array or object, for the caller to take it."""
        self.expect(opening)
        if self.peek() == closing:
            self.at += 1
            return
        while True:
            yield
            if self.expect("," + closing) == closing:
                return
            comma = self.location()
            if self.peek() == closing:
                raise UserError(f"{comma}: not valid JSON (a trailing comma). Remove it.")

    def record(self, row: int = 0) -> tuple[RowLocation, dict[str, Any] | BadRow]:
        self.peek()
        location, start = self.location(row), self.at
        self.value()
        return location, read_record(self.text[start : self.at])

    def value(self) -> Any:
        self.peek()
        decoded = self.decode(self.at)
        if decoded is None or decoded[1] - self.at > MAX_ROW_CHARS:
            raise _too_long(self.location())
        value, end = decoded
        self._move_to(end)
        return value

    def decode(self, start: int) -> tuple[Any, int] | None:
        """Return the value at `start` and its end, or None if it is too long. Does not move."""
        stop, is_too_deep = self._safe_stop(start)
        try:
            return _DECODER.raw_decode(self.text[:stop], start)
        except json.JSONDecodeError as error:
            # An unclosed bracket or quote also runs into a limit, and is then the cause to name.
            is_at_stop = error.pos >= stop - _LONGEST_TOKEN_CHARS or "Unterminated" in error.msg
            if not (is_at_stop and (is_too_deep or stop < len(self.text))):
                self._move_to(error.pos)
                self.fail(syntax_cause(error))
        if is_too_deep:
            self._move_to(start)
            raise UserError(
                f"{self.location()}: nested more than {MAX_DEPTH} levels deep. Flatten the row."
            )
        return None

    def fail(self, cause: str) -> NoReturn:
        if self.at == len(self.text):
            raise UserError(
                f"{self.location()}: the JSON ends before its last bracket, so the file may be "
                "cut short. Copy or save it again."
            )
        if self.text.startswith(("//", "/*", "#"), self.at):
            cause = "a comment"
        elif self.text.startswith("```", self.at):
            cause = "a Markdown fence"
        column = self.at - self.text.rfind("\n", 0, self.at)
        raise UserError(
            f"{self.location()}: not valid JSON at column {column} ({cause}). Fix the file there."
        )

    def _safe_stop(self, start: int) -> tuple[int, bool]:
        """Return how far the decoder may read, and whether it is nesting that stops it there."""
        if not self.text.startswith(("[", "{"), start):
            return len(self.text), False
        stop = min(start + MAX_ROW_CHARS, len(self.text))
        for end, depth in bracket_depths(self.text, start, stop):
            if depth == 0:
                return len(self.text), False
            if depth > MAX_DEPTH:
                return end, True
        return stop, False

    def _move_to(self, end: int) -> None:
        self._line += self.text.count("\n", self.at, end)
        self.at = end


def _too_long(location: RowLocation) -> UserError:
    return UserError(f"{location}: a row is longer than {MAX_ROW_CHARS:,} characters. Split it.")
