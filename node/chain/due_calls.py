"""Which calls a node should make to move a task on, and after how many others have had a try."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import cast

from contracts.binding import Call, Contracts
from contracts.binding_v2 import ContractsV2
from node.chain.interface import Chain
from protocol.hashing import HashStream
from protocol.ledger import Head, Task
from protocol.v1.deadlines import DeadlineCall, calls_to_try
from protocol.v2.deadlines import KeeperCall, due_call, late_parties, running_timer
from protocol.v2.state import TaskV2
from protocol.versions import AnyTask

# A seed lasts 256 blocks. After this many, a draw is every seat's business, or a requester that is
# also the trainer could let seeds lapse until it liked one.
_NEGLECTED_BLOCKS, _LAST_BLOCKS = 96, 224


@dataclass(frozen=True)
class DueCall:
    """One call that is due. `occasion` tells it from the same call at an earlier deadline."""

    call: Call
    turn: int
    occasion: Hashable = None


def due_calls(chain: Chain, task: AnyTask, address: str) -> Iterator[DueCall]:
    contracts, state = chain.contracts, chain.state
    if isinstance(task, TaskV2):
        is_seated = state.is_seated(task.terms.pool, address)
        return _of_version_2(
            cast(ContractsV2, contracts), task, state.head, address, is_seated=is_seated
        )
    return _of_version_1(cast(Contracts, contracts), task, state.head, address)


def _of_version_1(contracts: Contracts, task: Task, head: Head, address: str) -> Iterator[DueCall]:
    for kind, group in calls_to_try(task, head) if task.involves(address) else ():
        order = [task.terms.requester, task.trainer]
        match kind:
            case DeadlineCall.DRAW:
                # Whoever a lapse would cost goes first: on a fast chain, a seed lasts a minute.
                appellant = task.checks[group].appellant
                order = [appellant, *reversed(order)] if appellant else order[::-1]
                call = contracts.draw(task.terms, group)
            case DeadlineCall.ADVANCE_CHECK:
                call = contracts.advance_check(task.terms, group)
            case DeadlineCall.ADVANCE_TASK:
                call = contracts.advance(task.terms)
        yield DueCall(call, [*order, *task.verifiers].index(address))


def _of_version_2(
    contracts: ContractsV2, task: TaskV2, head: Head, address: str, *, is_seated: bool
) -> Iterator[DueCall]:
    due, timer = due_call(task, head), running_timer(task)
    if due is None or (timer and address in late_parties(task)):
        return
    order = list(dict.fromkeys([task.terms.requester, task.trainer, *task.verifiers]))
    occasion: Hashable = timer
    if task.check and due in (KeeperCall.DRAW_SEATS, KeeperCall.DRAW_JURY):
        occasion = asked_block = (task.check.open_dispute or task.check).asked_block
        if address not in order and is_seated:
            # Each seat waits its own time, so that few pay for the same call.
            stream = HashStream("keeper", task.id, address.encode())
            wait = _NEGLECTED_BLOCKS + stream.below(_LAST_BLOCKS - _NEGLECTED_BLOCKS)
            order = [address] if head.block > asked_block + wait else []
    if address in order:
        yield DueCall(contracts.keep(task.terms, due), order.index(address), occasion)
