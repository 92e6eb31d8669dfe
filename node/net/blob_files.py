"""Hashing and flushing whole files, in threads that cancellation does not wait for."""

import os
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

import trio
from blake3 import blake3

CHUNK_BYTES = 1024 * 1024

T = TypeVar("T")


async def uncached_hash(path: Path) -> bytes:
    return await _in_thread(lambda: _hash(path))


async def cached_hash(path: Path) -> bytes:
    """Hash a file, reading it only the first time or after it was replaced."""
    status = path.stat()
    version = (status.st_ino, status.st_size, status.st_mtime_ns)
    return await _in_thread(lambda: _hash_of_version(path, version))


async def flush_to_disk(path: Path) -> None:
    def flush() -> None:
        with path.open("rb") as file:
            os.fsync(file.fileno())

    await _in_thread(flush)


def _hash(path: Path) -> bytes:
    hasher = blake3()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            hasher.update(chunk)
    return hasher.digest()


@lru_cache(maxsize=1024)
def _hash_of_version(path: Path, version: tuple[int, int, int]) -> bytes:
    return _hash(path)


async def _in_thread(work: Callable[[], T]) -> T:
    # libp2p installs stubs for an older trio, which lack this argument.
    return await trio.to_thread.run_sync(work, abandon_on_cancel=True)  # type: ignore[call-arg, unused-ignore]
