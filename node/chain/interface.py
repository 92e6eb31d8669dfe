"""What roles may ask of the chain."""

from collections.abc import Callable
from typing import Protocol

from contracts.binding import Call, Contracts
from node.chain.state import ChainState
from protocol.ledger import Task


class Chain(Protocol):
    state: ChainState
    contracts: Contracts

    async def changed(self) -> None:
        """Wait until `state` has taken in another block."""

    async def send(self, call: Call) -> bytes:
        """Returns its hash once `state` shows it, and waits out any outage once it is sent.

        Cancelling does not recall a transaction.
        """

    async def send_until_mined(self, call: Call) -> None:
        """The same, but only until it is mined: for a node that no longer follows the chain."""

    async def block_hash(self, number: int) -> bytes:
        """Waits for the block, if need be."""

    async def balance_wei(self) -> int: ...

    async def gas_price_wei(self) -> int: ...

    async def gas_used(self, task: Task) -> int: ...


async def wait_for(chain: Chain, condition: Callable[[], object]) -> None:
    while not condition():
        await chain.changed()


async def wait_for_task(chain: Chain, task_id: bytes, condition: Callable[[Task], object]) -> Task:
    await wait_for(chain, lambda: condition(chain.state.tasks[task_id]))
    return chain.state.tasks[task_id]
