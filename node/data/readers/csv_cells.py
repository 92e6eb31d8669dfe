"""Lines of a CSV or TSV file split into cells.

The `csv` module either guesses at a stray quote or stops with no line, fails on a space beside a
quote, and has one limit on a cell's size for the whole process.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from node.data.readers.examples import BadRow, RowLocation
from node.data.readers.limits import MAX_ROW_CHARS
from protocol.errors import UserError

Lines = Iterator[tuple[int, str]]

_OPENING_QUOTE = re.compile(r' *"')
_TO_CLOSING_QUOTE = re.compile(r'((?:[^"]++|"")*+)" *')


class UnclosedQuoteError(UserError):
    """Refuses the whole file: past it, nobody can tell where a row starts."""


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    has_quoting: bool = True


def split_rows(
    path: Path, lines: Lines, dialect: Dialect
) -> Iterator[tuple[int, list[str] | BadRow]]:
    """Each row's cells, with the number of its first line."""
    for number, line in lines:
        if not dialect.has_quoting or '"' not in line:
            yield number, line.split(dialect.delimiter)
        else:
            yield number, _split_quoted(RowLocation(path, number), line, lines, dialect.delimiter)


def _split_quoted(place: RowLocation, line: str, rest: Lines, delimiter: str) -> list[str] | BadRow:
    cells: list[str] = []
    at, number, row_chars = 0, place.line, len(line)
    while at <= len(line):
        opening = _OPENING_QUOTE.match(line, at)
        if opening is None:
            end = line.find(delimiter, at)
            end = len(line) if end < 0 else end
            cells.append(line[at:end])
            at = end + 1
            continue
        opened, parts, at = place._replace(line=number), [], opening.end()
        while (closing := _TO_CLOSING_QUOTE.match(line, at)) is None:
            parts.append(line[at:])
            if (following := next(rest, None)) is None:
                raise _unclosed(opened, "is never closed")
            (number, line), at = following, 0
            row_chars += len(line) + 1
            if row_chars > MAX_ROW_CHARS:
                raise _unclosed(opened, f"is not closed within {MAX_ROW_CHARS:,} characters")
        at = closing.end()
        if at < len(line) and line[at] != delimiter:
            if number > place.line:
                raise _unclosed(opened, f"is not closed: text follows the quote on line {number}")
            return BadRow(
                "stray quote",
                f"cell {len(cells) + 1} goes on after its closing quote",
                'Quote the whole cell and double each quote inside it ("")',
            )
        cells.append("\n".join([*parts, closing[1]]).replace('""', '"'))
        at += 1
    return cells


def _unclosed(place: RowLocation, how: str) -> UnclosedQuoteError:
    return UnclosedQuoteError(
        f"{place}: a cell opens with a quote that {how}. "
        'Close it, and double each quote inside the cell ("").'
    )
