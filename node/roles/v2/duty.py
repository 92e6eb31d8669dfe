"""What a seat and a juror have in common: the pool's model, retries, and giving up in time."""

import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import trio

from node.chain.interface import wait_for
from node.common.concurrency import background_tasks
from node.peer.model_cache import ModelCache
from node.roles.v2.evidence import AuditTools, UnfairTaskError
from node.store.database import Database
from protocol.errors import LocalError, PeertuneError
from protocol.model import ModelPin
from protocol.v2.deadlines import running_timer
from protocol.v2.state import TaskV2

_ATTEMPTS = 3

T = TypeVar("T")
logger = logging.getLogger(__name__)


class VotingDuty:
    """The base of the two ways in which a verifier votes."""

    def __init__(self, tools: AuditTools, database: Database, model_cache: ModelCache) -> None:
        self._tools = tools
        self._chain = tools.chain
        self._address = tools.messenger.address
        self._database = database
        self._model_cache = model_cache

    async def model_folder(self, task: TaskV2) -> Path:
        pin = self._database.get(ModelPin, task.terms.pool.hex())
        if pin is None:
            raise LocalError("this home does not know the pool's model")
        return (await self._model_cache.obtain(pin)).folder

    def _require_peers(self) -> None:
        """Call before saying that a file is missing, which a node that is cut off cannot know."""
        if not self._tools.messenger.has_peers():
            raise LocalError("this node has no peers to fetch the evidence from")

    async def _in_time(self, task: TaskV2, work: Callable[[], Awaitable[T]]) -> T | None:
        """Return what `work` finds, or None if this node must abstain, which costs nothing."""
        chain, name = self._chain, task.id.hex()[:8]
        rules = chain.contracts.rules

        def is_about_to_expire() -> bool:
            # Only a notice can expire. After a long silence the next call is another notice.
            timer = running_timer(chain.state.tasks[task.id])
            late_s = chain.state.head.time - timer.deadline if timer else 0
            return (
                bool(timer and timer.is_extended) and -rules.grace_s // 2 < late_s <= rules.grace_s
            )

        async def give_up_in_time() -> None:
            await wait_for(chain, is_about_to_expire)
            logger.warning("Task %s: there is no time left to check it.", name)
            nursery.cancel_scope.cancel()

        async with background_tasks(give_up_in_time) as nursery:
            for attempt in range(_ATTEMPTS):
                # A disk or a memory that is full now may not be for long.
                await trio.sleep(attempt * rules.min_check_s / 30)
                try:
                    return await work()
                except UnfairTaskError as error:
                    logger.info("Task %s: abstaining, as %s.", name, error)
                    break
                except (PeertuneError, OSError) as error:
                    logger.warning("Task %s: %s", name, error)
        return None
