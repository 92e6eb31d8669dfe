import json
import time

import pytest
from eth_account import Account

from bootstrap.chain.chain import EmbeddedChain
from bootstrap.chain.faucet import Faucet
from bootstrap.chain.folder import open_store, read_faucet_key
from bootstrap.chain.jsonrpc import RpcDispatcher
from bootstrap.chain.methods import method_table
from tests.bootstrap.chain.probe import bytecode


class LocalChain:
    """The chain in this process, without HTTP, on a clock that moves only when told to."""

    def __init__(self, folder, store):
        self.now_s = float(int(time.time()) + 1)
        self.chain = EmbeddedChain(store, 1, lambda: self.now_s)
        key = read_faucet_key(folder)
        self.rich = Account.from_key(key.to_bytes())
        methods = method_table(self.chain, Faucet(self.chain, key), time_travel=True)
        self.dispatcher = RpcDispatcher(methods)

    def reply(self, method, *params):
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return json.loads(self.dispatcher.answer(json.dumps(request).encode()))

    def ask(self, method, *params):
        reply = self.reply(method, *params)
        assert "error" not in reply
        return reply["result"]

    def refusal(self, method, *params):
        return self.reply(method, *params)["error"]["message"]

    def sign(self, account=None, **fields):
        account = account or self.rich
        fees = {"maxFeePerGas": 10**9, "maxPriorityFeePerGas": 10**6}
        transaction = {
            "chainId": self.chain.chain_id,
            "nonce": int(self.ask("eth_getTransactionCount", account.address, "pending"), 16),
            "to": "0x" + "12" * 20,
            "gas": 1_000_000,
            **({} if "gasPrice" in fields else fees),
            **fields,
        }
        given = {name: value for name, value in transaction.items() if value is not None}
        return account.sign_transaction(given).raw_transaction.to_0x_hex()

    def send(self, account=None, **fields):
        return self.ask("eth_sendRawTransaction", self.sign(account, **fields))

    def mine(self):
        self.now_s += 1
        self.chain.mine()
        return self.ask("eth_getBlockByNumber", "latest", False)

    def transact(self, **fields):
        transaction_hash = self.send(**fields)
        self.mine()
        return self.ask("eth_getTransactionReceipt", transaction_hash)


@pytest.fixture
def local(tmp_path):
    with open_store(tmp_path) as store:
        yield LocalChain(tmp_path, store)


@pytest.fixture
def probe(local):
    return bytes.fromhex(local.transact(to=None, data=bytecode())["contractAddress"][2:])
