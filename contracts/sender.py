"""Getting a key's transactions mined, each exactly once. Everything here blocks."""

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

from contracts.fees import Fees, quote_fees, raised_fees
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
RAISE_AFTER_BLOCKS = 3
LOOK_EVERY_S = 1.0


@dataclass
class _Flight:
    """One nonce's transaction. Its versions differ only in their fees, and at most one is mined."""

    call: TxParams
    nonce: int
    gas: int
    fees: Fees
    offered_at_block: int
    confirmations: int = 0
    hashes: list[HexBytes] = field(default_factory=list)
    is_awaited: bool = True


class Sender:
    """The one sender of a key. Several threads may have transactions in flight through it."""

    def __init__(self, w3: Web3, private_key: bytes) -> None:
        self._w3 = w3
        self._account = Account.from_key(private_key)
        self.address = Web3.to_checksum_address(self._account.address)
        self._lock = threading.RLock()
        self._flights: dict[int, _Flight] = {}
        # An endpoint's pending count can lag behind what it has just accepted.
        self._nonce_floor = 0
        self._is_retired = False

    def retire(self) -> None:
        """Offer nothing more, in any thread: another sender takes the key over."""
        self._is_retired = True

    def count(self, block: BlockIdentifier) -> int:
        with chain_errors(self._w3):
            return self._w3.eth.get_transaction_count(self.address, block)

    def next_nonce(self) -> int:
        """The nonce that the next transaction gets, unless another thread sends first."""
        with self._lock:
            awaited = [each.nonce + 1 for each in self._flights.values() if each.is_awaited]
            return max(self.count("pending"), self._nonce_floor, *awaited)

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
        flight = self._resume(call) or self._launch(call, confirmations)
        try:
            receipt = self._await(flight, keep_waiting)
        except ChainError:
            with self._lock:
                # If it was dropped, its nonce must be used again or all later ones stall.
                flight.is_awaited, self._nonce_floor = False, 0
            raise
        with self._lock:
            self._flights.pop(flight.nonce, None)
        if receipt["status"] != 1:
            raise RevertedError(self._revert_reason(flight, receipt))
        return receipt

    def settle(self) -> int:
        """Wait out whatever an earlier run left pending, and return the key's transaction count.

        One that is stuck is replaced by an empty one: its call is unknown, and may be stale.
        """
        mined, sent = self.count("latest"), self.count("pending")
        if mined < sent:
            with self._lock, chain_errors(self._w3):
                head = self._w3.eth.get_block("latest")
                for nonce in range(mined, sent):
                    self._plan_empty(nonce, head)

            def all_mined() -> bool | None:
                return self._press(sent - 1) >= sent or None

            poll(self._w3, all_mined, f"the transactions that {self.address} left pending")
        return max(mined, sent)

    def _resume(self, call: TxParams) -> _Flight | None:
        with self._lock:
            for flight in self._flights.values():
                is_same = not flight.is_awaited and flight.call == call
                if is_same and not self._is_confirmed(flight):
                    flight.is_awaited = True
                    return flight
        return None

    def _is_confirmed(self, flight: _Flight) -> bool:
        with chain_errors(self._w3):
            block = max(self._w3.eth.block_number - flight.confirmations, 0)
        return flight.nonce < self.count(block)

    def _plan_empty(self, nonce: int, head: BlockData) -> None:
        """It is offered only if nothing else has used the nonce by the time it is overdue."""
        nothing: TxParams = {"from": self.address, "to": self.address, "value": Wei(0)}
        fees = quote_fees(self._w3, head)
        flight = _Flight(nothing, nonce, TRANSFER_GAS, fees, head["number"], is_awaited=False)
        self._flights.setdefault(nonce, flight)

    def _launch(self, call: TxParams, confirmations: int) -> _Flight:
        with chain_errors(self._w3):
            head = self._w3.eth.get_block("latest")
            gas, fees = self._gas_limit(call, head), quote_fees(self._w3, head)
        with self._lock:
            flight = _Flight(call, self.next_nonce(), gas, fees, head["number"], confirmations)
            try:
                self._offer(flight, fees)
            except RpcRefusedError:
                raise
            except ChainError:
                # Only the reply may have been lost, so this nonce is taken until we know.
                if not flight.hashes:
                    raise
            self._flights[flight.nonce], self._nonce_floor = flight, flight.nonce + 1
        return flight

    def _gas_limit(self, call: TxParams, head: BlockData) -> int:
        estimate = self._w3.eth.estimate_gas(call, "pending")
        if estimate == TRANSFER_GAS:
            return estimate
        return min(estimate * 5 // 4 + GAS_MARGIN, head["gasLimit"])

    def _offer(self, flight: _Flight, fees: Fees) -> None:
        if self._is_retired:
            raise ChainError("The transaction was not sent: the node is starting again.")
        with chain_errors(self._w3):
            transaction: dict[str, Any] = {**flight.call, **fees, "gas": flight.gas}
            transaction |= {"nonce": flight.nonce, "chainId": self._w3.eth.chain_id}
            signed = self._account.sign_transaction(transaction)
            if signed.hash not in flight.hashes:
                flight.hashes.append(HexBytes(signed.hash))
            self._w3.eth.send_raw_transaction(signed.raw_transaction)

    def _await(self, flight: _Flight, keep_waiting: Callable[[ChainError], bool]) -> TxReceipt:
        what = f"transaction {flight.hashes[-1].to_0x_hex()}"
        height: float = 0
        looked_at, passed_over = time.monotonic(), 0

        def progress() -> TxReceipt | None:
            """The receipt, when there is one and the chain has grown since it was last given."""
            nonlocal height, looked_at, passed_over
            # The height first: a receipt from before it could be of a block since replaced.
            now = self._w3.eth.block_number if flight.confirmations else math.inf
            for transaction_hash in flight.hashes[::-1]:
                if receipt := find_receipt(self._w3, transaction_hash):
                    has_grown, height, passed_over = now > height, now, 0
                    return receipt if has_grown else None
            if time.monotonic() - looked_at >= LOOK_EVERY_S:
                looked_at = time.monotonic()
                passed_over = passed_over + 1 if self._press(flight.nonce) > flight.nonce else 0
                if passed_over > 10:  # An endpoint's receipts can lag behind its counts.
                    raise _NonceTakenError
            return None

        while True:
            try:
                receipt = poll(self._w3, progress, what)
            except ChainError as error:
                if not keep_waiting(error):
                    raise
            except _NonceTakenError:
                raise ChainError(
                    f"Another transaction from {self.address} took this one's place. Is a second "
                    "node or a wallet using the same key?"
                ) from None
            else:
                if height >= receipt["blockNumber"] + flight.confirmations:
                    return receipt
                what = f"a block to confirm transaction {receipt['transactionHash'].to_0x_hex()}"

    def _press(self, last_nonce: int) -> int:
        """Offer more for each overdue flight up to `last_nonce`. Returns the mined count."""
        with self._lock:
            head, mined = self._w3.eth.get_block("latest"), self.count("latest")
            # A reorg can drop a transaction that was done with, and all later ones wait for it.
            if mined < last_nonce and mined not in self._flights and mined == self.count("pending"):
                self._plan_empty(mined, head)
            for nonce, flight in sorted(self._flights.items()):
                is_overdue = head["number"] >= flight.offered_at_block + RAISE_AFTER_BLOCKS
                if nonce < mined and not flight.is_awaited and self._is_confirmed(flight):
                    del self._flights[nonce]
                elif mined <= nonce <= last_nonce and is_overdue:
                    flight.offered_at_block = head["number"]
                    self._offer_more(flight, raised_fees(flight.fees, quote_fees(self._w3, head)))
            return mined

    def _offer_more(self, flight: _Flight, fees: Fees) -> None:
        """A refusal is no failure: an earlier version is then waiting, or has just been mined."""
        with suppress(RpcRefusedError, InsufficientFundsError):
            try:
                self._offer(flight, fees)
            except InsufficientFundsError:
                fees = flight.fees
                self._offer(flight, fees)  # The endpoint may have dropped it.
            finally:
                flight.fees = fees

    def _revert_reason(self, flight: _Flight, receipt: TxReceipt) -> str:
        """Receipts carry no reason, so replay the call on the state that its block left."""
        try:
            with chain_errors(self._w3):
                self._w3.eth.call({**flight.call, "gas": flight.gas}, receipt["blockNumber"])
        except RevertedError as error:
            return error.reason
        except (ChainError, InsufficientFundsError):
            pass
        return "out of gas" if receipt["gasUsed"] == flight.gas else ""


class _NonceTakenError(Exception):
    """Not a ChainError, which `poll` would take for an outage."""
