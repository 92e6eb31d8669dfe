"""Run one task for each duty that the chain's state puts on this node."""

import logging
from collections.abc import Awaitable, Callable, Collection, Hashable
from typing import TypeVar

import trio

from node.chain.interface import Chain
from node.common.backoff import Backoff
from protocol.errors import PeertuneError

RETRY_S = 2.0
MAX_RETRY_S = 30.0
K = TypeVar("K", bound=Hashable)
logger = logging.getLogger(__name__)


async def reconcile(
    chain: Chain, duties: Callable[[], Collection[K]], perform: Callable[[K], Awaitable[None]]
) -> None:
    """Perform each duty once, and cancel it when it is a duty no longer.

    `perform` starts from what the chain and the home say, so it can be repeated after a failure
    and after a restart alike.
    """
    running: dict[K, trio.CancelScope] = {}

    async def run(duty: K, scope: trio.CancelScope) -> None:
        with scope:
            await retry_forever(lambda: perform(duty))

    async with trio.open_nursery() as nursery:
        while True:
            current = dict.fromkeys(duties())
            for duty in [duty for duty in running if duty not in current]:
                running.pop(duty).cancel()
            for duty in current:
                if duty not in running:
                    running[duty] = trio.CancelScope()
                    nursery.start_soon(run, duty, running[duty])
            await chain.changed()


async def retry_forever(action: Callable[[], Awaitable[None]]) -> None:
    """Repeat `action` until it succeeds. No one task's failure may take the node down."""
    backoff = Backoff(RETRY_S, MAX_RETRY_S)
    while True:
        try:
            return await action()
        except Exception as error:
            causes = _causes(error)
            if all(isinstance(cause, PeertuneError | OSError) for cause in causes):
                text = str(causes[0]).removesuffix(".")
                logger.warning("%s. Trying again in %.0f s.", text, backoff.delay_s)
            else:
                logger.exception("Unexpected failure. Trying again in %.0f s.", backoff.delay_s)
        await backoff.sleep()


def _causes(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [cause for inner in error.exceptions for cause in _causes(inner)]
    return [error]
