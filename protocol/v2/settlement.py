"""A check that the contracts could have settled a version 2 task as its receipt says."""

from collections import Counter

from protocol.ledger import Phase, Purpose
from protocol.money import PPM
from protocol.pay import earned_wei, quality_ppm
from protocol.v2.rules import RulesV2
from protocol.v2.state import CheckV2, Dispute, TaskV2
from protocol.v2.terms import least_budget_wei
from protocol.v2.votes import ClaimKind, JuryOutcome
from protocol.votes import Verdict

_REJECTIONS = {ClaimKind.FORGERY: Verdict.FORGED, ClaimKind.MISSING_EVIDENCE: Verdict.WITHHELD}


def fault_in_settlement(task: TaskV2, rules: RulesV2) -> str | None:
    """Say why the verdict or the pay does not follow from the votes, if there is a reason."""
    terms, check = task.terms, task.check
    if task.phase != Phase.CLOSED or task.outcome is None:
        return "the task is not settled"
    if not (terms.min_gain_ppm < terms.target_gain_ppm and 1 <= terms.base_steps <= terms.steps):
        return "the contracts would not have taken these terms"
    if sum(x.amount_wei for x in task.deposits) != sum(x.amount_wei for x in task.payments):
        return "what was paid out is not what was paid in"
    if check is None or task.commitment is None:
        is_untrained = task.outcome in (Verdict.CANCELLED, Verdict.EXPIRED)
        is_bare = check is None and task.commitment is None
        return None if is_untrained and is_bare else "the outcome needs a check"
    if len(check.shares) != terms.seats or not rules.min_seats <= terms.seats:
        return "the check has the wrong number of shares"
    if {terms.requester, task.trainer} & set(task.verifiers):
        return "a party checked its own task"
    if least_budget_wei(terms, rules, task.price_wei) > terms.budget_wei:
        return "the price is over the budget"
    if check.gain_ppm != _gain_ppm(check):
        return "the gain does not follow from the ballots"
    if not all(map(_has_its_majority, check.disputes)):
        return "a ruling does not follow from its jurors' findings"
    if task.outcome not in _outcomes(task, check):
        return "the outcome does not follow from the ballots and the disputes"
    return _fault_in_pay(task, rules, check)


def _has_its_majority(dispute: Dispute) -> bool:
    for_it, against = dispute.votes
    leads = {JuryOutcome.UPHELD: for_it - against, JuryOutcome.DISMISSED: against - for_it}
    return dispute.outcome is not None and leads.get(dispute.outcome, 1) > 0


def _gain_ppm(check: CheckV2) -> int:
    if check.were_rows_withheld:
        return PPM
    before = sum(ballot.loss_before for ballot in check.passed.values())
    after = sum(ballot.loss_after for ballot in check.passed.values())
    return (before - after) * PPM // before if before > after else 0


def _outcomes(task: TaskV2, check: CheckV2) -> set[Verdict]:
    upheld = [x.kind for x in check.disputes if x.outcome == JuryOutcome.UPHELD]
    if rejections := {_REJECTIONS[kind] for kind in upheld if kind in _REJECTIONS}:
        return rejections
    is_helpful = task.terms.audited or check.gain_ppm >= task.terms.min_gain_ppm
    accepted = Verdict.ACCEPTED if is_helpful else Verdict.UNHELPFUL
    # An acceptance stands if a share is later taken from its seat, and nobody can take it over.
    were_passed = {x.share for x in check.former_seats if x.ballot and not x.ballot.objection}
    has_majority = 2 * len(were_passed.union(check.passed)) > len(check.shares)
    return {Verdict.UNDECIDED, accepted} if has_majority else {Verdict.UNDECIDED}


def _fault_in_pay(task: TaskV2, rules: RulesV2, check: CheckV2) -> str | None:
    assert task.commitment
    terms, expected, quality = task.terms, Counter[tuple[str | None, Purpose]](), 0
    if task.outcome == Verdict.ACCEPTED:
        quality = quality_ppm(terms, check.gain_ppm)
        base_wei, bonus_wei = earned_wei(terms, task.price_wei, task.commitment.steps_done, quality)
        expected[task.trainer, Purpose.BASE] = base_wei
        expected[task.trainer, Purpose.BONUS] = bonus_wei
    least_wei = (terms.check_s + terms.jury_s + terms.dispute_s) * rules.hold_wei_per_s
    for share in check.shares if task.outcome != Verdict.UNDECIDED else ():
        work_wei = terms.share_fee_wei * share.ballot.work_ppm // PPM if share.ballot else 0
        if share.holder:
            expected[share.holder, Purpose.FEE] += max(terms.flat_fee_wei + work_wei, least_wei)
    paid = Counter[tuple[str | None, Purpose]]()
    for payment in task.payments:
        if payment.purpose in (Purpose.BASE, Purpose.BONUS, Purpose.FEE):
            paid[payment.payee, payment.purpose] += payment.amount_wei
    is_right = paid == expected and task.quality_ppm == quality
    return None if is_right else "the pay does not follow from the terms and the ballots"
