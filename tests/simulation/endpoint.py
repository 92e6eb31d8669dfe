"""A node's chain endpoint, in place of web3. It lags, goes down, and loses replies."""

from bisect import bisect_left
from collections import Counter
from functools import wraps
from operator import attrgetter
from types import SimpleNamespace

import requests
from web3.exceptions import BlockNotFound, ContractLogicError, TransactionNotFound, Web3RPCError

from bootstrap.chain.errors import ExecutionRevertedError, RpcError
from bootstrap.chain.transactions import BLOCK_GAS_LIMIT, TRANSFER_GAS
from tests.simulation.chain import CHAIN_ID, NOBODY, TIP_WEI, name_of, time_of
from tests.simulation.process import current_process

URL = "simulated://chain"  # The real client refuses it, so nothing can leave the process.


def _request(method):
    @wraps(method)
    def answer(self, *arguments):
        if process := current_process.get():
            process.require_alive()
        if self.is_down:
            raise requests.ConnectionError
        self.requests[method.__name__] += 1
        try:
            return method(self, *arguments)
        except ExecutionRevertedError as error:
            raise ContractLogicError(str(error)) from None
        except RpcError as error:
            raise Web3RPCError(str(error)) from None

    return answer


class Endpoint:
    """The part of web3's interface that a node uses, on the simulated chain."""

    chain_id = CHAIN_ID
    provider = SimpleNamespace(endpoint_uri=URL)

    def __init__(self, chain, chance, lag_blocks=0, lost_replies=0.0):
        self.eth = self.manager = self
        self.is_down = False
        self.requests = Counter()
        self._chain = chain
        self._chance = chance
        self._lag_blocks = lag_blocks
        self._lost_replies = lost_replies
        self._first = chain.height

    @property
    def _height(self):
        return max(self._chain.height - self._lag_blocks, self._first)

    @property
    @_request
    def block_number(self):
        return self._height

    @property
    @_request
    def gas_price(self):
        return self._chain.base_fee_wei + TIP_WEI

    @_request
    def request_blocking(self, method, _parameters):
        return {"eth_maxPriorityFeePerGas": hex(TIP_WEI)}[method]

    @_request
    def get_block(self, number):
        number = self._height if number == "latest" else number
        if number > self._height:
            raise BlockNotFound(f"no block {number}")
        return {
            "number": number,
            "timestamp": time_of(number),
            "hash": self._chain.hash_of(number),
            "parentHash": self._chain.hash_of(number - 1),
            "baseFeePerGas": self._chain.base_fee_wei,
            "gasLimit": BLOCK_GAS_LIMIT,
        }

    @_request
    def get_logs(self, query):
        logs, task = self._chain.logs, query.get("topics", [None, None])[1]
        blocks = query["fromBlock"], min(query["toBlock"], self._height) + 1
        first, end = (bisect_left(logs, block, key=attrgetter("block")) for block in blocks)
        return [
            {
                "address": self._chain.market,
                "blockNumber": log.block,
                "logIndex": log.index,
                "transactionHash": log.transaction,
                "topics": [log.topics],
                "data": log.data,
            }
            for log in logs[first:end]
            if task in (None, "0x" + log.topics[32:64].hex())
        ]

    @_request
    def get_balance(self, address):
        return self._chain.balance_wei(address)

    @_request
    def get_transaction_count(self, address, block):
        if block == "pending":
            return self._chain.pending_count(address)
        return self._chain.count(address, self._height if block == "latest" else block)

    @_request
    def get_transaction_receipt(self, transaction):
        mined = self._chain.mined.get(bytes(transaction))
        if mined is None or mined.block > self._height:
            raise TransactionNotFound("not mined")
        return {
            "transactionHash": transaction,
            "blockNumber": mined.block,
            "status": int(mined.succeeded),
            "gasUsed": mined.gas,
        }

    @_request
    def call(self, call, block=None):
        # No old state is kept: the only call on one asks why a transaction of that block failed.
        for mined in self._chain.mined.values() if block else ():
            if (mined.block, mined.sender, mined.call[1]) == (block, call["from"], call["data"]):
                raise ExecutionRevertedError(mined.output)
        return self._run(call)[0]

    @_request
    def estimate_gas(self, call, _block):
        return self._run(call)[1] if call["data"] else TRANSFER_GAS

    @_request
    def send_raw_transaction(self, raw):
        transaction = self._chain.decode(bytes(raw))
        with current_process.get().effect("transaction", name_of(transaction.data)):
            self._chain.offer(transaction)
        if self._chance.random() < self._lost_replies:
            raise requests.ReadTimeout

    def _run(self, call):
        sender, value_wei = call.get("from", NOBODY), call.get("value", 0)
        return self._chain.call(sender, call["to"], call["data"], value_wei)
