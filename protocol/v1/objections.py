"""When the votes alone give a requester reason to appeal an accepted verdict."""

from protocol import pay
from protocol.ledger import Task
from protocol.rules import Rules
from protocol.v1 import pay as pay_v1
from protocol.votes import UNMEASURED_GAIN, Ballot, Judgement, Verdict, median_ballot

_REJECTIONS = (Verdict.WITHHELD, Verdict.MALFORMED, Verdict.FORGED)


def objection(task: Task, group: int, rules: Rules) -> str | None:
    """Say why the group's verdict is worth an appeal, if it is and the budget has room for one.

    One seat can raise a false alarm for the price of its fee, so the budget bounds the cost.
    """
    bond_wei = pay_v1.appeal_bond_wei(task.terms, rules)
    spent_wei = bond_wei * sum(
        # An earlier group's appeal may be on its way to the chain.
        check.appellant == task.terms.requester
        or (at < group and not check.appellant and _doubt(task, at, bond_wei) is not None)
        for at, check in enumerate(task.checks)
    )
    room_wei = task.escrow_wei - pay_v1.most_wei(task.terms, rules, task.price_wei) - spent_wei
    return _doubt(task, group, bond_wei) if bond_wei <= room_wei else None


def _doubt(task: Task, group: int, bond_wei: int) -> str | None:
    check = task.checks[group]
    if check.verdict != Verdict.ACCEPTED:
        return None
    # A seat that stands to lose its stake appeals by itself, unless it did lie.
    dissent = [seat.ballot for seat in check.seats if seat.judgement != Judgement.LIED]
    if any(ballot and ballot.verdict in _REJECTIONS for ballot in dissent):
        return "a verifier did not accept the work"
    measured = median_ballot(ballot for ballot in check.ballots if ballot.loss_before)
    if group == 0 and measured and overpaid_wei(task, measured) > bond_wei:
        return "most verifiers report no held-out loss, though one had the rows"
    return None


def overpaid_wei(task: Task, measured: Ballot) -> int:
    """Return what votes that report no loss add to the trainer's pay, if `measured` is right."""
    median = median_ballot(task.checks[0].ballots)
    if median is None or median.gain_ppm != UNMEASURED_GAIN:
        return 0
    return _pay_wei(task, median.gain_ppm) - _pay_wei(task, measured.gain_ppm)


def _pay_wei(task: Task, gain_ppm: int) -> int:
    assert task.commitment
    terms, steps_done = task.terms, task.commitment.steps_done
    if not terms.audited and gain_ppm < terms.min_gain_ppm:
        return 0
    return sum(pay.earned_wei(terms, task.price_wei, steps_done, pay.quality_ppm(terms, gain_ppm)))
