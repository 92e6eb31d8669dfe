"""The chain's SQLite database."""

import json
import sqlite3
import threading
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import rlp
from eth.abc import SignedTransactionAPI
from eth.vm.forks.prague.blocks import PragueBlockHeader
from eth_typing import Hash32

from bootstrap.chain.blocks import ExecutedBlock, Json, header_json, mined_json, to_hex
from bootstrap.chain.errors import LimitExceededError
from protocol.errors import UserError

FORMAT_VERSION = 1
MAX_LOGS = 10_000
MAX_LOG_BYTES = 16 * 2**20

_SCHEMA = f"""
BEGIN;
CREATE TABLE settings (name TEXT PRIMARY KEY, value INTEGER NOT NULL);
CREATE TABLE state (hash BLOB PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE blocks (
    number INTEGER PRIMARY KEY, hash BLOB NOT NULL UNIQUE,
    size INTEGER NOT NULL, header BLOB NOT NULL
);
CREATE TABLE transactions (
    block INTEGER NOT NULL, position INTEGER NOT NULL, hash BLOB NOT NULL UNIQUE,
    json TEXT NOT NULL, receipt TEXT NOT NULL, PRIMARY KEY (block, position)
);
CREATE TABLE logs (
    block INTEGER NOT NULL, position INTEGER NOT NULL, address TEXT NOT NULL,
    topic0 TEXT, topic1 TEXT, topic2 TEXT, topic3 TEXT,
    json TEXT NOT NULL, PRIMARY KEY (block, position)
);
CREATE INDEX logs_by_address ON logs (address, block);
CREATE INDEX logs_by_topic0 ON logs (topic0, block);
CREATE INDEX logs_by_topic1 ON logs (topic1, block);
CREATE TABLE pending (
    sender BLOB NOT NULL, nonce INTEGER NOT NULL, raw BLOB NOT NULL, PRIMARY KEY (sender, nonce)
);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class ChainStore:
    """Stored blocks, receipts, logs, state and pending transactions.

    It is thread-safe. Each block is one SQLite transaction, so a kill leaves none half written.
    """

    def __init__(self, path: Path) -> None:
        self._lock = threading.RLock()
        self._db = sqlite3.connect(path, check_same_thread=False)
        version = self._value("PRAGMA user_version")
        if version not in (0, FORMAT_VERSION):
            raise UserError(
                f"{path} has format {version}, and this peertune reads format {FORMAT_VERSION}. "
                "Run the peertune that made it, or choose a new folder."
            )
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = NORMAL")
        if version == 0:
            self._db.executescript(_SCHEMA)
        self._head = self._read_header(self._value("SELECT max(number) FROM blocks"))

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def setting(self, name: str) -> int:
        return int(self._value("SELECT value FROM settings WHERE name = ?", name) or 0)

    def save_setting(self, name: str, value: int) -> None:
        with self._lock, self._db:
            self._db.execute("REPLACE INTO settings VALUES (?, ?)", (name, value))

    def save_pending(self, transaction: SignedTransactionAPI) -> None:
        row = (transaction.sender, transaction.nonce, transaction.encode())
        with self._lock, self._db:
            self._db.execute("REPLACE INTO pending VALUES (?, ?, ?)", row)

    def forget_pending(self, transaction: SignedTransactionAPI) -> None:
        with self._lock, self._db:
            self._delete_pending([transaction])

    def pending(self) -> list[bytes]:
        return self._column("SELECT raw FROM pending ORDER BY rowid")

    def append(self, block: ExecutedBlock, done_with: Iterable[SignedTransactionAPI] = ()) -> None:
        """Make `block` the head, and forget the pending transactions that it mined or dropped."""
        header, number = block.header, block.header.block_number
        # Most of an empty block's header is zeros, and there is one every second.
        packed_header = zlib.compress(rlp.encode(header))
        transactions, logs = [], list[tuple[object, ...]]()
        for index, (transaction, receipt) in enumerate(mined_json(block)):
            key = block.results[index].transaction.hash
            transactions.append((number, index, key, json.dumps(transaction), json.dumps(receipt)))
            for log in receipt["logs"]:
                topics = [*log["topics"], None, None, None, None][:4]
                logs.append((number, len(logs), log["address"], *topics, json.dumps(log)))

        with self._lock:
            with self._db as db:
                db.executemany("INSERT OR IGNORE INTO state VALUES (?, ?)", block.new_state.items())
                db.execute(
                    "INSERT INTO blocks VALUES (?, ?, ?, ?)",
                    (number, header.hash, block.size_bytes, packed_header),
                )
                db.executemany("INSERT INTO transactions VALUES (?, ?, ?, ?, ?)", transactions)
                db.executemany("INSERT INTO logs VALUES (?, ?, ?, ?, ?, ?, ?, ?)", logs)
                self._delete_pending(done_with)
            self._head = header

    @property
    def is_empty(self) -> bool:
        return self._head is None

    @property
    def head(self) -> PragueBlockHeader:
        # Locked, so that whoever has seen a receipt also sees its block as the head.
        with self._lock:
            if self._head is None:
                raise LookupError("the chain has no genesis block yet")
            return self._head

    def header(self, number: int) -> PragueBlockHeader | None:
        head = self.head
        if number > head.block_number:
            return None
        return head if number == head.block_number else self._read_header(number)

    def number_of(self, block_hash: bytes) -> int | None:
        number: int | None = self._value("SELECT number FROM blocks WHERE hash = ?", block_hash)
        return number

    def hashes_before(self, number: int) -> list[Hash32]:
        """Return the hashes that BLOCKHASH can see from block `number`, newest first."""
        query = "SELECT hash FROM blocks WHERE number < ? ORDER BY number DESC LIMIT 256"
        return self._column(query, number)

    def state(self, node_hash: bytes) -> bytes | None:
        value: bytes | None = self._value("SELECT value FROM state WHERE hash = ?", node_hash)
        return value

    def block(self, number: int, *, full_transactions: bool) -> Json | None:
        header = self.header(number)
        if header is None:
            return None
        column = "json" if full_transactions else "hash"
        rows = self._column(
            f"SELECT {column} FROM transactions WHERE block = ? ORDER BY position", number
        )
        transactions = [json.loads(row) if full_transactions else to_hex(row) for row in rows]
        size_bytes = self._value("SELECT size FROM blocks WHERE number = ?", number)
        return header_json(header, size_bytes) | {"transactions": transactions}

    def transaction(self, transaction_hash: bytes) -> Json | None:
        return self._json("SELECT json FROM transactions WHERE hash = ?", transaction_hash)

    def receipt(self, transaction_hash: bytes) -> Json | None:
        return self._json("SELECT receipt FROM transactions WHERE hash = ?", transaction_hash)

    def logs(
        self, first: int, last: int, addresses: Sequence[bytes], topics: Sequence[Sequence[bytes]]
    ) -> list[Json]:
        """Find logs in a range of blocks. An empty list of addresses or topics matches any."""
        conditions = ["block BETWEEN ? AND ?"]
        values: list[object] = [first, last]
        wanted = {"address": addresses} | {f"topic{i}": any_of for i, any_of in enumerate(topics)}
        for column, any_of in wanted.items():
            marks = ",".join("?" * len(any_of))
            conditions.append(f"{column} IN ({marks})" if any_of else f"{column} IS NOT NULL")
            values += map(to_hex, any_of)
        query = f"SELECT json FROM logs WHERE {' AND '.join(conditions)} ORDER BY block, position"
        rows, size_bytes = list[str](), 0
        with self._lock:
            for (row,) in self._db.execute(query, values):
                rows.append(row)
                size_bytes += len(row)
                if len(rows) > MAX_LOGS or size_bytes > MAX_LOG_BYTES:
                    raise LimitExceededError(
                        f"query returned more than {MAX_LOGS} results or {MAX_LOG_BYTES} bytes"
                    )
        return [json.loads(row) for row in rows]

    def _delete_pending(self, transactions: Iterable[SignedTransactionAPI]) -> None:
        keys = [(transaction.sender, transaction.nonce) for transaction in transactions]
        self._db.executemany("DELETE FROM pending WHERE sender = ? AND nonce = ?", keys)

    def _read_header(self, number: int | None) -> PragueBlockHeader | None:
        packed = self._value("SELECT header FROM blocks WHERE number = ?", number)
        if packed is None:
            return None
        header: PragueBlockHeader = rlp.decode(zlib.decompress(packed), sedes=PragueBlockHeader)
        return header

    def _column(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            return [row[0] for row in self._db.execute(query, values)]

    def _value(self, query: str, *values: object) -> Any:
        return next(iter(self._column(query, *values)), None)

    def _json(self, query: str, *values: object) -> Json | None:
        text = self._value(query, *values)
        return None if text is None else dict(json.loads(text))
