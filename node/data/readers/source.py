"""Opening a data file, plain or gzip, within the limit on size."""

import gzip
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from node.data.readers import limits
from protocol.errors import UserError

GZIP_MAGIC = b"\x1f\x8b"

_HEAD_BYTES = 2**16
_CHUNK_BYTES = 2**20


class Source:
    """A file's bytes, unpacked if it is gzip. Use it under `reporting_read_errors`.

    A gzip file is checked to its end before any row is read.
    """

    def __init__(self, path: Path) -> None:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise UserError(f"{path}: this is a pipe or a device. Save the data to a file first.")
        limits.require_size(path, status.st_size)
        self.path = path
        with path.open("rb") as file:
            self.is_gzip = file.read(len(GZIP_MAGIC)) == GZIP_MAGIC
        self.size_bytes = self._unpacked_bytes() if self.is_gzip else status.st_size
        with self.open() as stream:
            self.head = stream.read(_HEAD_BYTES)

    def open(self) -> BinaryIO:
        return cast(BinaryIO, gzip.open(self.path)) if self.is_gzip else self.path.open("rb")

    def chunks(self) -> Iterator[bytes]:
        with self.open() as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk

    def _unpacked_bytes(self) -> int:
        size_bytes = 0
        with self.path.open("rb") as packed, gzip.open(packed) as file:
            while chunk := file.read(_CHUNK_BYTES):
                size_bytes += len(chunk)
                limits.require_size(self.path, size_bytes)
                most_bytes = limits.MAX_GZIP_RATIO * packed.tell()
                if size_bytes > max(most_bytes, limits.GZIP_RATIO_FROM_BYTES):
                    raise UserError(
                        f"{self.path}: unpacks to more than {limits.MAX_GZIP_RATIO} times its "
                        "size, which is the limit. If it really holds rows, unpack it first."
                    )
        return size_bytes


def suffix_of(path: Path) -> str:
    """Return the suffix that tells the format: `.csv` for `A.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def reporting_read_errors(path: Path) -> Iterator[None]:
    """Turn a failure to read `path` into a `UserError`."""
    try:
        yield
    except FileNotFoundError as error:
        raise UserError(f"{path}: no such file. Check the path.") from error
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise UserError(
            f"{path}: the gzip file is damaged or cut short. Copy or download it again."
        ) from error
    except MemoryError as error:
        raise UserError(
            f"{path}: too large for this machine's memory. Split it into a folder of smaller files."
        ) from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: changed while it was being read. Try again.") from error
    except OSError as error:
        raise UserError(
            f"{path}: cannot be read ({error.strerror}). Check the path and its permissions."
        ) from error
