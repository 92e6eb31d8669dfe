"""The operating system as a simulated node sees it: seeded entropy, virtual time, a fallible disk.

Code that runs outside any node's process gets the real thing.
"""

import os
import random
import shutil
import sqlite3
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import trio

from node.chain import reader
from node.common.memory import Memory
from node.peer import capacity
from node.store import replay_key
from node.worker.compute import micro_batching
from tests.simulation import threads
from tests.simulation.process import current_process, wall_time

_DISK_BYTES = 10**12
_MEMORY = Memory(16 * 10**9, 16 * 10**9)
_CORE_FLOPS = 5e10


@contextmanager
def simulated_system(seed):
    stand_ins = [
        (os, "urandom", _urandom),
        (random, "_urandom", _urandom),  # Behind `secrets`, and so behind numpy's own seeds.
        (time, "time", lambda _process, _real: wall_time()),
        (time, "monotonic", lambda _process, _real: trio.current_time()),
        (time, "sleep", lambda _process, _real, seconds: threads.sleep(seconds)),
        (
            os,
            "fsync",
            lambda _process, _real, _file: None,
        ),  # A kill loses nothing that was written.
        (os, "replace", _replace),
        (os, "mkdir", _mkdir),
        (shutil, "disk_usage", _disk_usage),
        (sqlite3, "connect", lambda _process, real, path: real(path, factory=_Connection)),
        (reader, "connect", lambda process, _real, _url: process.machine.endpoint),
    ]
    random.seed(seed)
    with ExitStack() as stack:
        for module, name, stand_in in stand_ins:
            stack.enter_context(patch.object(module, name, _in_a_process(module, name, stand_in)))
        stack.enter_context(patch.object(trio.to_thread, "run_sync", threads.run_in_thread))
        stack.enter_context(patch.object(capacity, "core_flops", lambda: _CORE_FLOPS))
        stack.enter_context(patch.object(replay_key, "MEMORY_MIB", 1))  # Saves 1 s a job.
        for module in (capacity, micro_batching):
            stack.enter_context(patch.object(module, "find_memory", lambda: _MEMORY))
        # The hooks that trio keeps for Hypothesis: tasks that are ready run in a seeded order.
        scheduler = {"_ALLOW_DETERMINISTIC_SCHEDULING": True, "_r": random.Random(seed)}
        stack.enter_context(patch.multiple(trio._core._run, **scheduler))
        yield


def _in_a_process(module, name, stand_in):
    real = getattr(module, name)

    def call(*arguments, **options):
        if process := current_process.get():
            return stand_in(process, real, *arguments, **options)
        return real(*arguments, **options)

    return call


def _urandom(process, _real, size):
    return process.entropy.randbytes(size)


def _replace(process, real, draft, path):
    """Every file but the training log is written aside, and then moved into place."""
    with process.effect("file", Path(path).name[:24], on_disk=True):
        real(draft, path)


def _mkdir(process, real, path, *mode):
    if not Path(path).exists():
        process.require_room()
    real(path, *mode)


def _disk_usage(process, _real, _path):
    free = 0 if process.machine.is_disk_full else _DISK_BYTES
    return SimpleNamespace(total=_DISK_BYTES, used=_DISK_BYTES - free, free=free)


class _Connection(sqlite3.Connection):
    """Each commit that changes a row is an effect."""

    def executescript(self, script):
        super().executescript(script)
        super().execute("PRAGMA synchronous = OFF")

    def __enter__(self):
        self._changes_before, self._subject = self.total_changes, "events"
        return super().__enter__()

    def execute(self, statement, row=()):
        if "records" in statement and row:
            self._subject = row[0]
        return super().execute(statement, row)

    def __exit__(self, kind, *details):
        if kind is not None or self.total_changes == self._changes_before:
            return super().__exit__(kind, *details)
        try:
            with current_process.get().effect("database", self._subject, on_disk=True):
                self.commit()
        except OSError:
            raise sqlite3.OperationalError("database or disk is full") from None
        finally:
            self.rollback()
        return False
