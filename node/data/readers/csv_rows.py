"""A CSV or TSV file as records. Every cell is text: `007` and `NA` stay as they are."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from node.data.readers.csv_cells import Dialect, UnclosedQuoteError, split_rows
from node.data.readers.csv_header import (
    NO_DELIMITER,
    Header,
    find_known_header,
    guess_header,
    names_of,
)
from node.data.readers.examples import BadRow, Columns, RowLocation
from node.data.readers.fields import quoted_list
from node.data.readers.jsonl import Records, quoted
from node.data.readers.limits import MAX_COLUMNS
from node.data.readers.text_file import TextFile, find_damage
from protocol.errors import UserError

_MAX_LISTED = 30
_HORIZONTAL_RULE = re.compile(r"\s*[-=_]{3,}\s*")
_FORMULA_ERRORS = frozenset({"#N/A", "#REF!", "#NAME?", "#VALUE!", "#DIV/0!", "#NUM!", "#NULL!"})


def read_table(file: TextFile, columns: Columns, notes: list[str]) -> Records:
    header = find_known_header(file, columns)
    if header is None:
        _refuse_unknown_header(file, columns)
        return
    if header.title_line is not None:
        notes.append(f"The lines above the header, which is line {header.line}, were skipped.")
    if header.delimiter == NO_DELIMITER:
        notes.append("The header names one column, so each line was read whole, commas included.")
    dialect = Dialect(header.delimiter, has_quoting=not _has_literal_quotes(file, header))
    if not dialect.has_quoting:
        notes.append("The file does not quote its cells, so its quotes were kept as text.")
    yield from _records(file, header, dialect, notes)


def _records(file: TextFile, header: Header, dialect: Dialect, notes: list[str]) -> Records:
    table = _Table(RowLocation(file.path, header.line), header)
    has_formula_error = False
    for number, cells in _body(file, header, dialect):
        location = RowLocation(file.path, number)
        if isinstance(cells, BadRow):
            yield location, cells
        elif not _is_blank(cells):
            if not has_formula_error and (errors := _FORMULA_ERRORS.intersection(cells)):
                has_formula_error = True
                notes.append(
                    f"Spreadsheet errors were kept as text. The first is {quoted(min(errors))}, "
                    f"on line {number}."
                )
            yield location, table.record(location, cells)


class _Table:
    def __init__(self, location: RowLocation, header: Header) -> None:
        self._names = header.names
        if len(self._names) > MAX_COLUMNS:
            raise UserError(
                f"{location}: more than {MAX_COLUMNS:,} columns. Keep those to train on."
            )
        for name, count in Counter(self._names).items():
            if name and count > 1:
                raise UserError(
                    f"{location}: the header names the column {quoted(name)} {count} times. "
                    "Rename or remove all but one."
                )
        self._name_set = frozenset(self._names)
        self._unnamed = [index for index, name in enumerate(self._names) if not name]
        # A space after each of the header's delimiters is the file's style, and not its text.
        later_cells = header.cells[1 : len(self._names)]
        self._is_padded = bool(later_cells) and all(cell[:1] == " " for cell in later_cells)

    def record(self, location: RowLocation, cells: list[str]) -> dict[str, str] | BadRow:
        if cells == ["```"]:
            return BadRow("Markdown fence", "is a Markdown fence", "Remove the line")
        if fault := find_damage("".join(cells)) or self._find_raggedness(cells):
            return fault
        if cells[0].strip().lower() in self._name_set and (
            fault := self._find_repeated_header(location, cells)
        ):
            return fault
        if self._is_padded:
            cells = [cell.strip(" ") for cell in cells]
        record = dict(zip(self._names, cells, strict=False))
        if self._unnamed:
            del record[""]
            record |= {f"column {i + 1}": cells[i] for i in self._unnamed if cells[i].strip()}
        return record

    def _find_raggedness(self, cells: list[str]) -> BadRow | None:
        width = len(self._names)
        if len(cells) == width or (len(cells) > width and not "".join(cells[width:]).strip()):
            return None
        fix = "Quote each cell that holds a delimiter"
        if len(cells) < width:
            fix = "Add the missing cells, quote a cell that holds a line break,"
        found = "1 cell" if len(cells) == 1 else f"{len(cells)} cells"
        return BadRow("ragged row", f"has {found}, but the header has {width}", fix)

    def _find_repeated_header(self, location: RowLocation, cells: list[str]) -> BadRow | None:
        names = names_of(cells)
        if names == self._names:
            return BadRow("repeated header", "repeats the header", "Remove the line")
        if frozenset(names) == self._name_set:
            raise UserError(
                f"{location}: repeats the header with the columns in another order. "
                "Save each table as a file of its own, and give their folder."
            )
        return None


def _body(
    file: TextFile, header: Header, dialect: Dialect
) -> Iterator[tuple[int, list[str] | BadRow]]:
    return split_rows(file.path, file.lines(), dialect, skip_lines=header.last_line)


def _is_blank(cells: list[str]) -> bool:
    """Whether the row is empty, or a rule drawn across the table."""
    if len(cells) > 1 and _HORIZONTAL_RULE.fullmatch(cells[0]):
        return all(_HORIZONTAL_RULE.fullmatch(cell) for cell in cells)
    return not "".join(cells).strip()


def _has_literal_quotes(file: TextFile, header: Header) -> bool:
    """Whether a TSV file's quotes are text: every line is a whole row, and they fail as quoting.

    Spreadsheets quote a TSV file's cells and scripts do not, so only the whole file tells.
    """
    if header.delimiter != "\t":
        return False
    tabs = len(header.cells) - 1
    lines = islice(file.lines(), header.last_line, None)
    if any(line.count("\t") != tabs for line in lines if line.strip()):
        return False
    first_joined = None
    try:
        for number, cells in _body(file, header, Dialect("\t")):
            if isinstance(cells, BadRow) or (len(cells) != tabs + 1 and not _is_blank(cells)):
                return True
            if first_joined is None and any("\n" in cell for cell in cells):
                first_joined = number
    except UnclosedQuoteError:
        return True
    if first_joined is not None:
        raise UserError(
            f"{RowLocation(file.path, first_joined)}: a quote here could be text, "
            "or could open a cell "
            "that runs over the next lines. Save the file as CSV or JSONL."
        )
    return False


def _refuse_unknown_header(file: TextFile, columns: Columns) -> None:
    """Refuse the whole file, as skipping rows cannot help. Returns only if the file is blank."""
    header = guess_header(file)
    if header is None:
        # A quote that swallows the header is the only way to have text but no row.
        for number, cells in split_rows(file.path, file.lines(), Dialect(",")):
            if isinstance(cells, BadRow) or not _is_blank(cells):
                raise UserError(
                    f"{RowLocation(file.path, number)}: found no header. Add one there."
                )
        return
    location = RowLocation(file.path, header.line)
    names = [name for name in header.names if name]
    if fault := find_damage("".join(names)):
        raise UserError(f"{location}: {fault}. {fault.fix}.")
    wanted = [name for name in (columns.prompt, columns.completion, columns.text) if name]
    missing = [name for name in wanted if name.strip().lower() not in names]
    problem = f"no column {quoted(missing[0])}" if missing else "no known shape"
    shown = quoted_list(names, _MAX_LISTED)
    raise UserError(
        f"{location}: found the columns {shown}, which give {problem}. Name those to train on with "
        "--prompt-column and --completion-column, or with --text-column. If this line is data, "
        "add a header above it."
    )
