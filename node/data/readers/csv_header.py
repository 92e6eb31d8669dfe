"""Finding a table's header and delimiter in its first lines."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from node.data.readers.csv_cells import Dialect, UnclosedQuoteError, split_rows
from node.data.readers.examples import Columns, RowLocation
from node.data.readers.schemas import is_header
from node.data.readers.text_file import TextFile
from protocol.errors import UserError

DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
# No decoded text holds half of a character, so the whole line is the cell.
NO_DELIMITER = "\ud800"

_SAMPLE_ROWS = 30
_DECLARED_DELIMITER = re.compile(r'\s*"?sep=([^\w"\n])"?[,;\t ]*\n', re.IGNORECASE)

_Rows = list[tuple[int, list[str]]]


@dataclass(frozen=True)
class Header:
    """A table's header row, and the delimiter that splits it."""

    line: int
    cells: list[str]
    delimiter: str
    title_line: int | None  # The first filled line above it.

    @property
    def names(self) -> list[str]:
        return names_of(self.cells)

    @property
    def last_line(self) -> int:
        return self.line + sum(cell.count("\n") for cell in self.cells)


def names_of(cells: list[str]) -> list[str]:
    """Normalise the cells as JSON keys are, and drop the blank ones at the end."""
    names = [cell.replace("\u200b", "").strip().lower() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def declares_delimiter(file: TextFile) -> bool:
    return _DECLARED_DELIMITER.match(file.head) is not None


def find_known_header(file: TextFile, columns: Columns) -> Header | None:
    """Find the first row whose names make a shape, under whichever delimiter."""
    samples = _samples(file)
    found = [
        header
        for delimiter, rows in samples.items()
        for header in _matching_headers(rows, delimiter, columns)
    ]
    if not found:
        return None
    top = min(found, key=lambda header: header.line)
    if not any(_has_a_pair(header.names, columns) for header in found if header.line == top.line):
        pairs = (header for header in found if _has_a_pair(header.names, columns))
        found = [pair for pair in pairs if _is_title(top, pair, samples[pair.delimiter])] or found
    line = min(header.line for header in found)
    first = [header for header in found if header.line == line]
    split = [header for header in first if len(header.cells) > 1]
    if len(split) > 1:
        raise _two_delimiters(file, split)
    if split:
        return split[0]
    return Header(line, first[0].cells, NO_DELIMITER, first[0].title_line)


def guess_header(file: TextFile) -> Header | None:
    """Pick the likeliest header where no names make a shape, so that an error can list them."""
    samples = _samples(file)
    grids = [grid for delimiter, rows in samples.items() if (grid := _grid(rows, delimiter))]
    if not grids:
        rows = next((rows for rows in samples.values() if rows), None)
        return Header(*rows[0], NO_DELIMITER, None) if rows else None
    best_fit = max(fit for fit, _ in grids)
    best = [header for fit, header in grids if fit == best_fit]
    if len(best) > 1:
        raise _two_delimiters(file, best)
    return best[0]


def _samples(file: TextFile) -> dict[str, _Rows]:
    """Split the first non-blank rows by each possible delimiter."""
    declared = _DECLARED_DELIMITER.match(file.head)
    skipped = declared[0].count("\n") if declared else 0
    lines = file.head.split("\n")
    samples: dict[str, _Rows] = {}
    for delimiter in [declared[1]] if declared else DELIMITERS:
        rows = samples[delimiter] = []
        nonblank = (
            (number, cells)
            for number, cells in split_rows(
                file.path, lines, Dialect(delimiter), skip_lines=skipped
            )
            if isinstance(cells, list) and "".join(cells).strip()
        )
        # The head may end inside a cell, and the wrong delimiter misplaces quotes.
        with suppress(UnclosedQuoteError):
            for row in islice(nonblank, _SAMPLE_ROWS):
                rows.append(row)
    return samples


def _has_a_pair(names: list[str], columns: Columns) -> bool:
    """Whether they make a shape without any name, such as "text", that is one by itself."""
    return is_header([name for name in names if not is_header([name], columns)], columns)


def _is_title(top: Header, pair: Header, rows: _Rows) -> bool:
    """Whether a word such as "Text" is a title over `pair`, or else `pair` is one of its rows."""
    above = [cells for number, cells in rows if number < pair.line]
    if len(above) == 1 and len(names_of(above[0])) == len(top.names) == 1:
        return True
    fits = [len(cells) == len(pair.cells) for number, cells in rows if number > pair.line]
    return len(fits) > 1 and sum(fits) > 0.8 * len(fits)


def _matching_headers(rows: _Rows, delimiter: str, columns: Columns) -> Iterator[Header]:
    for index, (number, cells) in enumerate(rows):
        names = names_of(cells)
        if not is_header(names, columns):
            continue
        # Under a row as wide as itself, a row that merely holds the word "text" is data.
        if index and not _has_a_pair(names, columns) and columns == Columns():
            above_number, above = rows[index - 1]
            is_next = above_number + "".join(above).count("\n") == number - 1
            if is_next and len(names_of(above)) >= len(names) > 1:
                continue
        yield Header(number, cells, delimiter, rows[0][0] if index else None)


def _grid(rows: _Rows, delimiter: str) -> tuple[int, Header] | None:
    """Count the rows of the commonest width, and find the first of them that is not a title."""
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    if not widths:
        return None
    width, fit = widths.most_common(1)[0]
    if 2 * fit < len(rows):
        return None
    full = [row for row in rows if len(row[1]) == width]
    number, cells = next((row for row in full if len(names_of(row[1])) > 1), full[0])
    return fit, Header(number, cells, delimiter, None)


def _two_delimiters(file: TextFile, headers: list[Header]) -> UserError:
    one, other = (DELIMITERS[header.delimiter] for header in headers[:2])
    return UserError(
        f"{RowLocation(file.path, headers[0].line)}: the delimiter is unclear, "
        f"as both {one} and {other} "
        "could separate the columns. Say which in a first line such as `sep=;`."
    )
