"""The keeper, which moves this node's tasks past their deadlines and collects what it is owed."""

from contextlib import suppress

import trio

from contracts.binding import Call
from contracts.rpc import RevertedError
from node.chain.due_calls import DueCall, due_calls
from node.chain.interface import Chain
from node.chain.reconcile import reconcile

# Anyone may make these calls, so each waits its turn, and usually only one pays for it.
_TURN_S = 3.0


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

    def _due_calls(self) -> list[DueCall]:
        tasks = self._chain.state.open_tasks.values()
        return [due for task in tasks for due in due_calls(self._chain, task, self._address)]

    async def _make_call(self, due: DueCall) -> None:
        await trio.sleep(_TURN_S * due.turn)
        await self._send_until_cancelled(due.call)

    def _withdrawals(self) -> list[Call]:
        owed = self._chain.state.owed_wei(self._address)
        return [self._chain.contracts.withdraw()] if owed else []

    async def _send_until_cancelled(self, call: Call) -> None:
        """Send the call repeatedly. `reconcile` cancels this once the call is not due."""
        while True:
            with suppress(RevertedError):  # Somebody else was first.
                await self._chain.send(call)
            await trio.sleep(_TURN_S)
