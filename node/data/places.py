"""Where in a user's data a row is."""

from pathlib import Path
from typing import NamedTuple


class Place(NamedTuple):
    """Both count from 1. A Parquet file has no lines, and a JSON array may have only one."""

    path: Path
    line: int = 0
    row: int = 0

    def __str__(self) -> str:
        if not self.line:
            return f"{self.path} row {self.row}"
        return f"{self.path} line {self.line}" + (f" (row {self.row})" if self.row else "")
