"""Where in a user's data a row is."""

from pathlib import Path
from typing import NamedTuple


class Place(NamedTuple):
    path: Path
    number: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.path} {self.unit} {self.number}"
