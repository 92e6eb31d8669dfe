"""The contracts on an independent EVM, reached as a node reaches them."""

import pytest

from contracts.binding import decode_event
from contracts.rpc import connect
from protocol.ledger import apply
from protocol.votes import Verdict
from tests.chains import anvil_chain
from tests.contracts.ballots import ACCEPT, FORGED
from tests.contracts.evm import RpcChain
from tests.contracts.job import FEE, FULL_BONUS, PRICE, Job
from tests.contracts.network import NOBODY, STAKE, Network, refused


@pytest.mark.full
def test_a_whole_task_and_an_appeal():
    with anvil_chain() as url:
        w3 = connect(url)
        w3.manager.request_blocking("evm_setAutomine", [True])
        net = Network(RpcChain(w3), seats=7)

        plain = Job(net).train().vote(ACCEPT, ACCEPT, ACCEPT).waive(net.trainer)
        with refused("not yet"):
            plain.advance()
        assert plain.waive(net.requester).profit(net.trainer) == PRICE + FULL_BONUS

        disputed = Job(net).assign().decline().assign().accept().challenge().answer().commit()
        disputed.vote(FORGED, FORGED, ACCEPT).appeal(net.trainer)
        assert disputed.vote(*[ACCEPT] * 4).advance().task.outcome == Verdict.ACCEPTED
        assert disputed.profit(net.trainer) == PRICE + FULL_BONUS + 7 * FEE
        net.assert_solvent()

        for payee in set(net.owed) - {NOBODY}:
            net.send(payee, net.calls.withdraw())
        assert net.chain.balance(net.market) == 2 * STAKE - 11 * FEE

        net.join(net.trainer, pool=disputed.id)
        rebuilt = None
        for log in net.calls.logs(0, net.chain.head.block, disputed.id):
            rebuilt = apply(rebuilt, decode_event(log))
        assert rebuilt == disputed.task
