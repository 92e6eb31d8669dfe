"""What a party does with a verdict: appeal it, or waive the appeal so that the task settles."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from contracts.rpc import RevertedError
from node.chain.interface import ChainV1, wait_for_task
from node.common.concurrency import background_tasks
from protocol.ledger import CheckPhase, Task

logger = logging.getLogger(__name__)


async def appeal(chain: ChainV1, task_id: bytes, group: int, grounds: str) -> None:
    task = chain.state.tasks[task_id]
    if task.checks[group].phase == CheckPhase.DECIDED:
        logger.info("Task %s: appealing, because %s.", task_id.hex()[:8], grounds)
        with suppress(RevertedError):  # Somebody else has, or the time has passed.
            await chain.send(chain.contracts.appeal(task.terms, group))


async def answer_verdicts(
    chain: ChainV1,
    address: str,
    task_id: bytes,
    grounds_for: Callable[[Task, int], Awaitable[str | None]],
) -> None:
    """Appeal each verdict that there are grounds to, and waive the rest.

    Each group has its own time to appeal, so each is answered as soon as it decides.
    """
    answered = [trio.Event() for _ in chain.state.tasks[task_id].checks]

    async def answer(group: int) -> None:
        task = await wait_for_task(chain, task_id, lambda task: task.checks[group].is_decided)
        if task.checks[group].phase == CheckPhase.DECIDED:
            grounds = await grounds_for(task, group)
            if grounds is not None:
                await appeal(chain, task_id, group, grounds)
        answered[group].set()

    async with background_tasks() as nursery:
        for group in range(len(answered)):
            nursery.start_soon(answer, group)
        for event in answered:
            await event.wait()

    task = await wait_for_task(chain, task_id, lambda task: task.is_decided)
    appealable = any(check.phase == CheckPhase.DECIDED for check in task.checks)
    if appealable and task.outcome is None and address not in task.waived:
        with suppress(RevertedError):  # An appeal came first.
            await chain.send(chain.contracts.waive(task.terms))
