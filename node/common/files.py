"""Atomic writes, and files of length-prefixed records."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar

from protocol.codec import Record, decode, encode
from protocol.errors import PeerError

R = TypeVar("R", bound=Record)
LENGTH_BYTES = 8


@contextmanager
def atomic_writer(path: Path, mode: int = 0o600) -> Iterator[IO[bytes]]:
    """Write beside `path`, and move into place only once everything is on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with os.fdopen(
            os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb"
        ) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
        _sync_folder(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def remove_temporary_files(folder: Path) -> None:
    """Delete the half-written files that a kill left behind, at any depth.

    Nothing may be writing in `folder`.
    """
    for temporary in folder.rglob(".*." + "[0-9a-f]" * 8):
        temporary.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    """Flush a folder's entries to disk. Until then, a power cut can undo a move."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems cannot.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, data: bytes, mode: int = 0o600) -> None:
    with atomic_writer(path, mode) as file:
        file.write(data)


def link_or_copy(source: Path, path: Path) -> None:
    """Hard-link `source` at `path`, or failing that copy it.

    Neither may then be changed in place.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        temporary.hardlink_to(source)
    except OSError:
        with source.open("rb") as original, atomic_writer(path) as file:
            shutil.copyfileobj(original, file)
        return
    try:
        temporary.replace(path)
        _sync_folder(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def frame(record: Record) -> bytes:
    """Encode a record, with its length in front."""
    data = encode(record)
    return len(data).to_bytes(LENGTH_BYTES) + data


def read_frame(file: IO[bytes], kind: type[R], max_bytes: int) -> R:
    """Read one length-prefixed record from a peer's file, or raise `PeerError`."""
    size = int.from_bytes(file.read(LENGTH_BYTES))
    if size > max_bytes:
        raise PeerError(f"a {kind.__name__} of {size:,} bytes is over the limit of {max_bytes:,}")
    data = file.read(size)
    if size == 0 or len(data) < size:
        raise PeerError(f"the data ends before its {kind.__name__}")
    return decode(data, kind)


def user_path(text: str | Path) -> Path:
    """Expand a leading ~. Unlike `Path.expanduser`, this leaves a name such as ~train.csv alone."""
    return Path(os.path.expanduser(text))  # noqa: PTH111
