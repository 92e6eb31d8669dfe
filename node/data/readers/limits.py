"""How much data a job may be given."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from protocol.errors import UserError
from protocol.task import MAX_ROWS

# A text file is held in memory while it is decoded, so this also bounds that.
MAX_DATA_BYTES = 2 * 2**30
MAX_ROW_CHARS = 1_000_000
MAX_DEPTH = 32
MAX_COLUMNS = 1000
MAX_FILES = 10_000
# Real text packs to a third, and one row repeated to a 300th. Past this it is a run of one byte.
MAX_GZIP_RATIO = 500
GZIP_RATIO_FROM_BYTES = 16 * 2**20


def require_size(data: Path | str, size_bytes: int) -> None:
    if size_bytes > MAX_DATA_BYTES:
        raise UserError(
            f"{data}: holds more than {MAX_DATA_BYTES / 2**30:g} GiB of data, which is the limit. "
            "Train on a part of it."
        )


def require_rows(data: Path | str, rows: int) -> None:
    if rows > MAX_ROWS:
        raise UserError(
            f"{data}: holds more than {MAX_ROWS:,} rows, which is the limit. Train on a part of it."
        )


def require_few_lines(data: Path, lines: Iterable[object], size_bytes: int) -> None:
    """Refuse a file of too many lines. Counting them is far quicker than tokenising them."""
    if size_bytes > MAX_ROWS * len('{"text":1}'):
        require_rows(data, sum(1 for _ in islice(lines, MAX_ROWS + 1)))
