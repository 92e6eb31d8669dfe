"""Who may have which of a task's files, and when. Every holder of a file applies the same rule."""

from protocol.ledger import Phase, Task
from protocol.messages import Item, Want
from protocol.votes import Verdict


def is_entitled(task: Task, address: str, want: Want) -> bool:
    groups = {at for at, check in enumerate(task.checks) if check.seat_of(address) is not None}
    checking = groups if task.phase == Phase.CHECKING else set()
    training = task.phase == Phase.TRAINING and address == task.trainer
    # The price is locked in by now, and the requester may want to repeat the check and appeal.
    bought = (
        address == task.terms.requester
        and task.is_decided
        and all(check.verdict == Verdict.ACCEPTED for check in task.checks)
        and task.outcome in (None, Verdict.ACCEPTED)
    )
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
            return bool(checking) or bought
        case Item.OPENING:
            return want.group in checking or bought
        case Item.REPORT:
            return task.is_decided and address in (task.terms.requester, task.trainer)
