"""What a party does with a verdict: dispute one claim, or waive so that the task settles."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from contracts.rpc import InsufficientFundsError, RevertedError
from node.chain.interface import ChainV2, wait_for_task
from node.common.concurrency import background_tasks
from protocol.ledger import Phase
from protocol.money import format_coins
from protocol.v2.claims import Claim
from protocol.v2.pay import deposit_wei
from protocol.v2.state import CourtPhase, TaskV2
from protocol.v2.votes import ClaimKind

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Objection:
    """A claim that this node has made sure of, and would put to a jury."""

    kind: ClaimKind
    claim: Claim | None  # None if the adapter itself is missing.
    why: str


Review = Callable[[TaskV2], Awaitable[Objection | None]]


async def dispute(chain: ChainV2, task: TaskV2, objection: Objection) -> None:
    """Dispute the verdict that `task` shows. Nothing happens if another dispute came first."""
    assert task.check
    claim, name = objection.claim, task.id.hex()[:8]
    shares, named = ([claim.share], claim.to_bytes()) if claim else ([], bytes(32))
    call = chain.contracts.dispute(
        task.terms, len(task.check.disputes), objection.kind, shares, named
    )
    logger.info("Task %s: disputing, because %s.", name, objection.why)
    try:
        await chain.send(call)
    except RevertedError as error:
        logger.info("Task %s: %s", name, error)
    except InsufficientFundsError:
        deposit = format_coins(deposit_wei(task.terms, chain.contracts.rules), 6)
        logger.warning("Task %s: this node lacks the %s that a dispute takes.", name, deposit)


async def answer_verdicts(chain: ChainV2, address: str, task_id: bytes, review: Review) -> None:
    """Review each of the task's verdicts as it comes. Runs until it is cancelled."""

    def is_awaited(task: TaskV2) -> bool:
        check = task.check if task.phase == Phase.CHECKING else None
        return (
            check is not None and check.phase == CourtPhase.DECIDED and address not in check.waived
        )

    async def answer(task: TaskV2) -> None:
        assert task.check
        if objection := await review(task):
            await dispute(chain, task, objection)
            return
        while is_awaited(chain.state.tasks[task_id]):
            # The last waiver also settles the task, for which it may have had too little gas.
            with suppress(RevertedError):
                await chain.send(chain.contracts.waive(task.terms, len(task.check.disputes)))
            await chain.changed()

    while True:
        task = await wait_for_task(chain, task_id, is_awaited)
        async with background_tasks(partial(answer, task)):
            await until_disputed(chain, task)


async def until_disputed(chain: ChainV2, task: TaskV2) -> None:
    """Wait until the task has had another dispute than those that `task` shows."""
    assert task.check
    seen = len(task.check.disputes)
    await wait_for_task(chain, task.id, lambda now: now.check and len(now.check.disputes) > seen)
