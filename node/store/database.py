"""The node's SQLite file: the chain's events, and records by tag and key."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple, TypeVar

from contracts.binding import Log
from protocol.codec import TaggedRecord, decode, encode
from protocol.errors import LocalError, PeerError

R = TypeVar("R", bound=TaggedRecord)
MAX_SYNC_POINTS = 128
_LOG_TABLES = {1: "logs", 2: "logs_v2"}  # By the version of the contracts.

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
CREATE TABLE IF NOT EXISTS logs (
    block INTEGER, position INTEGER, transaction_hash BLOB, topics BLOB, data BLOB,
    PRIMARY KEY (block, position)
);
CREATE TABLE IF NOT EXISTS logs_v2 (
    block INTEGER, position INTEGER, transaction_hash BLOB, topics BLOB, data BLOB,
    PRIMARY KEY (block, position)
);
CREATE TABLE IF NOT EXISTS anchors (block INTEGER PRIMARY KEY, hash BLOB);
CREATE TABLE IF NOT EXISTS records (kind TEXT, key TEXT, body BLOB, PRIMARY KEY (kind, key));
"""


class SyncPoint(NamedTuple):
    """A block up to which every event is stored. While the chain has it, those events are valid."""

    block: int
    hash: bytes


class Database:
    """The home's `state.sqlite`. A record is filed under its tag and a key."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._local_errors():
            path.touch(mode=0o600)
            self._connection = sqlite3.connect(path)
            self._connection.executescript(_SCHEMA)

    def close(self) -> None:
        self._connection.close()

    def add_logs(self, logs: Sequence[Log], through: SyncPoint) -> None:
        with self._local_errors(), self._connection as connection:
            for version, table in _LOG_TABLES.items():
                rows = (astuple(log)[:-1] for log in logs if log.version == version)
                connection.executemany(f"INSERT INTO {table} VALUES (?,?,?,?,?)", rows)
            connection.execute("INSERT INTO anchors VALUES (?,?)", through)
            newest = "SELECT block FROM anchors ORDER BY block DESC LIMIT ?"
            connection.execute(
                f"DELETE FROM anchors WHERE block NOT IN ({newest})", [MAX_SYNC_POINTS]
            )

    def sync_points(self) -> list[SyncPoint]:
        """List the sync points, newest first."""
        with self._local_errors():
            rows = self._connection.execute("SELECT * FROM anchors ORDER BY block DESC")
            return [SyncPoint(*row) for row in rows]

    def drop_logs_after(self, block: int) -> int:
        """Delete the logs of later blocks, and return how many there were."""
        with self._local_errors(), self._connection as connection:
            connection.execute("DELETE FROM anchors WHERE block > ?", [block])
            return sum(
                connection.execute(f"DELETE FROM {table} WHERE block > ?", [block]).rowcount
                for table in _LOG_TABLES.values()
            )

    def logs(self) -> Iterator[Log]:
        with self._local_errors():
            tables = (f"SELECT *, {version} FROM {table}" for version, table in _LOG_TABLES.items())
            for row in self._connection.execute(f"{' UNION ALL '.join(tables)} ORDER BY 1, 2"):
                yield Log(*row)

    def put(self, key: str, record: TaggedRecord) -> None:
        with self._local_errors(), self._connection:
            row = (record.TAG, key, encode(record))
            self._connection.execute("INSERT OR REPLACE INTO records VALUES (?,?,?)", row)

    def get(self, kind: type[R], key: str) -> R | None:
        return next(iter(self._select(kind, key, key, 1)), None)

    def delete(self, kind: type[TaggedRecord], keys: Sequence[str]) -> None:
        with self._local_errors(), self._connection:
            rows = [(kind.TAG, key) for key in keys]
            self._connection.executemany("DELETE FROM records WHERE kind = ? AND key = ?", rows)

    def all(self, kind: type[R], prefix: str = "", start: str = "", limit: int = -1) -> list[R]:
        """List the records whose key begins with `prefix`, in order, from `prefix + start`."""
        return self._select(kind, prefix + start, prefix + "\U0010ffff", limit)

    def _select(self, kind: type[R], first: str, last: str, limit: int) -> list[R]:
        query = "SELECT body FROM records WHERE kind = ? AND key BETWEEN ? AND ? ORDER BY key"
        with self._local_errors():
            rows = self._connection.execute(f"{query} LIMIT ?", (kind.TAG, first, last, limit))
            return [decode(body, kind) for (body,) in rows]

    @contextmanager
    def _local_errors(self) -> Iterator[None]:
        """Turn any failure into a `LocalError`.

        A record that will not decode is damage here, and must not be blamed on a peer.
        """
        try:
            yield
        except (sqlite3.Error, OSError, PeerError) as error:
            raise LocalError(f"Cannot use the database {self._path}: {error}.") from error
