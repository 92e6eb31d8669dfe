"""The EVMs that the contracts are tested on, behind one small interface."""

from collections.abc import Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import count
from types import SimpleNamespace

from boa.environment import Env
from eth_abi import decode
from eth_utils import keccak, to_checksum_address

from contracts.binding import Log
from contracts.rpc import RevertedError, take_from_faucet
from contracts.sender import Sender
from protocol.ledger import Head
from protocol.money import COIN

FUNDS_WEI = 500 * COIN
_ERROR_SELECTOR = keccak(b"Error(string)")[:4]


@dataclass(frozen=True)
class Mined:
    block: int
    logs: list[Log]
    created: str | None = None
    gas: int | None = None


class BoaChain:
    """titanoboa, with a block for each transaction. It charges no gas, so balances are exact."""

    def __init__(self):
        self._env = Env()
        self._patch = self._env.evm.patch
        self._patch.block_number, self._patch.timestamp = 1000, 1_800_000_000
        self._patch.prev_hashes = _Ancestors(self._patch)
        self._serial = count()
        self.w3 = SimpleNamespace(eth=SimpleNamespace(call=self._call))

    @property
    def chain_id(self):
        return self._patch.chain_id

    @chain_id.setter
    def chain_id(self, value):
        self._patch.chain_id = value

    @property
    def head(self):
        """The patched block is the one being built."""
        return Head(self._patch.block_number - 1, self._patch.timestamp - 1)

    def open_account(self, keys):
        self.set_balance(keys.address, FUNDS_WEI)

    def set_balance(self, address, amount_wei):
        self._env.set_balance(address, amount_wei)

    def balance(self, address):
        return self._env.get_balance(address)

    def nonce(self, address):
        return self._env.evm.vm.state.get_nonce(bytes.fromhex(address[2:]))

    def code(self, address):
        return self._env.get_code(address)

    def set_code(self, address, code):
        self._env.set_code(address, code)

    def send(self, sender, to, data, value_wei=0, *, mine=True):
        if to is None:
            created, result = self._env.deploy(sender, bytecode=data)
            created = to_checksum_address(str(created))
        else:
            created, result = None, self._env.execute_code(to, sender, value=value_wei, data=data)
        _raise_if_reverted(result)
        block, transaction = self._patch.block_number, next(self._serial).to_bytes(32)
        logs = [
            Log(block, index, transaction, b"".join(t.to_bytes(32) for t in topics), payload)
            for index, (_, topics, payload) in enumerate(result.get_log_entries())
        ]
        self.mine(int(mine))
        return Mined(block, logs, created)

    def mine(self, blocks=1, seconds=None):
        self._patch.block_number += blocks
        self._patch.timestamp += blocks if seconds is None else seconds

    @contextmanager
    def anchor(self):
        with self._env.anchor():
            yield

    def _call(self, request):
        to, sender, data = request["to"], request.get("from"), request["data"]
        result = self._env.execute_code(to, sender, data=data, simulate=True)
        _raise_if_reverted(result)
        return result.output


@cache
def boa_chain():
    """Each titanoboa environment adds a tracer to py-evm for good, so the tests share one."""
    return BoaChain()


def block_hash(number):
    return keccak(b"block" + number.to_bytes(32))


class _Ancestors(Sequence):
    def __init__(self, patch):
        self._patch = patch

    def __len__(self):
        return 256

    def __getitem__(self, depth):
        return block_hash(self._patch.block_number - 1 - range(256)[depth])


def _raise_if_reverted(result):
    if result.is_error:
        raise reverted(result.output)


def reverted(output):
    has_reason = output.startswith(_ERROR_SELECTOR)
    return RevertedError(decode(["string"], output[4:])[0] if has_reason else "")


class RpcChain:
    """A chain with a faucet and `evm_mine`, reached as a node reaches it."""

    def __init__(self, w3):
        self.w3 = w3
        self.chain_id = w3.eth.chain_id
        self._senders = {}

    @property
    def head(self):
        block = self.w3.eth.get_block("latest")
        return Head(block["number"], block["timestamp"])

    def open_account(self, keys):
        take_from_faucet(self.w3, keys.address, FUNDS_WEI)
        self._senders[keys.address] = Sender(self.w3, keys.chain_secret)

    def balance(self, address):
        return self.w3.eth.get_balance(address)

    def nonce(self, address):
        return self._senders[address].next_nonce()

    def send(self, sender, to, data, value_wei=0):
        receipt = self._senders[sender].send(to, data, value_wei)
        block, transaction = receipt["blockNumber"], bytes(receipt["transactionHash"])
        logs = [
            Log(block, log["logIndex"], transaction, b"".join(log["topics"]), bytes(log["data"]))
            for log in receipt["logs"]
        ]
        return Mined(block, logs, receipt["contractAddress"], receipt["gasUsed"])

    def mine(self):
        self.w3.manager.request_blocking("evm_mine", [])
