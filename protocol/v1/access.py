"""Access control for a task's files: who may download which, and when.

Every peer that holds a file applies the same rule.
"""

from protocol.ledger import CheckPhase, Phase, Task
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
    return task.terms.audited or _reaches_minimum_gain(task)


def _reaches_minimum_gain(task: Task) -> bool:
    """With no audit, a gain below the minimum is accepted by the group and still goes unpaid."""
    check, least_ppm = task.checks[0], task.terms.min_gain_ppm
    median = median_ballot(check.ballots)
    if median is None or median.gain_ppm < least_ppm:
        return False
    if task.outcome or check.phase == CheckPhase.FINAL or task.terms.requester in task.waived:
        return True
    # A requester that kept the held-out rows back could still show them to an appeal.
    gains = (ballot.gain_ppm for ballot in check.ballots if ballot.loss_before)
    return max(gains, default=0) >= least_ppm


def forfeited_held_out_rows(task: Task) -> bool:
    """Whether an unaudited task's first seats all accepted it without the held-out rows.

    An older node serves the adapter then, so the rows must not void the pay by turning up later.
    """
    check = task.checks[0]
    if task.terms.audited or check.verdict != Verdict.ACCEPTED:
        return False
    # Every one, or two seats could spare a useless adapter its measurement.
    first = (seat.ballot for seat in check.seats if seat.ballot and not seat.on_appeal)
    return all(ballot.verdict == Verdict.ACCEPTED and not ballot.loss_before for ballot in first)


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
        case _:
            return False
