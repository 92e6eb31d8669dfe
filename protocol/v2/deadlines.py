"""The call that anyone may make to move a version 2 task on."""

from enum import Enum, auto

from protocol.ledger import Head, Phase
from protocol.v2.state import CourtPhase, JuryPhase, TaskV2, Timer


class KeeperCall(Enum):
    """A contract call that needs no standing: a draw, a notice, or the end of a phase."""

    DRAW_SEATS = auto()
    DRAW_JURY = auto()
    ADVANCE_CHECK = auto()
    ADVANCE_JURY = auto()
    ADVANCE_TASK = auto()


def running_timer(task: TaskV2) -> Timer | None:
    """Return the deadline that the task waits for, unless it waits only for a call."""
    if task.phase == Phase.CLOSED:
        return None
    if task.check is None:
        return task.challenge or task.timer
    if task.check.phase == CourtPhase.DISPUTED:
        dispute = task.check.disputes[-1]
        is_voting = dispute.phase in (JuryPhase.COMMITTING, JuryPhase.REVEALING)
        return dispute.timer if is_voting else None
    return None if task.check.phase in (CourtPhase.DRAWING, CourtPhase.FINAL) else task.check.timer


def due_call(task: TaskV2, head: Head) -> KeeperCall | None:
    """Return the call that the next block would accept, if there is one."""
    timer, check = running_timer(task), task.check
    if task.phase == Phase.CLOSED or (timer and head.time <= timer.deadline):
        return None
    if check is None or check.phase >= CourtPhase.DECIDED:
        return KeeperCall.ADVANCE_TASK
    if check.phase == CourtPhase.DRAWING:
        return KeeperCall.DRAW_SEATS if head.block >= check.ticket else None
    if check.phase != CourtPhase.DISPUTED:
        return KeeperCall.ADVANCE_CHECK
    dispute = check.disputes[-1]
    if dispute.phase == JuryPhase.DRAWING:
        return KeeperCall.DRAW_JURY if head.block >= dispute.ticket else None
    return KeeperCall.ADVANCE_JURY if timer else KeeperCall.ADVANCE_TASK


def late_parties(task: TaskV2) -> set[str | None]:
    """Return those whom the running deadline would penalise."""
    check = task.check
    if check is None:
        return {task.trainer} if task.phase == Phase.TRAINING else set()
    if dispute := check.open_dispute:
        is_revealing = dispute.phase == JuryPhase.REVEALING
        jurors = (x for x in dispute.jurors if not x.is_gone and x.finding is None)
        return {x.holder for x in jurors if x.committed == is_revealing}
    is_revealing = check.phase == CourtPhase.REVEALING
    return {x.holder for x in check.shares if x.is_voting and x.committed == is_revealing}
