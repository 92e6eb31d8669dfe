"""The built-in chain in this process, for the gas that its receipts give."""

from collections import Counter
from types import SimpleNamespace

from eth.vm.forks.prague.transactions import PragueTransactionBuilder
from eth_keys.datatypes import PrivateKey
from eth_utils import to_checksum_address

from bootstrap.chain import evm
from bootstrap.chain.chain import EmbeddedChain
from bootstrap.chain.folder import read_faucet_key
from contracts.binding import Log
from protocol.ledger import Head
from tests.contracts.evm import FUNDS_WEI, Mined


class InProcessChain:
    """Signed transactions in real blocks, without the wait for a block or the HTTP server."""

    def __init__(self, folder, store):
        self._store, self._chain = store, EmbeddedChain(store, 1, wall_clock=lambda: 0)
        self.chain_id = self._chain.chain_id
        self._keys = {"faucet": read_faucet_key(folder)}
        self._nonces = Counter()
        self.w3 = SimpleNamespace(eth=SimpleNamespace(call=self._call))

    @property
    def head(self):
        return Head(self._store.head.block_number, self._store.head.timestamp)

    def funding(self, keys):
        self._keys[keys.address] = PrivateKey(keys.chain_secret)
        return self.sign("faucet", keys.address, b"", FUNDS_WEI)

    def open_account(self, keys):
        self.include([self.funding(keys)])

    def nonce(self, address):
        return self._nonces[address]

    def sign(self, sender, to, data, value_wei=0):
        unsigned = PragueTransactionBuilder.new_unsigned_dynamic_fee_transaction(
            chain_id=self.chain_id,
            nonce=self._nonces[sender],
            max_priority_fee_per_gas=0,
            max_fee_per_gas=10**9,
            gas=evm.MAX_CALL_GAS,
            to=bytes.fromhex(to[2:]) if to else b"",
            value=value_wei,
            data=data,
            access_list=[],
        )
        self._nonces[sender] += 1
        return unsigned.as_signed_transaction(self._keys[sender])

    def send(self, sender, to, data, value_wei=0):
        (outcome,) = self.include([self.sign(sender, to, data, value_wei)])
        block, key = self.head.block, outcome.transaction.hash
        logs = [
            Log(block, index, key, b"".join(topic.to_bytes(32) for topic in log.topics), log.data)
            for index, log in enumerate(outcome.receipt.logs)
        ]
        receipt = self._store.receipt(key)
        created = receipt["contractAddress"] and to_checksum_address(receipt["contractAddress"])
        return Mined(block, logs, created, int(receipt["gasUsed"], 16))

    def mine(self, blocks=1, seconds=1):
        for _ in range(blocks):
            self._chain.mine(self.head.time + seconds)

    def include(self, transactions):
        block, _ = self._chain.evm.fill_block(self._chain.next_header(), transactions)
        assert [outcome.succeeded for outcome in block.results] == [True] * len(transactions)
        self._store.append(block)
        return block.results

    def _call(self, request):
        to = bytes.fromhex(request["to"][2:])
        call = evm.UnsignedCall(bytes(20), to, 0, request["data"], evm.MAX_CALL_GAS)
        return self._chain.evm.call(call, self._chain.next_header())
