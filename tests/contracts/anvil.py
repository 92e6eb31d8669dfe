"""anvil behind `BoaChain`'s interface, so that the same tests run on an independent EVM."""

from contextlib import contextmanager

from eth_utils import to_checksum_address

from contracts.binding import Log
from contracts.rpc import connect
from protocol.ledger import Head
from tests.chains import anvil_chain
from tests.contracts.evm import FUNDS_WEI, Mined, reverted

_GAS = hex(29_000_000)


@contextmanager
def hand_mined_anvil():
    """Anyone may send, gas is free, and time moves only when it is told to."""
    flags = ("--auto-impersonate", "--gas-price", 0, "--base-fee", 0, "--disable-min-priority-fee")
    with anvil_chain(*flags, "--disable-block-gas-limit", mining=("--no-mining",)) as url:
        yield AnvilChain(connect(url))


class AnvilChain:
    def __init__(self, w3):
        self.w3 = w3
        self._ask("anvil_setBlockTimestampInterval", 0)
        self._chain_id = w3.eth.chain_id
        self.head = Head(0, w3.eth.get_block(0)["timestamp"])

    @property
    def chain_id(self):
        return self._chain_id

    @chain_id.setter
    def chain_id(self, value):
        self._ask("anvil_setChainId", value)
        self._chain_id = value

    def open_account(self, keys):
        self.set_balance(keys.address, FUNDS_WEI)

    def set_balance(self, address, amount_wei):
        self._ask("anvil_setBalance", address, hex(amount_wei))

    def balance(self, address):
        return int(self._ask("eth_getBalance", address, "latest"), 16)

    def nonce(self, address):
        return int(self._ask("eth_getTransactionCount", address, "latest"), 16)

    def code(self, address):
        return bytes.fromhex(self._ask("eth_getCode", address, "latest")[2:])

    def set_code(self, address, code):
        self._ask("anvil_setCode", address, "0x" + code.hex())

    def send(self, sender, to, data, value_wei=0):
        call = {"from": sender, "to": to, "data": "0x" + data.hex(), "value": hex(value_wei)}
        call |= {"gas": _GAS, "gasPrice": "0x0"}
        self._ask("evm_setNextBlockTimestamp", self.head.time + 1)
        self._ask("eth_call", call, "pending")  # A refused call takes no block, and says why.
        transaction = self._ask("eth_sendTransaction", call)
        self.mine()
        receipt = self._ask("eth_getTransactionReceipt", transaction)
        assert receipt["status"] == "0x1"
        logs = [
            Log(self.head.block, at, *map(_bytes, (transaction, "".join(x["topics"]), x["data"])))
            for at, x in enumerate(receipt["logs"])
        ]
        created = receipt["contractAddress"]
        return Mined(self.head.block, logs, created and to_checksum_address(created))

    def mine(self, blocks=1, seconds=None):
        time = self.head.time + (blocks if seconds is None else seconds)
        self._ask("evm_setNextBlockTimestamp", time)
        self._ask("anvil_mine", hex(blocks))
        self.head = Head(self.head.block + blocks, time)

    @contextmanager
    def anchor(self):
        snapshot, head = self._ask("evm_snapshot"), self.head
        try:
            yield
        finally:
            assert self._ask("evm_revert", snapshot)
            self.head = head

    def _ask(self, method, *parameters):
        reply = self.w3.provider.make_request(method, list(parameters))
        if "error" in reply:
            assert "revert" in reply["error"]["message"], reply["error"]
            raise reverted(_bytes(reply["error"].get("data") or ""))
        return reply["result"]


def _bytes(text):
    return bytes.fromhex(text.replace("0x", ""))
