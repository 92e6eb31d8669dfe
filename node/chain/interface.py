"""What roles may ask of the chain."""

from collections.abc import Callable
from typing import Protocol

from typing_extensions import TypeVar

from contracts.binding import Call, Contracts
from contracts.binding_v2 import AnyContracts, ContractsV2
from node.chain.state import ChainState, T_co
from protocol.ledger import Task
from protocol.v2.state import TaskV2
from protocol.versions import AnyTask

C_co = TypeVar("C_co", bound=AnyContracts, default=AnyContracts, covariant=True)
T = TypeVar("T", bound=AnyTask)


class Chain(Protocol[T_co, C_co]):
    """The chain as roles use it: its state so far, and a way to send transactions."""

    @property
    def state(self) -> ChainState[T_co]: ...

    @property
    def contracts(self) -> C_co: ...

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

    async def gas_used(self, task: AnyTask) -> int: ...


# For code that runs only on one version, and looks only at open tasks.
ChainV1 = Chain[Task, Contracts]
ChainV2 = Chain[TaskV2, ContractsV2]


def contracts_of(chain: Chain, version: int) -> AnyContracts:
    """Return the contracts that a job of this version ran on: an upgrade keeps the old jobs."""
    is_current = version == chain.state.version
    return chain.contracts if is_current else chain.contracts.predecessor or chain.contracts


async def wait_for(chain: Chain, condition: Callable[[], object]) -> None:
    """Wait until `condition` holds, trying it again after each block."""
    while not condition():
        await chain.changed()


async def wait_for_task(chain: Chain[T], task_id: bytes, condition: Callable[[T], object]) -> T:
    """Wait until the task meets `condition`, and return it."""
    await wait_for(chain, lambda: condition(chain.state.tasks[task_id]))
    return chain.state.tasks[task_id]
