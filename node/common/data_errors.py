"""The error for a fault in a user's data file, which says which file it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from protocol.errors import UserError


class DataFileError(UserError):
    """A file of rows cannot be used. A job reads two, for training and evaluation."""

    def __init__(self, message: str, path: Path) -> None:
        super().__init__(message)
        self.path = path


@contextmanager
def blamed_on(path: Path) -> Iterator[None]:
    """Raise any user's error from within as a fault of the file at `path`."""
    try:
        yield
    except UserError as error:
        raise DataFileError(str(error), path) from error
