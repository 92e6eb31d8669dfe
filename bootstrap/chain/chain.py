"""The running chain: its clock, the transactions that it admits and the blocks that it mines."""

import threading
import time
from collections.abc import Callable

from eth.abc import SignedTransactionAPI
from eth.vm.forks.prague.blocks import PragueBlockHeader
from eth_typing import Address

from bootstrap.chain.errors import RpcError
from bootstrap.chain.evm import Evm, child_header, next_base_fee_wei
from bootstrap.chain.mempool import Mempool
from bootstrap.chain.store import ChainStore
from bootstrap.chain.transactions import decode_transaction

SUGGESTED_TIP_WEI = 10**6


class EmbeddedChain:
    """An EVM chain with one miner: a mempool, a clock and a store of blocks.

    It is thread-safe. Executing a block or a call holds up neither readers nor senders.
    """

    def __init__(
        self, store: ChainStore, block_time_s: int, wall_clock: Callable[[], float] = time.time
    ) -> None:
        self.store = store
        self.chain_id = store.setting("chain_id")
        self.evm = Evm(store, self.chain_id)
        self._block_time_s = block_time_s
        self._wall_clock = wall_clock
        self._time_offset_s = store.setting("time_offset_s")
        self._mining_lock = threading.RLock()
        # Held while the head changes too, so that an account and its queue always agree.
        self._mempool_lock = threading.RLock()
        self._mempool = Mempool()
        for raw in store.pending():
            transaction = decode_transaction(raw, self.chain_id)
            try:
                self._queue(transaction)
            except RpcError:
                store.forget_pending(transaction)

    def next_header(self) -> PragueBlockHeader:
        """Return the header of an empty block on the head, as if it were mined now."""
        head = self.store.head
        return child_header(head, max(int(self._now_s()), head.timestamp + 1))

    def next_base_fee_wei(self) -> int:
        return next_base_fee_wei(self.store.head)

    def pending_nonce(self, address: Address) -> int:
        with self._mempool_lock:
            nonce = self.evm.accounts(self.store.head).get_nonce(address)
            return self._mempool.next_nonce(address, nonce)

    def pending_transaction(self, transaction_hash: bytes) -> SignedTransactionAPI | None:
        with self._mempool_lock:
            return self._mempool.get(transaction_hash)

    def submit(self, raw: bytes) -> bytes:
        """Admit a signed transaction, durably, and return its hash."""
        transaction = decode_transaction(raw, self.chain_id)
        base_fee_wei = self.next_base_fee_wei()
        if transaction.max_fee_per_gas < base_fee_wei:
            raise RpcError(
                "max fee per gas less than block base fee: "
                f"maxFeePerGas: {transaction.max_fee_per_gas}, baseFee: {base_fee_wei}"
            )
        with self._mempool_lock:
            self._queue(transaction)
            try:
                self.store.save_pending(transaction)
            except Exception:  # Its sender is told that it failed, so it must not be mined.
                self._mempool.remove(transaction.sender, transaction.nonce)
                raise
        return transaction.hash

    def mine_if_due(self) -> float:
        """Mine a block if the interval has passed. Return the seconds to wait before retrying."""
        with self._mining_lock:
            if self._until_due_s() <= 0:
                self.mine()
            return min(max(self._until_due_s(), 0), 1)

    def mine(self, timestamp: int | None = None) -> None:
        """Mine a block now. If its time is still to come, the clock moves on to it."""
        with self._mining_lock:
            header = self.next_header()
            if timestamp is not None:
                if timestamp <= self.store.head.timestamp:
                    raise RpcError("timestamp is not after the previous block's")
                header = child_header(self.store.head, timestamp)
            if (ahead_s := header.timestamp - int(self._now_s())) > 0:
                self.increase_time(ahead_s)

            with self._mempool_lock:
                candidates = self._mempool.in_mining_order(self.next_base_fee_wei())
            block, dropped = self.evm.fill_block(header, candidates)
            with self._mempool_lock:
                done_with = [result.transaction for result in block.results]
                done_with += dropped + self._mempool.expired(self._wall_clock())
                self.store.append(block, done_with)
                for transaction in done_with:
                    self._mempool.remove(transaction.sender, transaction.nonce)

    def increase_time(self, seconds: int) -> int:
        """Move the clock forward for good. Return how far it now is ahead of the wall clock."""
        with self._mining_lock:
            self.store.save_setting("time_offset_s", self._time_offset_s + seconds)
            self._time_offset_s += seconds
            return self._time_offset_s

    def _queue(self, transaction: SignedTransactionAPI) -> None:
        accounts = self.evm.accounts(self.store.head)
        nonce = accounts.get_nonce(transaction.sender)
        balance_wei = accounts.get_balance(transaction.sender)
        self._mempool.add(transaction, nonce, balance_wei, self._wall_clock())

    def _now_s(self) -> float:
        return self._wall_clock() + self._time_offset_s

    def _until_due_s(self) -> float:
        return self.store.head.timestamp + self._block_time_s - self._now_s()
