"""Running transactions on py-evm under Prague's rules. Nothing here writes to the store."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

from eth.abc import ComputationAPI, SignedTransactionAPI
from eth.constants import BLANK_ROOT_HASH
from eth.db.account import AccountDB
from eth.db.atomic import AtomicDB
from eth.db.backends.base import BaseDB
from eth.db.trie import make_trie_root_and_nodes
from eth.exceptions import OutOfGas, Revert
from eth.vm.execution_context import ExecutionContext
from eth.vm.forks.london.headers import calculate_expected_base_fee_per_gas
from eth.vm.forks.prague import PragueVM
from eth.vm.forks.prague.blocks import PragueBlockHeader
from eth.vm.forks.prague.state import PragueState
from eth.vm.spoof import SpoofTransaction
from eth_typing import Address, BlockNumber, Hash32

from bootstrap.chain.blocks import ExecutedBlock, TransactionResult
from bootstrap.chain.errors import ExecutionRevertedError, RpcError
from bootstrap.chain.store import ChainStore
from bootstrap.chain.transactions import (
    BLOCK_GAS_LIMIT,
    MAX_INITCODE_BYTES,
    TRANSFER_GAS,
    calldata_floor_gas,
)

GENESIS_BASE_FEE_WEI = 10**6
# Calls are free and py-evm is slow. This still deploys a contract of the largest size twice over.
MAX_CALL_GAS = 15_000_000

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class UnsignedCall:
    """An unsigned transaction. An empty `to` creates a contract."""

    sender: Address
    to: Address
    value_wei: int
    data: bytes
    gas: int


class _Overlay(BaseDB):
    """The stored state, with writes held in memory until their block is committed."""

    def __init__(self, store: ChainStore) -> None:
        self._store = store
        self.written: dict[bytes, bytes] = {}

    def __getitem__(self, key: bytes) -> bytes:
        value = self.written[key] if key in self.written else self._store.state(key)
        if value is None:
            raise KeyError(key)
        return value

    def __setitem__(self, key: bytes, value: bytes) -> None:
        self.written[key] = value

    def __delitem__(self, key: bytes) -> None:
        """Keep it: entries are named by their hash, so older blocks may share them."""


def genesis_block(
    store: ChainStore, timestamp: int, holder: Address, supply_wei: int
) -> ExecutedBlock:
    overlay = _Overlay(store)
    accounts = AccountDB(AtomicDB(overlay), BLANK_ROOT_HASH)
    accounts.set_balance(holder, supply_wei)
    accounts.persist()
    header = PragueBlockHeader(
        difficulty=0,
        block_number=BlockNumber(0),
        gas_limit=BLOCK_GAS_LIMIT,
        timestamp=timestamp,
        state_root=accounts.state_root,
        mix_hash=Hash32(os.urandom(32)),
        base_fee_per_gas=GENESIS_BASE_FEE_WEI,
    )
    return ExecutedBlock(header, new_state=overlay.written)


def next_base_fee_wei(parent: PragueBlockHeader) -> int:
    return calculate_expected_base_fee_per_gas(parent)


def child_header(parent: PragueBlockHeader, timestamp: int) -> PragueBlockHeader:
    """Return the header of an empty block on `parent`, with a hash that nobody can predict."""
    return PragueBlockHeader(
        difficulty=0,
        block_number=BlockNumber(parent.block_number + 1),
        gas_limit=BLOCK_GAS_LIMIT,
        timestamp=timestamp,
        parent_hash=parent.hash,
        state_root=parent.state_root,
        mix_hash=Hash32(os.urandom(32)),
        base_fee_per_gas=next_base_fee_wei(parent),
    )


def _with_fields(header: PragueBlockHeader, **fields: object) -> PragueBlockHeader:
    return cast(PragueBlockHeader, header.copy(**fields))


class Evm:
    """The executor of blocks and read-only calls, on top of the stored state."""

    def __init__(self, store: ChainStore, chain_id: int) -> None:
        self._store = store
        self._chain_id = chain_id

    def accounts(self, header: PragueBlockHeader) -> AccountDB:
        return AccountDB(AtomicDB(_Overlay(self._store)), header.state_root)

    def fill_block(
        self, header: PragueBlockHeader, candidates: Sequence[SignedTransactionAPI]
    ) -> tuple[ExecutedBlock, list[SignedTransactionAPI]]:
        """Apply the candidates that fit to an empty block. Also return those that cannot run."""
        if not candidates:
            return ExecutedBlock(header), []
        overlay = _Overlay(self._store)
        state = self._state(header, overlay, header.base_fee_per_gas or 0)
        results, dropped = [], []
        for transaction in candidates:
            if (
                transaction.nonce != state.get_nonce(transaction.sender)
                or transaction.max_fee_per_gas < state.base_fee
                or transaction.gas > header.gas_limit - header.gas_used
            ):
                continue
            state.lock_changes()
            snapshot = state.snapshot()
            try:
                computation = state.apply_transaction(transaction)
            except Exception as error:  # One transaction must never stop the chain.
                logger.warning("Dropped transaction 0x%s: %r", transaction.hash.hex(), error)
                state.revert(snapshot)
                dropped.append(transaction)
                continue
            receipt = PragueVM.make_receipt(header, transaction, computation, state)
            created = None if transaction.to else computation.msg.storage_address
            gas_used = receipt.gas_used - header.gas_used
            results.append(
                TransactionResult(transaction, receipt, computation.is_success, gas_used, created)
            )
            header = _with_fields(
                header, gas_used=receipt.gas_used, bloom=header.bloom | receipt.bloom
            )

        state.persist()
        header = _with_fields(
            header,
            state_root=state.state_root,
            transaction_root=make_trie_root_and_nodes([o.transaction for o in results])[0],
            receipt_root=make_trie_root_and_nodes([o.receipt for o in results])[0],
        )
        return ExecutedBlock(header, results, overlay.written), dropped

    def call(self, call: UnsignedCall, header: PragueBlockHeader) -> bytes:
        return self._run_or_raise(call, header).output

    def estimate_gas(self, call: UnsignedCall, header: PragueBlockHeader) -> int:
        """Find a gas limit that works: usually in two executions, and a few percent high."""
        ceiling = min(call.gas, MAX_CALL_GAS)
        # Before refunds, which are only paid at the end.
        spent = ceiling - self._run_or_raise(call, header).get_gas_remaining()
        if spent == TRANSFER_GAS:
            return spent
        # Each nested call holds back 1/64 of the gas, and a store needs 2,300 to spare.
        gas = max(spent + spent // 16 + 2_300, calldata_floor_gas(call.data))
        while gas < ceiling and self._run(replace(call, gas=gas), header).is_error:
            gas *= 2
        return min(gas, ceiling)

    def _run_or_raise(self, call: UnsignedCall, header: PragueBlockHeader) -> ComputationAPI:
        computation = self._run(call, header)
        if computation.is_success:
            return computation
        if isinstance(computation.error, Revert):
            raise ExecutionRevertedError(computation.output)
        kind = "out of gas" if isinstance(computation.error, OutOfGas) else "execution failed"
        raise RpcError(f"{kind}: {computation.error}")

    def _run(self, call: UnsignedCall, header: PragueBlockHeader) -> ComputationAPI:
        state = self._state(header, _Overlay(self._store), base_fee_wei=0)
        balance_wei = state.get_balance(call.sender)
        if call.value_wei > balance_wei:
            raise RpcError(
                "insufficient funds for gas * price + value: "
                f"have {balance_wei} want {call.value_wei}"
            )
        if not call.to and len(call.data) > MAX_INITCODE_BYTES:
            raise RpcError("max initcode size exceeded")
        unsigned = PragueVM.create_unsigned_transaction(
            nonce=state.get_nonce(call.sender),
            gas_price=0,
            gas=min(call.gas, MAX_CALL_GAS),
            to=call.to,
            value=call.value_wei,
            data=call.data,
        )
        if unsigned.gas < max(unsigned.intrinsic_gas, calldata_floor_gas(call.data)):
            raise RpcError("intrinsic gas too low")
        spoofed = SpoofTransaction(unsigned, from_=call.sender)
        return state.apply_transaction(cast(SignedTransactionAPI, spoofed))

    def _state(
        self, header: PragueBlockHeader, overlay: _Overlay, base_fee_wei: int
    ) -> PragueState:
        def ancestors() -> Iterator[Hash32]:
            yield from self._store.hashes_before(header.block_number)

        context = ExecutionContext(
            coinbase=header.coinbase,
            timestamp=header.timestamp,
            block_number=header.block_number,
            difficulty=header.difficulty,
            mix_hash=header.mix_hash,
            gas_limit=header.gas_limit,
            prev_hashes=ancestors(),
            chain_id=self._chain_id,
            base_fee_per_gas=base_fee_wei,
            excess_blob_gas=0,
        )
        return PragueState(AtomicDB(overlay), context, header.state_root)
