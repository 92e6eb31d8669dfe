"""What roles may ask of the chain."""

from collections.abc import Callable
from typing import Protocol

from contracts.binding import Call, Contracts
from node.chain.state import ChainState
from protocol.ledger import Task


class Chain(Protocol):
    """The chain as roles use it: its state so far, and a way to send transactions."""

    state: ChainState
    contracts: Contracts

    async def changed(self) -> None:
        """Wait until `state` has taken in another block."""

    async def send(self, call: Call) -> bytes:
        """Send a transaction, wait until `state` shows it, and return its hash.

        Once it is sent, any outage is waited out. Cancelling does not recall it.
        """

    async def send_until_mined(self, call: Call) -> None:
        """Send a transaction, and wait only until it is mined.

        This is for a node that has stopped following the chain.
        """

    async def block_hash(self, number: int) -> bytes:
        """Return a block's hash, waiting for the block if need be."""

    async def balance_wei(self) -> int: ...

    async def gas_price_wei(self) -> int: ...

    async def gas_used(self, task: Task) -> int: ...


async def wait_for(chain: Chain, condition: Callable[[], object]) -> None:
    """Wait until `condition` holds, trying it again after each block."""
    while not condition():
        await chain.changed()


async def wait_for_task(chain: Chain, task_id: bytes, condition: Callable[[Task], object]) -> Task:
    """Wait until the task meets `condition`, and return it."""
    await wait_for(chain, lambda: condition(chain.state.tasks[task_id]))
    return chain.state.tasks[task_id]
