"""Plain words for the codes and figures in a task's JSON. The dashboard's are in wording.js."""

import math

from protocol.money import format_coins

_PAID_IN = {
    "budget": "the budget, held until the verdict",
    "bond": "a bond, lost if the trainer cheats or vanishes",
    "appeal bond": "a bond that pays for an appeal's verifiers",
    "deposit": "a deposit that pays the jurors if its claim fails",
    "penalty: outvoted": "the cost of a dispute that it lost",
    "stake": "a stake, locked to serve as trainer or verifier",
    "entry fee": "a trainer's one-time entry fee",
    "penalty: absent": "a penalty for not voting",
    "penalty: lazy": "a penalty for voting without checking",
    "penalty: lied": "a penalty for a false vote",
}
_PAID_OUT = {
    "base": "the winning bid",
    "bonus": "the bonus for a lower held-out loss",
    "bond": "the trainer's bond, returned",
    "fee": "the fee for checking",
    "refund": "the unspent budget",
    "compensation": "compensation, from others' bonds and penalties",
    "appeal bond": "the rest of an appeal's or a dispute's deposit",
    "burn": "destroyed, so that no party can gain by causing it",
    "dispute fee": "fee for checking a disputed claim",
    "stake returned": "the stake, returned",
    "stake drawn on": "stake released to pay a penalty",
}
_OUTCOMES = {
    "undecided": "no verdict",
    "undrawn": "rejected: audit never started",
    "withheld": "rejected: work not handed over",
    "malformed": "rejected: malformed adapter",
    "forged": "rejected: not trained as agreed",
    "unhelpful": "rejected: loss fell too little",
    "expired": "expired: no trainer took it",
}
_JUDGEMENTS = {
    "paid": "paid",
    "unpaid": "not paid",
    "absent": "penalised for not voting",
    "lazy": "penalised for not checking",
    "lied": "penalised for a false vote",
}
# A ballot's largest distance stands for a mismatch that has no size.
_UNMEASURABLE_DISTANCE = 16_777


def coins(amount_wei: int, places: int = 6) -> str:
    amount = format_coins(amount_wei, places)
    return f"{amount} coin" if amount == "1" else f"{amount} coins"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def describe_deposit(kind: str) -> str:
    return _PAID_IN.get(kind, kind)


def describe_payment(purpose: str) -> str:
    return _PAID_OUT.get(purpose.replace("_", " "), purpose)


def describe_movement(kind: str, amount_wei: int) -> str:
    """Describe money that an account paid in, if it is negative, or else received."""
    return describe_deposit(kind) if amount_wei < 0 else describe_payment(kind)


def describe_outcome(outcome: str | None) -> str:
    return "not settled yet" if outcome is None else _OUTCOMES.get(outcome, outcome)


def describe_vote(vote: str | None) -> str:
    if vote is None:
        return "no vote"
    return "could not check" if vote == "undecided" else describe_outcome(vote)


def describe_judgement(judgement: str | None) -> str | None:
    return None if judgement is None else _JUDGEMENTS[judgement]


def describe_distance(distance: float) -> str:
    """Say how a verifier's result compares with the trainer's. A distance of 1 is the tolerance.

    The room is rounded down and a miss up, so that neither looks better than it is.
    """
    if distance >= _UNMEASURABLE_DISTANCE:
        return "Does not match"
    if distance > 1:
        return f"Does not match: off by {math.ceil(10 * distance) / 10:,g} times the tolerance"
    if distance == 0:
        return "Matches exactly"
    room = 1 / distance
    if room < 1.1:
        return "Matches, with almost no room to spare"
    shown = math.floor(room) if room >= 10 else math.floor(10 * room) / 10
    return f"Matches, with {shown:,g} times the room to spare"
