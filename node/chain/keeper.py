"""Keeps this node's tasks moving past their deadlines, and collects what it is owed."""

from contextlib import suppress

import trio

from contracts.binding import Call
from contracts.rpc import RevertedError
from node.chain.interface import Chain
from node.chain.reconcile import reconcile
from protocol.deadlines import DeadlineCall, due_calls
from protocol.ledger import Task

# Anyone may make a move, so each waits its turn, and usually only one pays for it.
_TURN_S = 3.0
_Duty = tuple[bytes, DeadlineCall, int]


class Keeper:
    def __init__(self, chain: Chain, address: str) -> None:
        self._chain = chain
        self._address = address

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(reconcile, self._chain, self._moves, self._make_move)
            nursery.start_soon(reconcile, self._chain, self._debts, self._insist)

    def _moves(self) -> list[_Duty]:
        state = self._chain.state
        return [
            (task.id, move, group)
            for task in state.open_tasks.values()
            if task.involves(self._address)
            for move, group in due_calls(task, state.head)
        ]

    async def _make_move(self, duty: _Duty) -> None:
        task_id, move, group = duty
        task, contracts = self._chain.state.tasks[task_id], self._chain.contracts
        await trio.sleep(_TURN_S * self._turn(task, move))
        match move:
            case DeadlineCall.DRAW:
                call = contracts.draw(task.terms, group)
            case DeadlineCall.ADVANCE_CHECK:
                call = contracts.advance_check(task.terms, group)
            case DeadlineCall.ADVANCE_TASK:
                call = contracts.advance(task.terms)
        await self._insist(call)

    def _turn(self, task: Task, move: DeadlineCall) -> int:
        order = [task.terms.requester, task.trainer]
        if move == DeadlineCall.DRAW:
            order.reverse()  # A lapsed draw costs the trainer.
        order += task.verifiers
        return order.index(self._address)

    def _debts(self) -> list[Call]:
        owed = self._chain.state.owed_wei(self._address)
        return [self._chain.contracts.withdraw()] if owed else []

    async def _insist(self, call: Call) -> None:
        """Runs until the chain shows that the call is due no longer, which cancels it."""
        while True:
            with suppress(RevertedError):  # Somebody else was first.
                await self._chain.send(call)
            await trio.sleep(_TURN_S)
