"""The JSON-RPC methods. Each takes its parameters as they arrived, and parses them itself."""

from collections.abc import Callable

from eth.vm.forks.prague.blocks import PragueBlockHeader

from bootstrap.chain import params
from bootstrap.chain.blocks import Json, to_hex, transaction_json
from bootstrap.chain.chain import SUGGESTED_TIP_WEI, EmbeddedChain
from bootstrap.chain.errors import InvalidParamsError, RpcError
from bootstrap.chain.faucet import Faucet

Methods = dict[str, Callable[..., object]]

# There is one miner and no fork, so every block is final at once.
_HEAD_TAGS = ("latest", "pending", "safe", "finalized")


def method_table(chain: EmbeddedChain, faucet: Faucet | None, *, time_travel: bool) -> Methods:
    methods = _StandardMethods(chain).table()
    if faucet is not None:
        methods |= _faucet_methods(faucet)
    if time_travel:
        methods |= _time_travel_methods(chain)
    return methods


class _StandardMethods:
    def __init__(self, chain: EmbeddedChain) -> None:
        self._chain = chain
        self._store = chain.store
        self._evm = chain.evm

    def table(self) -> Methods:
        chain, store = self._chain, self._store
        return {
            "web3_clientVersion": lambda: "peertune/py-evm",
            "net_version": lambda: str(chain.chain_id),
            "eth_chainId": lambda: hex(chain.chain_id),
            "eth_accounts": list,
            "eth_blockNumber": lambda: hex(store.head.block_number),
            "eth_gasPrice": lambda: hex(chain.next_base_fee_wei() + SUGGESTED_TIP_WEI),
            "eth_maxPriorityFeePerGas": lambda: hex(SUGGESTED_TIP_WEI),
            "eth_getBlockByNumber": self._block_by_number,
            "eth_getBlockByHash": self._block_by_hash,
            "eth_getBalance": self._balance,
            "eth_getCode": self._code,
            "eth_getStorageAt": self._storage,
            "eth_getTransactionCount": self._nonce,
            "eth_call": self._call,
            "eth_estimateGas": self._estimate_gas,
            "eth_sendRawTransaction": lambda raw: to_hex(chain.submit(params.data(raw))),
            "eth_getTransactionByHash": self._transaction,
            "eth_getTransactionReceipt": lambda key: store.receipt(params.hash32(key)),
            "eth_getLogs": self._logs,
        }

    def _block_by_number(self, block: object, full: object = False) -> Json | None:
        return self._store.block(self._number(block), full_transactions=params.flag(full))

    def _block_by_hash(self, block_hash: object, full: object = False) -> Json | None:
        number = self._store.number_of(params.hash32(block_hash))
        return None if number is None else self._block_by_number(hex(number), full)

    def _balance(self, address: object, block: object = "latest") -> str:
        return hex(self._evm.accounts(self._header(block)).get_balance(params.address(address)))

    def _code(self, address: object, block: object = "latest") -> str:
        return to_hex(self._evm.accounts(self._header(block)).get_code(params.address(address)))

    def _storage(self, address: object, slot: object, block: object = "latest") -> str:
        accounts = self._evm.accounts(self._header(block))
        value = accounts.get_storage(params.address(address), params.quantity(slot))
        return to_hex(value.to_bytes(32))

    def _nonce(self, address: object, block: object = "latest") -> str:
        if block == "pending":
            return hex(self._chain.pending_nonce(params.address(address)))
        return hex(self._evm.accounts(self._header(block)).get_nonce(params.address(address)))

    def _call(self, call: object, block: object = "latest") -> str:
        return to_hex(self._evm.call(params.call(call), self._call_context(block)))

    def _estimate_gas(self, call: object, block: object = "latest") -> str:
        return hex(self._evm.estimate_gas(params.call(call), self._call_context(block)))

    def _transaction(self, transaction_hash: object) -> Json | None:
        key = params.hash32(transaction_hash)
        pending = self._chain.pending_transaction(key)
        return self._store.transaction(key) if pending is None else transaction_json(pending)

    def _logs(self, log_filter: object) -> list[Json]:
        given = params.fields(log_filter)
        if "blockHash" in given:
            number = self._header(to_hex(params.hash32(given["blockHash"]))).block_number
            return self._matching_logs(given, number, number)
        first = self._number(given.get("fromBlock", "latest"))
        last = self._number(given.get("toBlock", "latest"))
        if first > last and given.get("toBlock", "latest") not in _HEAD_TAGS:
            raise InvalidParamsError("invalid block range params")
        # No block is numbered anywhere near the largest integer that SQLite can take.
        return self._matching_logs(given, min(first, 2**62), min(last, 2**62))

    def _matching_logs(self, given: Json, first: int, last: int) -> list[Json]:
        addresses = params.address_filter(given.get("address", []))
        topics = params.topic_filter(given.get("topics", []))
        return self._store.logs(first, last, addresses, topics)

    def _number(self, block: object) -> int:
        if block in _HEAD_TAGS:
            return self._store.head.block_number
        return 0 if block == "earliest" else params.quantity(block)

    def _header(self, block: object) -> PragueBlockHeader:
        is_hash = isinstance(block, str) and len(block) == 66
        number = self._store.number_of(params.hash32(block)) if is_hash else self._number(block)
        header = None if number is None else self._store.header(number)
        if header is None:
            raise RpcError("header not found")
        return header

    def _call_context(self, block: object) -> PragueBlockHeader:
        """Return the header that a call runs under: the next block's, or the named block's."""
        return self._chain.next_header() if block in ("latest", "pending") else self._header(block)


def _faucet_methods(faucet: Faucet) -> Methods:
    def send_transaction(call: object) -> str:
        return to_hex(faucet.send(params.call(call), estimate_gas="gas" not in params.fields(call)))

    return {
        "eth_accounts": lambda: [to_hex(faucet.address)],
        "eth_sendTransaction": send_transaction,
    }


def _time_travel_methods(chain: EmbeddedChain) -> Methods:
    def mine(timestamp: object = None) -> str:
        chain.mine(None if timestamp is None else params.seconds(timestamp))
        return "0x0"

    return {
        "evm_increaseTime": lambda seconds: chain.increase_time(params.seconds(seconds)),
        "evm_mine": mine,
    }
