"""From a user's file or folder to examples. Needs no tokenizer."""

from collections.abc import Iterator
from pathlib import Path

from node.common.data_errors import DataFileError, blamed_on
from node.data.readers import detect, limits, schemas
from node.data.readers.csv_rows import read_table
from node.data.readers.examples import BadRow, Columns, Example, Text
from node.data.readers.examples import RowLocation as RowLocation
from node.data.readers.folders import list_data_files
from node.data.readers.json_stream import read_json
from node.data.readers.jsonl import Records, read_jsonl
from node.data.readers.passages import Passage
from node.data.readers.source import Source, reporting_read_errors
from node.data.readers.text_file import TextFile, find_damage
from protocol.errors import UserError

Rows = Iterator[tuple[RowLocation, Example | BadRow]]

_AUTO_COLUMNS = Columns()


def check_readable(
    path: Path, *, skip_bad_rows: bool = False, columns: Columns = _AUTO_COLUMNS
) -> None:
    """Fail early, before a model is fetched, if the file or its first row cannot be used."""
    first_fault = None
    for location, row in DataFile(path, columns).rows():
        if not isinstance(row, BadRow):
            return
        if not (skip_bad_rows and row.can_skip):
            raise row.at(location)
        first_fault = first_fault or (location, row)
    raise no_usable_rows(path, first_fault)


def no_usable_rows(path: Path, first_fault: tuple[RowLocation, BadRow] | None) -> UserError:
    if first_fault is None:
        what = "the folder's files are" if path.is_dir() else "the file is"
        message = f"{path}: {what} empty, or only a header. Add the rows to train on."
        return DataFileError(message, path)
    location, fault = first_fault
    fix = fault.fix.rstrip(",")
    return DataFileError(
        f"{path}: no row can be used. The first is {location}: {fault}. {fix}.", path
    )


class DataFile:
    """A file, or a folder of files. Its shape and notes fill in as the rows are read."""

    def __init__(self, path: Path, columns: Columns = _AUTO_COLUMNS) -> None:
        self.path = path
        self._columns = columns
        self._shapes = schemas.ShapeReader(columns)
        self._folder_notes: list[str] = []
        # For each note, the first file that it is about, and how many it is about.
        self._file_notes: dict[str, tuple[Path, int]] = {}
        self._first_of_kind: dict[bool, Path] = {}  # By whether it is plain text.
        with blamed_on(self.path), reporting_read_errors(path):
            self._paths = list_data_files(path, self._folder_notes) if path.is_dir() else [path]

    @property
    def shape(self) -> str:
        return detect.PLAIN_TEXT if True in self._first_of_kind else self._shapes.shape

    @property
    def notes(self) -> list[str]:
        notes = list(self._folder_notes)
        for note, (path, count) in self._file_notes.items():
            others = f" and {count - 1:,} more" if count > 1 else ""
            is_whole = path == self.path
            notes.append(note if is_whole else f"{path.relative_to(self.path)}{others}: {note}")
        return notes + self._shapes.notes

    def rows(self) -> Rows:
        """Yield each row, or what is wrong with it, with its location."""
        self._file_notes.clear()
        count = size_bytes = 0
        for path in self._paths:
            notes: list[str] = []
            with blamed_on(self.path), reporting_read_errors(path):
                source = Source(path)
                size_bytes += source.size_bytes
                limits.require_size(self.path, size_bytes)
                for row in self._rows_of(source, notes):
                    count += 1
                    limits.require_rows(self.path, count)
                    if notes:
                        self._collect_notes(path, notes)
                    yield row
            self._collect_notes(path, notes)

    def _collect_notes(self, path: Path, notes: list[str]) -> None:
        for note in notes:
            first, count = self._file_notes.get(note, (path, 0))
            self._file_notes[note] = first, count + 1
        notes.clear()

    def _rows_of(self, source: Source, notes: list[str]) -> Rows:
        if not source.size_bytes:
            return iter(())
        format_name = detect.format_by_magic(source.head)
        if format_name is None:
            file = TextFile(source)
            format_name = detect.detect_format(file, self._columns)
            notes += file.notes
        match format_name:
            case detect.JSONL:
                limits.require_few_lines(self.path, file.nonblank_lines(), source.size_bytes)
                return self._examples(read_jsonl(file))
            case detect.JSON:
                return self._examples(read_json(file, self._columns, notes))
            case detect.TABLE:
                return self._examples(read_table(file, self._columns, notes))
            case detect.PARQUET:
                from node.data.readers.parquet import read_parquet  # pyarrow is slow to import.

                return self._examples(read_parquet(source))
            case detect.PLAIN_TEXT:
                return self._passages(file)
        raise UserError(
            f"{source.path}: this looks like {format_name}, which is not supported. "
            "Save it as JSONL, JSON, CSV, TSV, Parquet or plain text."
        )

    def _examples(self, records: Records) -> Rows:
        for location, record in records:
            self._require_one_kind(location.path, is_plain_text=False)
            try:
                row = record if isinstance(record, BadRow) else self._shapes.example(record)
            except BadRow as fault:
                row = fault
            yield location, row

    def _passages(self, file: TextFile) -> Rows:
        passage = Passage()
        for number, line in file.nonblank_lines():
            self._require_one_kind(file.path, is_plain_text=True)
            if (fault := find_damage(line)) is not None:
                yield RowLocation(file.path, number), fault
                continue
            passage.add(number, line)
            if passage.is_complete:
                yield RowLocation(file.path, passage.first_line), Text(passage.text)
                passage = Passage()
        if passage.text:
            yield RowLocation(file.path, passage.first_line), Text(passage.text)

    def _require_one_kind(self, path: Path, *, is_plain_text: bool) -> None:
        """Refuse plain text beside files of rows: it is more likely someone's notes than data."""
        if is_plain_text in self._first_of_kind:
            return
        if is_plain_text and (self._columns.prompt or self._columns.completion):
            raise UserError(
                f"{path}: this reads as plain text, with no header that has the columns named. "
                "Check --prompt-column and --completion-column, or leave them out."
            )
        if other := self._first_of_kind.get(not is_plain_text):
            text, rows = (path, other) if is_plain_text else (other, path)
            raise UserError(
                f"{self.path}: {text.name} is plain text, but {rows.name} has rows with columns. "
                "Move one kind out of the folder, or give one file."
            )
        self._first_of_kind[is_plain_text] = path
