"""What a task costs, by the embedded chain's own receipts. `-s` prints the figures."""

import json
from collections import Counter

import pytest

from bootstrap.chain import evm
from bootstrap.chain.folder import open_store
from contracts.sender import GAS_MARGIN
from protocol.identity import Identity
from protocol.rules import MAX_GROUPS
from protocol.votes import Verdict
from tests.contracts.ballots import ACCEPT, LAZY
from tests.contracts.in_process import InProcessChain
from tests.contracts.job import Job
from tests.contracts.network import POOL, RULES, STAKE, Network, keys_of

SEATS = 1000
LIMIT_GAS = 1_200_000
TASK_GAS = 993_300
WITHDRAWALS_GAS = 149_015
_TRANSACTIONS_PER_BLOCK = 100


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
