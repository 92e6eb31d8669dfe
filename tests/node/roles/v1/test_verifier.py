from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
import trio
from msgspec.structs import replace

from node.roles.v1 import verifier
from node.worker.messages import Finding
from protocol.errors import LocalError
from protocol.ledger import Check, CheckPhase, Phase, Seat
from protocol.rules import DEVNET_RULES
from protocol.votes import Ballot, Judgement, Reason, Verdict
from tests.node.fakes import HandChain
from tests.node.markets import add_task, terms_of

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


STAKE = DEVNET_RULES.stake_wei
FORGED, WITHHELD = Ballot(Verdict.FORGED, Reason.STEP), Ballot(Verdict.WITHHELD, Reason.NOT_OPENED)


@pytest.mark.parametrize(
    ("ballot", "judgement", "bond_wei", "node", "appeals"),
    [
        (FORGED, Judgement.UNPAID, STAKE, {}, True),
        (FORGED, Judgement.UNPAID, STAKE + 4, {}, False),
        (FORGED, Judgement.UNPAID, STAKE, {"balance_wei": STAKE}, False),
        (FORGED, Judgement.LIED, STAKE, {"balance_wei": STAKE}, True),
        (WITHHELD, Judgement.UNPAID, STAKE // 10, {}, True),
        (WITHHELD, Judgement.UNPAID, STAKE // 10 + 4, {}, False),
        (WITHHELD, Judgement.UNPAID, 4, {"has_peers": False}, False),
        (Ballot(Verdict.UNDECIDED, Reason.OWN_FAILURE), Judgement.UNPAID, 4, {}, False),
    ],
)
async def test_what_an_outvoted_seat_risks_on_an_appeal(
    ballot, judgement, bond_wei, node, appeals, monkeypatch
):
    chain = HandChain()
    chain.contracts = SimpleNamespace(rules=DEVNET_RULES, appeal=lambda *_: "appeal")
    chain.balance_wei = AsyncMock(return_value=node.get("balance_wei", 100 * STAKE))
    chain.gas_price_wei, chain.send = AsyncMock(return_value=1), AsyncMock()
    seats = (Seat("me", False, True, ballot, judgement),)
    task = add_task(
        chain.state,
        "requester",
        phase=Phase.CHECKING,
        terms=replace(terms_of("requester"), fee_wei=bond_wei // 4),
        checks=(Check(CheckPhase.DECIDED, 0, 0, seats, verdict=Verdict.ACCEPTED),),
    )
    role = verifier.Verifier(
        chain=chain,
        messenger=SimpleNamespace(address="me", has_peers=lambda: node.get("has_peers", True)),
        blob_store=None,
        database=SimpleNamespace(get=lambda *_: verifier.Vote(Finding(ballot, ""), bytes(32))),
        worker=None,
        model_cache=None,
        tariff=None,
    )
    monkeypatch.setattr(role, "_write_report", lambda *_: None)
    await role._vote((task.id, 0, 0))

    assert chain.send.called == appeals
