"""Blocking reads of a network's chain, shared by the node and by commands that need no node."""

from collections.abc import Iterator
from dataclasses import dataclass

from eth_utils.address import to_checksum_address
from hexbytes import HexBytes
from web3.exceptions import BlockNotFound

from contracts.binding import Contracts, Log
from contracts.binding_v2 import AnyContracts, ContractsV2
from contracts.rpc import (
    ChainError,
    RpcRefusedError,
    SlowReplyError,
    UnusableReplyError,
    chain_errors,
    connect,
)
from protocol.ledger import Head

BLOCKS_PER_QUERY = 5000
_WIDEN_AFTER_QUERIES = 16


@dataclass(frozen=True)
class Block:
    """The parts of a block's header that a node uses."""

    number: int
    time: int
    hash: bytes
    parent_hash: bytes
    base_fee_wei: int = 0


class ChainReader:
    """A blocking, read-only client of a network's chain. It refuses another chain's endpoint."""

    def __init__(
        self,
        rpc: str,
        chain_id: int,
        market: str,
        deploy_block: int,
        deploy_block_hash: bytes,
        version: int = 1,
        old_market: str | None = None,
    ) -> None:
        self.w3 = connect(rpc)
        self._span, self._full_queries = BLOCKS_PER_QUERY, 0
        with chain_errors(self.w3):
            same_id = self.w3.eth.chain_id == chain_id
        if not same_id or self.block_hash(deploy_block) != deploy_block_hash:
            raise ChainError("The RPC endpoint serves another chain than this network's.")
        old = Contracts(self.w3, old_market) if old_market else None
        self.contracts: AnyContracts = (
            ContractsV2(self.w3, market, old) if version == 2 else Contracts(self.w3, market)
        )

    def head(self) -> Head:
        block = self.block()
        return Head(block.number, block.time, block.base_fee_wei)

    def block(self, number: int | None = None) -> Block:
        """Fetch a block, by default the newest."""
        with chain_errors(self.w3):
            found = self.w3.eth.get_block("latest" if number is None else number)
        hashes = bytes(found["hash"]), bytes(found["parentHash"])
        return Block(found["number"], found["timestamp"], *hashes, found.get("baseFeePerGas") or 0)

    def block_hash(self, number: int) -> bytes | None:
        with chain_errors(self.w3):
            try:
                return bytes(self.w3.eth.get_block(number)["hash"])
            except BlockNotFound:
                return None

    def logs(self, first_block: int, last_block: int, task: bytes | None = None) -> Iterator[Log]:
        while first_block <= last_block:
            blocks, logs = self._some_logs(first_block, last_block - first_block + 1, task)
            first_block += blocks
            yield from logs

    def _some_logs(self, first: int, wanted: int, task: bytes | None) -> tuple[int, list[Log]]:
        """Fetch the logs of up to `wanted` blocks, and return the count of blocks with them.

        Endpoints cap a query's blocks or results, each with its own error, so any refusal halves
        the range.
        """
        blocks = min(wanted, span := self._span)
        while True:
            try:
                logs = self.contracts.logs(first, first + blocks - 1, task)
                break
            except (RpcRefusedError, SlowReplyError, UnusableReplyError):
                if blocks == 1:
                    raise
                span = blocks = blocks // 2
        self._full_queries += blocks == span
        if self._full_queries >= _WIDEN_AFTER_QUERIES:
            span, self._full_queries = min(2 * span, BLOCKS_PER_QUERY), 0
        self._span = span
        return blocks, logs

    def balance_wei(self, address: str) -> int:
        with chain_errors(self.w3):
            return self.w3.eth.get_balance(to_checksum_address(address))

    def gas_price_wei(self) -> int:
        with chain_errors(self.w3):
            return self.w3.eth.gas_price

    def gas_used(self, transaction: bytes) -> int:
        with chain_errors(self.w3):
            return self.w3.eth.get_transaction_receipt(HexBytes(transaction))["gasUsed"]
