"""The calls that anyone may make to move a task on, given the chain's latest block."""

from enum import Enum, auto

from protocol.ledger import Check, CheckPhase, Head, Phase, Task

_BLOCKHASH_WINDOW = 256


class DeadlineCall(Enum):
    """A contract call that anyone may make once it is due: to draw verifiers, or to end a phase."""

    DRAW = auto()
    ADVANCE_CHECK = auto()
    ADVANCE_TASK = auto()


def due_calls(task: Task, head: Head) -> list[tuple[DeadlineCall, int]]:
    """List the calls that the next block would accept, each with the group that it concerns."""
    if task.phase == Phase.CLOSED:
        return []
    if task.phase != Phase.CHECKING:
        return [(DeadlineCall.ADVANCE_TASK, 0)] if head.time > task.deadline else []
    if all(_is_final(check, head) for check in task.checks):
        return [(DeadlineCall.ADVANCE_TASK, 0)]

    calls = []
    for group, check in enumerate(task.checks):
        drawing = check.phase == CheckPhase.DRAWING
        seed_lost = drawing and head.block > check.frozen_block + _BLOCKHASH_WINDOW
        if not check.is_decided and (head.time > check.deadline or seed_lost):
            calls.append((DeadlineCall.ADVANCE_CHECK, group))
        elif drawing and head.block > check.frozen_block and head.time < check.deadline:
            calls.append((DeadlineCall.DRAW, group))
    return calls


def calls_to_try(task: Task, head: Head) -> list[tuple[DeadlineCall, int]]:
    """List the due calls, and each draw whose seed is lost only by the count of blocks.

    On some rollups a contract counts the parent chain's blocks, which come far more slowly than
    those that a node sees. A call that would revert is never sent, so trying costs nothing.
    """
    calls = due_calls(task, head)
    return calls + [
        (DeadlineCall.DRAW, group)
        for kind, group in calls
        if kind == DeadlineCall.ADVANCE_CHECK
        and task.checks[group].phase == CheckPhase.DRAWING
        and head.time < task.checks[group].deadline
    ]


def _is_final(check: Check, head: Head) -> bool:
    lapsed = check.phase == CheckPhase.DECIDED and head.time > check.deadline
    return lapsed or check.phase == CheckPhase.FINAL
