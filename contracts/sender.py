"""Signing and sending one key's transactions, so that each is mined once. All calls block."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from eth_account import Account
from hexbytes import HexBytes
from web3 import Web3
from web3.types import BlockData, BlockIdentifier, TxParams, TxReceipt, Wei

from contracts.fees import Fees, bumped_fees, quote_fees
from contracts.rpc import (
    ChainError,
    InsufficientFundsError,
    RevertedError,
    RpcRefusedError,
    chain_errors,
    find_receipt,
    poll,
)

TRANSFER_GAS = 21_000
# State can change between estimate and inclusion: the vote that turns out to be a group's last
# also pays for the tally. Unused gas is refunded.
GAS_MARGIN = 600_000
BUMP_AFTER_BLOCKS = 3
OVERDUE_CHECK_INTERVAL_S = 1.0


@dataclass
class _PendingTransaction:
    """One nonce's transaction. Its versions differ only in their fees, and at most one is mined."""

    call: TxParams
    nonce: int
    gas: int
    fees: Fees
    sent_at_block: int
    confirmations: int = 0
    hashes: list[HexBytes] = field(default_factory=list)
    is_awaited: bool = True


class Sender:
    """The only sender of a key's transactions. Several threads may send through it at once."""

    def __init__(self, w3: Web3, private_key: bytes) -> None:
        self._w3 = w3
        self._account = Account.from_key(private_key)
        self.address = Web3.to_checksum_address(self._account.address)
        self._lock = threading.RLock()
        self._pending: dict[int, _PendingTransaction] = {}
        # An endpoint's pending count can lag behind what it has just accepted.
        self._nonce_floor = 0
        self._is_stopped = False

    def stop(self) -> None:
        """Send nothing more, in any thread, so that another sender can take the key over."""
        self._is_stopped = True

    def transaction_count(self, block: BlockIdentifier) -> int:
        with chain_errors(self._w3):
            return self._w3.eth.get_transaction_count(self.address, block)

    def next_nonce(self) -> int:
        """Return the next transaction's nonce, which holds unless another thread sends first."""
        with self._lock:
            awaited = [each.nonce + 1 for each in self._pending.values() if each.is_awaited]
            return max(self.transaction_count("pending"), self._nonce_floor, *awaited)

    def send(
        self,
        to: str | None,
        data: bytes = b"",
        value_wei: int = 0,
        confirmations: int = 0,
        keep_waiting: Callable[[ChainError], bool] = lambda _: False,
    ) -> TxReceipt:
        """Send a transaction, or deploy `data` if `to` is None, and wait until it is mined.

        A call that would revert raises RevertedError without being sent. `keep_waiting` is asked
        after each outage or long wait. If it says no, the ChainError is raised and the transaction
        may still be mined. Until that is confirmed, repeating the call waits for it again.
        """
        call: TxParams = {"from": self.address, "data": HexBytes(data), "value": Wei(value_wei)}
        if to is not None:
            call["to"] = Web3.to_checksum_address(to)
        pending = self._resume(call) or self._send_new(call, confirmations)
        try:
            receipt = self._wait_for_receipt(pending, keep_waiting)
        except ChainError:
            with self._lock:
                # If it was dropped, its nonce must be used again or all later ones stall.
                pending.is_awaited, self._nonce_floor = False, 0
            raise
        with self._lock:
            self._pending.pop(pending.nonce, None)
        if receipt["status"] != 1:
            raise RevertedError(self._revert_reason(pending, receipt))
        return receipt

    def flush_pending(self) -> int:
        """Wait out whatever an earlier run left pending, and return the key's transaction count.

        One that is stuck is replaced by an empty one: its call is unknown, and may be stale.
        """
        mined, sent = self.transaction_count("latest"), self.transaction_count("pending")
        if mined < sent:
            with self._lock, chain_errors(self._w3):
                head = self._w3.eth.get_block("latest")
                for nonce in range(mined, sent):
                    self._plan_cancellation(nonce, head)

            def all_mined() -> bool | None:
                return self._bump_overdue(sent - 1) >= sent or None

            poll(self._w3, all_mined, f"the transactions that {self.address} left pending")
        return max(mined, sent)

    def _resume(self, call: TxParams) -> _PendingTransaction | None:
        with self._lock:
            for pending in self._pending.values():
                is_same = not pending.is_awaited and pending.call == call
                if is_same and not self._is_confirmed(pending):
                    pending.is_awaited = True
                    return pending
        return None

    def _is_confirmed(self, pending: _PendingTransaction) -> bool:
        with chain_errors(self._w3):
            block = max(self._w3.eth.block_number - pending.confirmations, 0)
        return pending.nonce < self.transaction_count(block)

    def _plan_cancellation(self, nonce: int, head: BlockData) -> None:
        """Prepare an empty transaction, to be sent if the nonce is still unused when overdue."""
        empty: TxParams = {"from": self.address, "to": self.address, "value": Wei(0)}
        fees = quote_fees(self._w3, head)
        pending = _PendingTransaction(
            empty, nonce, TRANSFER_GAS, fees, head["number"], is_awaited=False
        )
        self._pending.setdefault(nonce, pending)

    def _send_new(self, call: TxParams, confirmations: int) -> _PendingTransaction:
        with chain_errors(self._w3):
            head = self._w3.eth.get_block("latest")
            gas, fees = self._gas_limit(call, head), quote_fees(self._w3, head)
        with self._lock:
            pending = _PendingTransaction(
                call, self.next_nonce(), gas, fees, head["number"], confirmations
            )
            try:
                self._broadcast(pending, fees)
            except RpcRefusedError:
                raise
            except ChainError:
                # Only the reply may have been lost, so this nonce is taken until we know.
                if not pending.hashes:
                    raise
            self._pending[pending.nonce], self._nonce_floor = pending, pending.nonce + 1
        return pending

    def _gas_limit(self, call: TxParams, head: BlockData) -> int:
        estimate = self._w3.eth.estimate_gas(call, "pending")
        if estimate == TRANSFER_GAS:
            return estimate
        # Chains with EIP-7825 refuse a transaction that asks for more than 2²⁴.
        return min(estimate * 5 // 4 + GAS_MARGIN, max(estimate, 2**24), head["gasLimit"])

    def _broadcast(self, pending: _PendingTransaction, fees: Fees) -> None:
        if self._is_stopped:
            raise ChainError("The transaction was not sent: the node is starting again.")
        with chain_errors(self._w3):
            transaction: dict[str, Any] = {**pending.call, **fees, "gas": pending.gas}
            transaction |= {"nonce": pending.nonce, "chainId": self._w3.eth.chain_id}
            signed = self._account.sign_transaction(transaction)
            if signed.hash not in pending.hashes:
                pending.hashes.append(HexBytes(signed.hash))
            self._w3.eth.send_raw_transaction(signed.raw_transaction)

    def _wait_for_receipt(
        self, pending: _PendingTransaction, keep_waiting: Callable[[ChainError], bool]
    ) -> TxReceipt:
        what = f"transaction {pending.hashes[-1].to_0x_hex()}"
        height: float = 0
        checked_at, checks_without_receipt = time.monotonic(), 0

        def new_receipt() -> TxReceipt | None:
            """Return the receipt, if there is one and the chain has grown since last time."""
            nonlocal height, checked_at, checks_without_receipt
            # The height first: a receipt from before it could be of a block since replaced.
            now = self._w3.eth.block_number if pending.confirmations else math.inf
            for transaction_hash in pending.hashes[::-1]:
                if receipt := find_receipt(self._w3, transaction_hash):
                    has_grown, height, checks_without_receipt = now > height, now, 0
                    return receipt if has_grown else None
            if time.monotonic() - checked_at >= OVERDUE_CHECK_INTERVAL_S:
                checked_at = time.monotonic()
                checks_without_receipt = (
                    checks_without_receipt + 1
                    if self._bump_overdue(pending.nonce) > pending.nonce
                    else 0
                )
                if checks_without_receipt > 10:  # An endpoint's receipts can lag behind its counts.
                    raise _NonceTakenError
            return None

        while True:
            try:
                receipt = poll(self._w3, new_receipt, what)
            except ChainError as error:
                if not keep_waiting(error):
                    raise
            except _NonceTakenError:
                raise ChainError(
                    f"Another transaction from {self.address} took this one's place. Is a second "
                    "node or a wallet using the same key?"
                ) from None
            else:
                if height >= receipt["blockNumber"] + pending.confirmations:
                    return receipt
                what = f"a block to confirm transaction {receipt['transactionHash'].to_0x_hex()}"

    def _bump_overdue(self, last_nonce: int) -> int:
        """Raise the fees of overdue transactions up to `last_nonce`. Return the mined count."""
        with self._lock:
            head, mined = self._w3.eth.get_block("latest"), self.transaction_count("latest")
            # A reorg can drop a transaction that was done with, and all later ones wait for it.
            if (
                mined < last_nonce
                and mined not in self._pending
                and mined == self.transaction_count("pending")
            ):
                self._plan_cancellation(mined, head)
            for nonce, pending in sorted(self._pending.items()):
                is_overdue = head["number"] >= pending.sent_at_block + BUMP_AFTER_BLOCKS
                if nonce < mined and not pending.is_awaited and self._is_confirmed(pending):
                    del self._pending[nonce]
                elif mined <= nonce <= last_nonce and is_overdue:
                    pending.sent_at_block = head["number"]
                    self._replace(pending, bumped_fees(pending.fees, quote_fees(self._w3, head)))
            return mined

    def _replace(self, pending: _PendingTransaction, fees: Fees) -> None:
        """Send again with these fees. A refusal means that an earlier version waits or is mined."""
        with suppress(RpcRefusedError, InsufficientFundsError):
            try:
                self._broadcast(pending, fees)
            except InsufficientFundsError:
                fees = pending.fees
                self._broadcast(pending, fees)  # The endpoint may have dropped it.
            finally:
                pending.fees = fees

    def _revert_reason(self, pending: _PendingTransaction, receipt: TxReceipt) -> str:
        """Receipts carry no reason, so replay the call on the state that its block left."""
        try:
            with chain_errors(self._w3):
                self._w3.eth.call({**pending.call, "gas": pending.gas}, receipt["blockNumber"])
        except RevertedError as error:
            return error.reason
        except (ChainError, InsufficientFundsError):
            pass
        return "out of gas" if receipt["gasUsed"] == pending.gas else ""


class _NonceTakenError(Exception):
    """A nonce used by another transaction. It is no `ChainError`, which `poll` would retry."""
