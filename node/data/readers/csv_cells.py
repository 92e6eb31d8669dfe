"""Lines of a CSV or TSV file split into cells by `csv.reader`, with its faults named by line."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from node.data.readers.examples import BadRow, RowLocation
from node.data.readers.limits import MAX_ROW_CHARS
from protocol.errors import UserError


class UnclosedQuoteError(UserError):
    """A quoted cell that does not end. It refuses the file, as the next row cannot be found."""


@dataclass(frozen=True)
class Dialect:
    """How a table separates its cells, and whether a quote opens a cell or is text."""

    delimiter: str
    has_quoting: bool = True


def split_rows(
    path: Path, lines: Iterable[str], dialect: Dialect, *, skip_lines: int = 0
) -> Iterator[tuple[int, list[str] | BadRow]]:
    """Yield each row's cells, with the number of its first line."""
    # The limit is the whole process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    padded_cell = _padded_cell(dialect.delimiter)
    row_line = skip_lines + 1

    def unclosed(how: str) -> UnclosedQuoteError:
        return UnclosedQuoteError(
            f"{RowLocation(path, row_line)}: a cell opens with a quote that {how}. "
            'Close it, and double each quote inside the cell ("").'
        )

    def unpadded_lines() -> Iterator[str]:
        number = row_chars = 0
        for number, line in islice(enumerate(lines, 1), skip_lines, None):
            # The reader takes a second line for one row only from inside a quoted cell.
            is_in_cell = number > row_line
            row_chars = row_chars + 1 + len(line) if is_in_cell else len(line)
            if row_chars > MAX_ROW_CHARS:
                raise unclosed(f"is not closed within {MAX_ROW_CHARS:,} characters")
            if dialect.has_quoting and (' "' in line or '" ' in line):
                opening = '"' if is_in_cell else ""
                line = padded_cell.sub(r"\1", opening + line).removeprefix(opening)
            yield line + "\n"
        if number >= row_line:
            raise unclosed("is never closed")

    reader = csv.reader(
        unpadded_lines(),
        delimiter=dialect.delimiter,
        quoting=csv.QUOTE_MINIMAL if dialect.has_quoting else csv.QUOTE_NONE,
        strict=True,
    )
    while True:
        row_line = skip_lines + reader.line_num + 1
        try:
            cells: list[str] | BadRow = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if (last_line := skip_lines + reader.line_num) > row_line:
                raise unclosed(
                    f"is not closed: text follows the quote on line {last_line}"
                ) from None
            cells = BadRow(
                "stray quote",
                "a cell goes on after its closing quote",
                'Quote the whole cell and double each quote inside it ("")',
            )
        yield row_line, cells


def _padded_cell(delimiter: str) -> re.Pattern[str]:
    """Match a quoted cell, as group 1, with any spaces that were typed outside its quotes.

    `csv.reader` takes those for text, and `skipinitialspace` would trim unquoted cells too.
    """
    other = f"[^{re.escape(delimiter)}]"
    return re.compile(rf'(?<!{other}) *+("(?:[^"]++|"")*+(?:"|\Z))(?: ++(?!{other}))?')
