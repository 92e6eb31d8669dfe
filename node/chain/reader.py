"""Blocking reads of a network's chain, shared by the node and by commands that need no node."""

from collections.abc import Iterator

from eth_utils.address import to_checksum_address
from hexbytes import HexBytes
from web3.exceptions import BlockNotFound

from contracts.binding import Contracts, Log
from contracts.rpc import ChainError, chain_errors, connect
from protocol.deadlines import Head

_BLOCKS_PER_QUERY = 5000


class ChainReader:
    def __init__(
        self, rpc: str, chain_id: int, market: str, deploy_block: int, deploy_block_hash: bytes
    ) -> None:
        self.w3 = connect(rpc)
        with chain_errors(self.w3):
            same_id = self.w3.eth.chain_id == chain_id
        if not same_id or self.block_hash(deploy_block) != deploy_block_hash:
            raise ChainError("The RPC endpoint serves another chain than this network's.")
        self.contracts = Contracts(self.w3, market)

    def head(self) -> Head:
        with chain_errors(self.w3):
            block = self.w3.eth.get_block("latest")
        return Head(block["number"], block["timestamp"])

    def block_hash(self, number: int) -> bytes | None:
        with chain_errors(self.w3):
            try:
                return bytes(self.w3.eth.get_block(number)["hash"])
            except BlockNotFound:
                return None

    def logs(self, first_block: int, last_block: int, task: bytes | None = None) -> Iterator[Log]:
        for start in range(first_block, last_block + 1, _BLOCKS_PER_QUERY):
            end = min(start + _BLOCKS_PER_QUERY - 1, last_block)
            yield from self.contracts.logs(start, end, task)

    def balance_wei(self, address: str) -> int:
        with chain_errors(self.w3):
            return self.w3.eth.get_balance(to_checksum_address(address))

    def gas_price_wei(self) -> int:
        with chain_errors(self.w3):
            return self.w3.eth.gas_price

    def gas_used(self, transaction: bytes) -> int:
        with chain_errors(self.w3):
            return self.w3.eth.get_transaction_receipt(HexBytes(transaction))["gasUsed"]
