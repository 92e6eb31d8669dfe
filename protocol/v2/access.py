"""Who may download which of a version 2 task's files, and when. Every holder applies this rule."""

from protocol.ledger import Phase
from protocol.messages import Item, Want
from protocol.v2.claims import Subject, parse_claim
from protocol.v2.state import Dispute, TaskV2
from protocol.v2.votes import ClaimKind
from protocol.votes import Verdict

_ITEMS = {Subject.STEP: Item.STEP, Subject.BLOCKS: Item.BLOCKS, Subject.ROW: Item.HELD_OUT_ROWS}


def is_payable(task: TaskV2) -> bool:
    """Whether the trainer is paid unless a jury finds against it.

    From then on the requester may download the work, and it waives only once it has.
    """
    check = task.check
    if check is None or check.verdict != Verdict.ACCEPTED:
        return False
    return task.terms.audited or check.gain_ppm >= task.terms.min_gain_ppm


def is_entitled(task: TaskV2, address: str, want: Want) -> bool:
    """Whether `address` may download this file in the task's present state."""
    check = task.check if task.phase == Phase.CHECKING else None
    shares = {at for at, x in enumerate(check.shares) if x.holder == address} if check else set()
    dispute = check.open_dispute if check else None
    if dispute and not any(x.holder == address and not x.is_gone for x in dispute.jurors):
        dispute = None
    is_checking = bool(shares or dispute)
    is_training = task.phase == Phase.TRAINING and address == task.trainer
    is_buyer = address == task.terms.requester and is_payable(task)
    is_in_claim = dispute is not None and _is_about(dispute, want)
    match want.item:
        case Item.ANNOUNCEMENT:
            return True
        case Item.TRAINING_ROWS:
            return is_training
        case Item.START_ADAPTER | Item.START_MOMENTS:
            return is_training or is_checking
        case Item.HELD_OUT_ROWS:
            return bool(shares) or is_in_claim
        case Item.ADAPTER | Item.MOMENTS | Item.LOG_SUMMARY:
            return is_checking or is_buyer
        case Item.STEP | Item.BLOCKS:
            return want.group in shares or is_in_claim or is_buyer
        case Item.REPORT:
            is_decided = task.check is not None and task.check.verdict is not None
            is_secret = check is not None and any(share.is_voting for share in check.shares)
            return is_decided and not is_secret and address in (task.terms.requester, task.trainer)
        case Item.OPENING | Item.STEP_ROOTS:
            return False


def _is_about(dispute: Dispute, want: Want) -> bool:
    if dispute.kind == ClaimKind.MISSING_ROWS:
        return want.item == Item.HELD_OUT_ROWS
    if dispute.kind == ClaimKind.MISSING_EVIDENCE:
        return want.item != Item.HELD_OUT_ROWS and want.group in dispute.shares
    claim = parse_claim(dispute.claim)
    if claim is None or _ITEMS.get(claim.subject) != want.item:
        return False
    if claim.subject == Subject.ROW:
        return dispute.kind == ClaimKind.MISREPORT
    return (want.group, want.position) == (claim.share, claim.position)
