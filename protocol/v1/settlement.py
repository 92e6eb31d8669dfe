"""A check that the contracts could have settled a task as its record in a receipt says."""

from collections.abc import Iterator
from itertools import product

from protocol.ledger import Check, Deposit, Lapse, Payment, Phase, Purpose, Seat, Task
from protocol.money import NOBODY, PPM
from protocol.pay import earned_wei, quality_ppm
from protocol.rules import MAX_BONUS_PPM, MAX_CHALLENGES, MAX_GROUPS, MAX_PHASE_S, TRAINERS, Rules
from protocol.v1.pay import bond_wei, fees_wei, most_wei
from protocol.votes import (
    BOUND,
    MAX_DISTANCE,
    UNMEASURED_GAIN,
    Judgement,
    Verdict,
    majority,
    median_ballot,
)
from protocol.witness import disputes

# The contracts' own numbers.
_WITHDRAWAL_FEE_PPM = 10_000
_PENALTY_PPM = {Judgement.ABSENT: 100_000, Judgement.LAZY: 500_000, Judgement.LIED: PPM}
_DISTANCES = {
    Verdict.ACCEPTED: range(BOUND + 1),
    Verdict.FORGED: range(BOUND + 1, MAX_DISTANCE + 1),
    Verdict.MALFORMED: range(MAX_DISTANCE, MAX_DISTANCE + 1),
    Verdict.WITHHELD: range(1),
    Verdict.UNDECIDED: range(1),
}


class _Impossible(Exception):
    pass


def fault_in_settlement(task: Task, rules: Rules) -> str | None:
    """Say why the contracts could not have produced this record, if there is a reason."""
    try:
        _require(task.phase == Phase.CLOSED and task.outcome is not None, "the task is not settled")
        _check_terms(task, rules)
        for check in task.checks:
            _check_seats(task, check, rules)
            _check_votes(task, check, rules)
        _check_outcome(task)
        _check_times(task, rules)
        _check_money(task, rules)
    except _Impossible as fault:
        return str(fault)
    return None


def _check_terms(task: Task, rules: Rules) -> None:
    terms = task.terms
    gains = terms.min_gain_ppm < terms.target_gain_ppm <= PPM and terms.bonus_ppm <= MAX_BONUS_PPM
    steps = 1 <= terms.base_steps <= terms.steps < 2**24
    budget = fees_wei(terms, rules) < terms.budget_wei < 2**128
    times = (
        rules.min_check_s <= terms.check_s
        and rules.min_appeal_s <= terms.appeal_s
        and max(terms.train_s, terms.check_s, terms.appeal_s) <= MAX_PHASE_S
    )
    postable = gains and steps and budget and times and terms.pool != TRAINERS
    _require(postable, "the terms could not have been posted")
    if task.commitment is None:
        _require(not task.checks, "nothing was committed to be checked")
        return
    whole = 1 <= len(task.checks) == terms.groups <= MAX_GROUPS
    _require(whole, "the groups are not those of the terms")
    _require(task.commitment.steps_done <= terms.steps, "more steps were done than agreed")
    hired = task.trainer is not None and task.trainer.lower() != terms.requester.lower()
    _require(hired and task.price_wei > 0, "no trainer was hired")


def _check_seats(task: Task, check: Check, rules: Rules) -> None:
    parties = [task.terms.requester, str(task.trainer), *(seat.holder for seat in check.seats)]
    distinct = len({address.lower() for address in parties}) == len(parties)
    _require(distinct, "a seat is held by a party, or is counted twice")
    # Each seat of each round can be replaced once, and then only one of the two votes.
    appeal_size = 0 if check.appellant is None else rules.appeal_size
    for on_appeal, size in ((False, rules.group_size), (True, appeal_size)):
        seats = [seat for seat in check.seats if seat.on_appeal == on_appeal]
        fits = len(seats) <= 2 * size and sum(seat.committed for seat in seats) <= size
        _require(fits, "a group has more seats than the rules allow")


def _check_votes(task: Task, check: Check, rules: Rules) -> None:
    for seat in check.seats:
        if seat.ballot is not None:
            coherent = seat.ballot.distance in _DISTANCES.get(seat.ballot.verdict, ())
            _require(seat.committed and coherent, "a vote could not have been revealed")
    undrawn = check.verdict == Verdict.UNDRAWN and not check.seats and check.appellant is None
    counted = check.verdict == majority(check.ballots, rules.group_size)
    _require(check.is_decided and (undrawn or counted), "a verdict is not its votes' majority")
    for seat in check.seats:
        earned = seat.judgement in _judgements(seat, check, task.terms.half_precision)
        _require(earned, "a seat's judgement does not follow from the votes")


def _judgements(seat: Seat, check: Check, half_precision: bool) -> set[Judgement]:
    """Return what the seat can have earned.

    How far an outvoted or appealed vote was out is left open.
    """
    ballot, verdict = seat.ballot, check.verdict
    if ballot is None:
        return {Judgement.ABSENT}
    outvoted = (ballot.verdict == Verdict.ACCEPTED) != (verdict == Verdict.ACCEPTED)
    if Verdict.UNDECIDED in (ballot.verdict, verdict):
        return {Judgement.UNPAID}
    if Verdict.WITHHELD in (ballot.verdict, verdict):
        return {Judgement.UNPAID if outvoted or verdict != Verdict.WITHHELD else Judgement.PAID}
    if outvoted:
        return {Judgement.PAID, Judgement.UNPAID, Judgement.LIED}
    if verdict != Verdict.ACCEPTED:
        return {Judgement.PAID}
    if check.appellant is not None:
        return {Judgement.PAID, Judgement.UNPAID, Judgement.LAZY}
    measured = [each for each in check.ballots if each.is_measured]
    skipped_quality = ballot.gain_ppm == UNMEASURED_GAIN != _gain_ppm(check)
    unpaid = skipped_quality or disputes(ballot, measured, half_precision)
    return {Judgement.UNPAID if unpaid else Judgement.PAID}


def _check_outcome(task: Task) -> None:
    possible, quality = [Verdict.CANCELLED, Verdict.EXPIRED], 0
    if task.checks:
        possible = [max(check.verdict or Verdict.UNDECIDED for check in task.checks)]
    if possible == [Verdict.ACCEPTED]:
        gain_ppm = _gain_ppm(task.checks[0])
        quality = quality_ppm(task.terms, gain_ppm)
        if not task.terms.audited and gain_ppm < task.terms.min_gain_ppm:
            possible = [Verdict.UNHELPFUL]
    _require(task.outcome in possible, "the outcome does not follow from the verdicts")
    _require(task.quality_ppm == quality, "the quality does not follow from the median gain")


def _check_times(task: Task, rules: Rules) -> None:
    """Refuse times that cannot be true. Only the chain can show that the others are."""
    terms, offered_at = task.terms, _check_attempts(task, rules)
    if task.commitment is None:
        untrained = not (task.challenges or task.cut_s or task.trained_s)
        _require(untrained, "a trainer that was never bonded has a record of training")
        _require(offered_at <= task.closed_at, "the task closed before its last attempt ended")
        lapsed = task.trainer is None and task.closed_at > task.deadline
        _require(lapsed or task.outcome != Verdict.EXPIRED, "the task expired before its time")
        return

    min_challenges = 1 if task.cut_s else 0
    challenged = min_challenges <= task.challenges <= _max_challenges(task, rules)
    _require(challenged, "the challenges could not have been made")
    bonded_at = task.train_by - terms.train_s
    committed_at = bonded_at + task.trained_s
    in_time = offered_at <= bonded_at and committed_at <= min(task.deadline, task.closed_at)
    _require(in_time, "the training does not fit between its deadlines")


def _check_attempts(task: Task, rules: Rules) -> int:
    """Check the failed attempts, and return when the last of them ended."""
    waited_s = {
        Lapse.NOT_ACCEPTED: rules.accept_s + 1,
        Lapse.TIMED_OUT: task.terms.train_s + 1,
        Lapse.STALLED: rules.accept_s + 1,
    }
    offered_at = 0
    for attempt in task.attempts:
        hired = attempt.trainer.lower() != task.terms.requester.lower()
        caused = attempt.lapse != Lapse.STALLED or _max_challenges(task, rules) > 0
        in_time = attempt.time >= offered_at + waited_s.get(attempt.lapse, 0)
        _require(hired and caused and in_time, "an earlier attempt could not have ended as it says")
        offered_at = attempt.time
    return offered_at


def _max_challenges(task: Task, rules: Rules) -> int:
    return MAX_CHALLENGES if task.terms.train_s > rules.accept_s else 0


def _gain_ppm(check: Check) -> int:
    median = median_ballot(check.ballots)
    return median.gain_ppm if median else 0


def _check_money(task: Task, rules: Rules) -> None:
    terms, deposits, payments = task.terms, iter(task.deposits), iter(task.payments)
    _take(deposits, terms.requester, "budget", terms.budget_wei, terms.budget_wei)
    escrow_wei = terms.budget_wei - _burned_by_attempts_wei(task, rules, deposits, payments)
    if task.trainer is not None:
        _require(most_wei(terms, rules, task.price_wei) <= escrow_wei, "the price is over budget")
    if task.checks:
        bond = bond_wei(terms, rules, task.price_wei)
        _take(deposits, str(task.trainer), "bond", bond, bond)

    # Groups are appealed in any order. Penalties come last, in the order of the seats.
    appellants = [check.appellant for check in task.checks if check.appellant is not None]
    appeal_bonds = [next(deposits, None) for _ in appellants]
    for appellant in appellants:
        deposit = Deposit(appellant, "appeal bond", rules.appeal_size * terms.fee_wei)
        _require(deposit in appeal_bonds, "an appeal has no bond")
        appeal_bonds.remove(deposit)
    penalties = [_penalties_wei(check, rules, deposits) for check in task.checks]
    _require(next(deposits, None) is None, "a deposit is unexplained")

    # The record does not keep the first round's count, so an appeal may or may not be upheld.
    options = [(False,) if check.appellant is None else (False, True) for check in task.checks]
    possible = (
        [due for due in _settle(task, rules, escrow_wei, penalties, upheld) if due.amount_wei]
        for upheld in product(*options)
    )
    _require(list(payments) in possible, "the payments do not follow from the terms and the votes")


def _burned_by_attempts_wei(
    task: Task, rules: Rules, deposits: Iterator[Deposit], payments: Iterator[Payment]
) -> int:
    """Check where the failed trainers' bonds went, and return how much of the budget was burned.

    The record does not keep an earlier trainer's price, so it is known only by its bond.
    """
    terms, burned_wei = task.terms, 0
    least_bond_wei = max(1, fees_wei(terms, rules))
    for attempt in task.attempts:
        if not attempt.lapse.was_bonded:
            continue
        bond = _take(deposits, attempt.trainer, "bond", least_bond_wei, terms.budget_wei)
        paid = next(payments, None)
        if attempt.lapse != Lapse.WITHDREW:
            fair = paid == Payment(terms.requester, Purpose.COMPENSATION, bond)
        else:
            fee_wei = bond - (paid.amount_wei if paid else 0)
            most_fee_wei = bond * _WITHDRAWAL_FEE_PPM // PPM
            fair = (
                (most_fee_wei if bond > least_bond_wei else 0) <= fee_wei <= most_fee_wei
                and paid == Payment(attempt.trainer, Purpose.BOND, bond - fee_wei)
                and (not fee_wei or next(payments, 0) == Payment(NOBODY, Purpose.BURN, 2 * fee_wei))
            )
            burned_wei += fee_wei
        _require(fair, "an earlier trainer's bond did not go where it should")
    return burned_wei


def _penalties_wei(check: Check, rules: Rules, deposits: Iterator[Deposit]) -> tuple[int, int]:
    """Check and return a group's penalties: in all, and of its absent seats alone.

    One may be less than the rules say, since another task may have drawn on the stake.
    """
    total_wei = absent_wei = 0
    for seat in check.seats:
        if seat.judgement in _PENALTY_PPM:
            most = rules.stake_wei * _PENALTY_PPM[seat.judgement] // PPM
            taken = _take(deposits, seat.holder, f"penalty: {seat.judgement.name.lower()}", 0, most)
            total_wei += taken
            absent_wei += taken if seat.judgement == Judgement.ABSENT else 0
    return total_wei, absent_wei


def _take(deposits: Iterator[Deposit], payer: str, kind: str, least: int, most: int) -> int:
    deposit = next(deposits, Deposit(payer, "", 0))
    expected = (deposit.payer, deposit.kind) == (payer, kind)
    _require(expected and least <= deposit.amount_wei <= most, f"a deposit is wrong: {kind}")
    return deposit.amount_wei


def _settle(
    task: Task,
    rules: Rules,
    escrow_wei: int,
    penalties: list[tuple[int, int]],
    upheld: tuple[bool, ...],
) -> list[Payment]:
    """List the payments that the Market contract's `_settle` makes, in its order."""
    terms, trainer = task.terms, str(task.trainer)
    if task.commitment is None:
        return [Payment(terms.requester, Purpose.REFUND, escrow_wei)]
    due: list[Payment] = []
    costs = [
        _pay_group(due, task, rules, *group)
        for group in zip(task.checks, penalties, upheld, strict=True)
    ]
    cost_wei, damages_wei = map(sum, zip(*costs, strict=True))
    bond = bond_wei(terms, rules, task.price_wei)

    if task.outcome not in (Verdict.ACCEPTED, Verdict.UNHELPFUL, Verdict.UNDECIDED):
        due.append(Payment(terms.requester, Purpose.COMPENSATION, bond - cost_wei + damages_wei))
        return [*due, Payment(terms.requester, Purpose.REFUND, escrow_wei)]
    price_wei = task.price_wei if task.outcome == Verdict.ACCEPTED else 0
    base_wei, bonus_wei = earned_wei(terms, price_wei, task.commitment.steps_done, task.quality_ppm)
    return [
        *due,
        Payment(trainer, Purpose.BASE, base_wei),
        Payment(trainer, Purpose.BONUS, bonus_wei),
        Payment(trainer, Purpose.BOND, bond),
        Payment(trainer, Purpose.COMPENSATION, damages_wei),
        Payment(terms.requester, Purpose.REFUND, escrow_wei - base_wei - bonus_wei - cost_wei),
    ]


def _pay_group(
    due: list[Payment],
    task: Task,
    rules: Rules,
    check: Check,
    penalties: tuple[int, int],
    upheld: bool,
) -> tuple[int, int]:
    """Add a group's payments to `due`, and return its cost and the wronged party's damages."""
    terms, (penalties_wei, absent_wei) = task.terms, penalties
    full_cost_wei = rules.group_size * terms.fee_wei
    if check.verdict == Verdict.UNDRAWN:
        due.append(Payment(NOBODY, Purpose.BURN, full_cost_wei))
        return full_cost_wei, 0

    paid = [seat for seat in check.seats if seat.judgement == Judgement.PAID]
    due += [Payment(seat.holder, Purpose.FEE, terms.fee_wei) for seat in paid]
    appeal_fees_wei = terms.fee_wei * sum(seat.on_appeal for seat in paid)
    cost_wei = terms.fee_wei * len(paid) - appeal_fees_wei
    if check.appellant is not None:
        unspent_wei = rules.appeal_size * terms.fee_wei - appeal_fees_wei
        due.append(Payment(check.appellant, Purpose.APPEAL_BOND, unspent_wei))
    if check.appellant is not None and upheld:
        reward_wei = min(2 * appeal_fees_wei, penalties_wei)
        reserve_wei = full_cost_wei - cost_wei
        if check.verdict not in (Verdict.ACCEPTED, Verdict.UNDECIDED):
            spare_wei = bond_wei(terms, rules, task.price_wei) - fees_wei(terms, rules)
            reserve_wei += spare_wei // terms.groups
        top_up_wei = min(max(appeal_fees_wei - reward_wei, 0), reserve_wei)
        due.append(Payment(check.appellant, Purpose.COMPENSATION, reward_wei + top_up_wei))
        penalties_wei -= reward_wei
        cost_wei += top_up_wei

    damages_wei = min(penalties_wei, full_cost_wei + absent_wei)
    due.append(Payment(NOBODY, Purpose.BURN, penalties_wei - damages_wei))
    return cost_wei, damages_wei


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise _Impossible(fault)
