"""Stateful tests of the contracts, and proof that they notice a broken one."""

import shutil

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from contracts import artifact, build
from contracts.rpc import RevertedError
from tests.contracts import receivers
from tests.contracts.ballots import ACCEPT
from tests.contracts.job import FEE, Job
from tests.contracts.machine import Marketplace
from tests.contracts.network import POOL, STAKE, Network, refused


def explore(net, runs):
    options = settings(
        max_examples=runs,
        stateful_step_count=30,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Marketplace(net), settings=options)


@pytest.mark.parametrize("runs", [15, pytest.param(80, marks=pytest.mark.full)])
def test_money_is_conserved_and_everybody_can_get_theirs_out(net, runs):
    explore(net, runs)


def test_a_receiver_that_reverts_or_re_enters_affects_nobody_else(net):
    job = Job(net).train().vote(ACCEPT, ACCEPT, ACCEPT)
    stubborn, greedy, plain = job.holders
    net.chain.set_code(stubborn, receivers.reverting())
    net.chain.set_code(greedy, receivers.re_entering(POOL))
    for holder in job.holders:
        net.send(holder, net.calls.leave(POOL))
    job.finish()
    net.chain.mine(1, net.rules.unbond_s)

    for call, amount_wei in [(net.calls.withdraw(), FEE), (net.calls.unstake(POOL), STAKE)]:
        with refused("no, thank you"):
            net.send(stubborn, call)
        for holder in (greedy, plain):
            expected = net.chain.balance(holder) + amount_wei
            net.send(holder, call)
            assert net.chain.balance(holder) == expected


FORGET = "    self.owed[msg.sender] = 0\n"
PAY = """    log Withdrawn(payee=msg.sender, amount_wei=amount_wei)
    raw_call(msg.sender, b"", value=amount_wei)
"""
MUTATIONS = {
    "pays before it forgets the debt": ("Market", FORGET + PAY, PAY + FORGET),
    "leaves a closed task open": ("Market", "    self.states[task] = CLOSED\n", ""),
    "keeps part of an appeal bond": ("Market", "APPEAL_BOND, unspent_wei", "APPEAL_BOND, 0"),
    "keeps a challenge for the next trainer": ("Market", "    state.challenges = 0\n", ""),
    "keeps the entry fee": ("Registry", "send(empty(address), fee_wei)", "pass"),
    "waits for ever for a reveal": ("Court", "check.sealed = 0", "pass"),
    "frees a stake on duty": ("Registry", "== NO_DUTIES,", ">= NO_DUTIES,"),
}


@pytest.fixture
def scratch_artifacts(net, tmp_path, monkeypatch):
    for module, name in [(artifact, "ARTIFACTS"), (build, "SOURCES")]:
        monkeypatch.setattr(module, name, shutil.copytree(getattr(module, name), tmp_path / name))
    artifact.load_artifact.cache_clear()
    yield
    artifact.load_artifact.cache_clear()


@pytest.mark.full
@pytest.mark.usefixtures("scratch_artifacts")
@pytest.mark.parametrize("mutation", MUTATIONS)
def test_the_properties_fail_on_a_contract_that(net, mutation):
    contract, original, broken = MUTATIONS[mutation]
    source = build.SOURCES / f"{contract}.vy"
    assert source.read_text().count(original) == 1
    source.write_text(source.read_text().replace(original, broken))
    (artifact.ARTIFACTS / f"{contract}.json").write_text(build.compile_contract(contract))

    mutant = Network(net.chain)
    with pytest.raises((AssertionError, RevertedError, pytest.fail.Exception)):
        explore(mutant, 60)
