"""The keeper, which moves this node's tasks past their deadlines and collects what it is owed."""

from contextlib import suppress

import trio

from contracts.binding import Call
from contracts.rpc import RevertedError
from node.chain.interface import Chain
from node.chain.reconcile import reconcile
from protocol.ledger import Task
from protocol.v1.deadlines import DeadlineCall, calls_to_try

# Anyone may make these calls, so each waits its turn, and usually only one pays for it.
_TURN_S = 3.0
_Duty = tuple[bytes, DeadlineCall, int]


class Keeper:
    """A service that makes the contract calls that fall due with time, and withdraws earnings.

    A contract does nothing by itself when a deadline passes: somebody must call it.
    """

    def __init__(self, chain: Chain, address: str) -> None:
        self._chain = chain
        self._address = address

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(reconcile, self._chain, self._due_calls, self._make_call)
            nursery.start_soon(
                reconcile, self._chain, self._withdrawals, self._send_until_cancelled
            )

    def _due_calls(self) -> list[_Duty]:
        state = self._chain.state
        return [
            (task.id, kind, group)
            for task in state.open_tasks.values()
            if task.involves(self._address)
            for kind, group in calls_to_try(task, state.head)
        ]

    async def _make_call(self, duty: _Duty) -> None:
        task_id, kind, group = duty
        task, contracts = self._chain.state.tasks[task_id], self._chain.contracts
        await trio.sleep(_TURN_S * self._turn(task, kind, group))
        match kind:
            case DeadlineCall.DRAW:
                call = contracts.draw(task.terms, group)
            case DeadlineCall.ADVANCE_CHECK:
                call = contracts.advance_check(task.terms, group)
            case DeadlineCall.ADVANCE_TASK:
                call = contracts.advance(task.terms)
        await self._send_until_cancelled(call)

    def _turn(self, task: Task, kind: DeadlineCall, group: int) -> int:
        """Return this node's position in the order in which the task's parties try the call."""
        order = [task.terms.requester, task.trainer]
        if kind == DeadlineCall.DRAW:
            # Whoever a lapse would cost goes first: on a fast chain, a seed lasts about a minute.
            appellant = task.checks[group].appellant
            order = [appellant, *reversed(order)] if appellant else order[::-1]
        order += task.verifiers
        return order.index(self._address)

    def _withdrawals(self) -> list[Call]:
        owed = self._chain.state.owed_wei(self._address)
        return [self._chain.contracts.withdraw()] if owed else []

    async def _send_until_cancelled(self, call: Call) -> None:
        """Send the call repeatedly. `reconcile` cancels this once the call is not due."""
        while True:
            with suppress(RevertedError):  # Somebody else was first.
                await self._chain.send(call)
            await trio.sleep(_TURN_S)
