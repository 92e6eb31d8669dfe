from types import SimpleNamespace

import pytest
import trio

from node.roles import verifier
from node.worker.messages import Finding
from protocol.errors import LocalError
from protocol.rules import DEVNET_RULES
from protocol.votes import Ballot, Reason, Verdict
from tests.node.fakes import HandChain

DEADLINE = 1000
ACCEPTED = Finding(Ballot(Verdict.ACCEPTED, Reason.PASSED), "")


async def check_with(inspect, monkeypatch):
    """The verdict, and the chain's time when it was reached."""

    async def obtain(_pin):
        return SimpleNamespace(folder=None)

    monkeypatch.setattr(verifier, "AuditRun", lambda **_: SimpleNamespace(run=inspect))
    chain, database = HandChain(), SimpleNamespace(get=lambda *_: "pin")
    chain.contracts = SimpleNamespace(rules=DEVNET_RULES)
    role = verifier.Verifier(
        chain=chain,
        messenger=SimpleNamespace(address="me"),
        blob_store=None,
        database=database,
        worker=None,
        model_cache=SimpleNamespace(obtain=obtain),
        tariff=None,
    )
    terms = SimpleNamespace(check_s=DEADLINE, pool=b"")
    task = SimpleNamespace(id=b"", terms=terms, checks=[SimpleNamespace(deadline=DEADLINE)])

    async def mine():
        while True:
            await trio.sleep(10)
            await chain.mine(10)

    async with verifier.background_tasks(mine):
        finding = await role.check(task, 0)
    return finding.ballot.verdict, chain.state.head.time


async def test_a_check_that_takes_too_long_still_leaves_time_to_vote(monkeypatch, autojump_clock):
    assert await check_with(trio.sleep_forever, monkeypatch) == (Verdict.UNDECIDED, DEADLINE - 50)


@pytest.mark.parametrize(("outage_s", "verdict"), [(25, Verdict.ACCEPTED), (35, Verdict.UNDECIDED)])
async def test_a_passing_fault_of_this_machine_is_waited_out(
    outage_s, verdict, monkeypatch, autojump_clock
):
    async def inspect():
        if trio.current_time() < outage_s:
            raise LocalError("the disk is full")
        return ACCEPTED

    assert (await check_with(inspect, monkeypatch))[0] == verdict
