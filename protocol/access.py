"""Access control for a task's files: who may download which, and when.

Every peer that holds a file applies the same rule.
"""

from protocol.ledger import Phase, Task
from protocol.messages import Item, Want
from protocol.votes import Verdict, median_ballot


def is_payable(task: Task) -> bool:
    """Whether the verdicts so far would pay the trainer.

    From then on the requester may download the work, to check it and perhaps appeal.
    """
    if not task.is_decided or task.outcome not in (None, Verdict.ACCEPTED):
        return False
    if any(check.verdict != Verdict.ACCEPTED for check in task.checks):
        return False
    # With no audit, a gain below the minimum is accepted by the group and still goes unpaid.
    median = median_ballot(task.checks[0].ballots)
    return task.terms.audited or (median is not None and median.gain_ppm >= task.terms.min_gain_ppm)


def is_entitled(task: Task, address: str, want: Want) -> bool:
    """Whether `address` may download this file in the task's present state."""
    groups = {at for at, check in enumerate(task.checks) if check.seat_of(address) is not None}
    checking = groups if task.phase == Phase.CHECKING else set()
    training = task.phase == Phase.TRAINING and address == task.trainer
    is_buyer = address == task.terms.requester and is_payable(task)
    match want.item:
        case Item.ANNOUNCEMENT:
            return True
        case Item.TRAINING_ROWS:
            return training
        case Item.START_ADAPTER:
            return training or bool(checking)
        case Item.HELD_OUT_ROWS:
            return 0 in checking
        case Item.ADAPTER:
            return bool(checking) or is_buyer
        case Item.OPENING:
            return want.group in checking or is_buyer
        case Item.STEP_ROOTS:
            return is_buyer
        case Item.REPORT:
            return task.is_decided and address in (task.terms.requester, task.trainer)
