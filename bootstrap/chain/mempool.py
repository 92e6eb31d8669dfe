"""The pool of transactions that wait for a block."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass

from eth.abc import SignedTransactionAPI

from bootstrap.chain.errors import RpcError
from bootstrap.chain.transactions import gas_price_wei, max_cost_wei

MAX_TRANSACTIONS = 4096
MAX_BYTES = 16 * 2**20
MAX_NONCES_AHEAD = 256
LIFETIME_S = 3600


@dataclass(frozen=True)
class _Entry:
    transaction: SignedTransactionAPI
    size_bytes: int
    arrived_s: float


class Mempool:
    """Pending transactions, by sender and nonce. Not thread-safe: the chain locks it."""

    def __init__(self) -> None:
        self._by_hash: dict[bytes, _Entry] = {}  # In order of arrival.
        self._by_sender: dict[bytes, dict[int, SignedTransactionAPI]] = {}
        self._size_bytes = 0

    def get(self, transaction_hash: bytes) -> SignedTransactionAPI | None:
        entry = self._by_hash.get(transaction_hash)
        return entry.transaction if entry else None

    def next_nonce(self, sender: bytes, account_nonce: int) -> int:
        queued = self._by_sender.get(sender, {})
        nonce = account_nonce
        while nonce in queued:
            nonce += 1
        return nonce

    def add(
        self, transaction: SignedTransactionAPI, account_nonce: int, balance_wei: int, now_s: float
    ) -> None:
        """Queue a transaction, in place of any with its sender and nonce, or refuse it."""
        nonce = transaction.nonce
        if transaction.hash in self._by_hash:
            raise RpcError("already known")
        if nonce < account_nonce:
            raise RpcError(f"nonce too low: next nonce {account_nonce}, tx nonce {nonce}")
        if nonce >= account_nonce + MAX_NONCES_AHEAD:
            raise RpcError(f"nonce too high: next nonce {account_nonce}, tx nonce {nonce}")

        others = dict(self._by_sender.get(transaction.sender, {}))
        replaced = others.pop(nonce, None)
        if replaced is not None and not _outbids(transaction, replaced):
            raise RpcError("replacement transaction underpriced")
        cost_wei = sum(map(max_cost_wei, [transaction, *others.values()]))
        if cost_wei > balance_wei:
            raise RpcError(
                f"insufficient funds for gas * price + value: have {balance_wei} want {cost_wei}"
            )
        size_bytes = len(transaction.encode())
        freed_bytes = 0 if replaced is None else self._by_hash[replaced.hash].size_bytes
        if self._size_bytes + size_bytes - freed_bytes > MAX_BYTES or (
            replaced is None and len(self._by_hash) >= MAX_TRANSACTIONS
        ):
            raise RpcError("txpool is full")

        self.remove(transaction.sender, nonce)
        self._by_hash[transaction.hash] = _Entry(transaction, size_bytes, now_s)
        self._by_sender.setdefault(transaction.sender, {})[nonce] = transaction
        self._size_bytes += size_bytes

    def remove(self, sender: bytes, nonce: int) -> None:
        queued = self._by_sender.get(sender, {})
        if nonce in queued:
            self._size_bytes -= self._by_hash.pop(queued.pop(nonce).hash).size_bytes
            if not queued:
                del self._by_sender[sender]

    def expired(self, now_s: float) -> list[SignedTransactionAPI]:
        entries = self._by_hash.values()
        return [entry.transaction for entry in entries if now_s - entry.arrived_s > LIFETIME_S]

    def in_mining_order(self, base_fee_wei: int) -> list[SignedTransactionAPI]:
        """Order each sender's by nonce, and between senders by price and then by arrival."""
        arrival = {transaction_hash: rank for rank, transaction_hash in enumerate(self._by_hash)}

        def rank(transaction: SignedTransactionAPI) -> tuple[int, int]:
            return -gas_price_wei(transaction, base_fee_wei), arrival[transaction.hash]

        return list(heapq.merge(*map(_by_nonce, self._by_sender.values()), key=rank))


def _by_nonce(queued: dict[int, SignedTransactionAPI]) -> Iterator[SignedTransactionAPI]:
    return (queued[nonce] for nonce in sorted(queued))


def _outbids(new: SignedTransactionAPI, old: SignedTransactionAPI) -> bool:
    return (
        new.max_fee_per_gas * 10 >= old.max_fee_per_gas * 11
        and new.max_priority_fee_per_gas * 10 >= old.max_priority_fee_per_gas * 11
    )
