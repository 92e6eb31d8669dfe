"""The keeper draws at once, and for as long as the contract might allow it."""

from types import SimpleNamespace

import pytest
import trio

from contracts.rpc import RevertedError
from node.chain.keeper import Keeper
from node.common.concurrency import background_tasks
from protocol.ledger import Check, CheckPhase, Head, Phase, Seat
from tests.node.fakes import HandChain
from tests.node.markets import add_task, address

DEADLINE = 1800


async def first_second(who, head, **check):
    """The calls that a node tries in its first second, on a chain that refuses them all."""
    chain, tried = HandChain(), set()

    async def send(call):
        tried.add(call)
        raise RevertedError("not yet")

    chain.send, chain.state.head = send, head
    chain.contracts = SimpleNamespace(draw=lambda *_: "draw", advance_check=lambda *_: "advance")
    checks = (Check(CheckPhase.DRAWING, DEADLINE, frozen_block=10, **check),)
    add_task(chain.state, "requester", "trainer", phase=Phase.CHECKING, checks=checks)
    async with background_tasks(Keeper(chain, address(who)).run):
        await trio.sleep(1)
    return tried


@pytest.mark.parametrize(
    ("head", "draws"),
    [(Head(11, 1), True), (Head(10 + 4 * 65, 65), True), (Head(8000, DEADLINE), False)],
    ids=["at once", "after 256 blocks of a rollup", "at the deadline"],
)
async def test_the_trainer_tries_to_draw_until_the_time_is_up(head, draws, autojump_clock):
    assert ("draw" in await first_second("trainer", head)) == draws


async def test_a_seat_that_appeals_draws_without_waiting_its_turn(autojump_clock):
    seats = (Seat(address("seat"), on_appeal=False),)
    assert await first_second("seat", Head(11, 1), seats=seats) == set()
    appealed = {"seats": seats, "appellant": address("seat")}
    assert await first_second("seat", Head(11, 1), **appealed) == {"draw"}
