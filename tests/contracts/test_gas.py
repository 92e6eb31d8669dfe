"""What a task costs, by the embedded chain's own receipts. `-s` prints the figures."""

import json
from collections import Counter
from types import SimpleNamespace

import pytest
from eth.vm.forks.prague.transactions import PragueTransactionBuilder
from eth_keys.datatypes import PrivateKey
from eth_utils import to_checksum_address

from bootstrap.chain import evm
from bootstrap.chain.chain import EmbeddedChain
from bootstrap.chain.folder import open_store, read_faucet_key
from contracts.binding import Log
from contracts.sender import GAS_MARGIN
from protocol.deadlines import Head
from protocol.identity import Identity
from protocol.rules import MAX_GROUPS
from protocol.votes import Verdict
from tests.contracts.ballots import ACCEPT, LAZY
from tests.contracts.evm import FUNDS_WEI, Mined
from tests.contracts.job import Job
from tests.contracts.network import POOL, RULES, STAKE, Network, keys_of

SEATS = 1000
LIMIT_GAS = 1_200_000
TASK_GAS = 993_300
WITHDRAWALS_GAS = 149_015
_TRANSACTIONS_PER_BLOCK = 100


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


def fill_pool(net):
    transactions = []
    for number in range(SEATS):
        keys = keys_of(f"verifier {number}")
        transactions.append(net.chain.funding(keys))
        register = net.calls.register(Identity(keys.address, keys.peer_key, b""))
        for call in (register, net.calls.join(POOL, STAKE)):
            transactions.append(net.chain.sign(keys.address, call.to, call.data, call.value_wei))
    for first in range(0, len(transactions), _TRANSACTIONS_PER_BLOCK):
        net.chain.include(transactions[first : first + _TRANSACTIONS_PER_BLOCK])


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    with open_store(folder) as store:
        net = Network(InProcessChain(folder, store), seats=0)
        fill_pool(net)
        yield net


def test_an_undisputed_task_with_a_thousand_seats(crowded):
    net = crowded
    assert net.read("Registry", "pool_size", POOL) == SEATS
    assert not net.owed
    net.gas.clear()
    job = Job(net).train().vote(ACCEPT, ACCEPT, ACCEPT).waive(net.trainer).waive(net.requester)
    assert job.task.outcome == Verdict.ACCEPTED
    for payee in (job.requester, job.trainer, *job.holders):
        net.send(payee, net.calls.withdraw())

    assert len(net.gas) == 13 + 5
    gas = Counter()
    for name, used in net.gas:
        gas[name] += used
    print(json.dumps({**gas, "total": gas.total()}))
    # The draw is random, and the hashes in the calldata cost less where they have zero bytes.
    assert gas.total() - gas["withdraw"] == pytest.approx(TASK_GAS, abs=3000)
    assert gas["withdraw"] == WITHDRAWALS_GAS
    assert gas.total() <= LIMIT_GAS


def test_entering_declining_and_a_challenge(crowded):
    job = Job(crowded)
    job.trainer = crowded.seated_trainer("newcomer")
    job.assign().decline().assign().accept().challenge().answer()
    gas = {name: dict(crowded.gas)[name] for name in ("join", "decline", "challenge", "answer")}
    print(json.dumps(gas))
    assert gas["answer"] <= gas["challenge"], "a challenge must not be a cheap way to cost gas"


def test_the_vote_that_ends_an_appeal_fits_the_senders_margin(crowded):
    job = Job(crowded).train().vote().vote(LAZY, LAZY, LAZY).appeal(crowded.requester)
    job.vote().vote(*[ACCEPT] * 4)
    assert job.judgements.count("lazy") == 3
    print(json.dumps(crowded.gas[-1]))
    assert crowded.gas[-1][1] < GAS_MARGIN


def test_the_largest_settlement_fits_in_one_transaction(crowded):
    """Every seat of every group is replaced, appealed, replaced again and penalised."""
    job = Job(crowded, groups=MAX_GROUPS, check_s=RULES.min_check_s).train()
    groups = range(MAX_GROUPS)
    for draws_done in range(4):
        for group in groups:
            job.draw(group)
        for group in groups:
            job.lapse_check(group)
            if draws_done == 1:
                job.appeal(job.trainer, group)
    assert len(job.advance().task.deposits) == 2 + MAX_GROUPS * (1 + 14)
    print(json.dumps(crowded.gas[-1]))
    assert crowded.gas[-1][1] < evm.MAX_CALL_GAS
