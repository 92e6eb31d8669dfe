"""Which bid a requester takes: the lowest expected cost to success, by Thompson sampling."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from protocol.codec import Record
from protocol.reputation import Score
from protocol.rules import Rules

# Unproven trainers, all together, get this share of the tasks that a proven one bid on.
TRIAL_SHARE = 0.035
FIRST_TRIALS = 10.0
MAX_SAVED_TRIALS = 3.0
# A failed attempt is refunded, but wastes its training time, and as much again until it is known.
_FAILURE_TIMES = 2.0
_PATIENCE_FACTOR = 4


@dataclass(frozen=True, slots=True)
class Offer:
    trainer: str
    price_wei: int
    score: Score
    load: int = 0  # Tasks that it has been assigned and has not finished training.


@dataclass(frozen=True, slots=True)
class Decision:
    offer: Offer
    draw: float  # The chance of success that was sampled for it.
    cost_wei: float
    is_trial: bool  # Whether it was preferred to a proven trainer.


class Trials(Record, frozen=True):
    """A requester's exploration budget. Only the first trials can be more than a few."""

    left: float = FIRST_TRIALS

    def after(self, decision: Decision) -> "Trials":
        left = self.left - decision.is_trial
        return Trials(max(left, min(left + TRIAL_SHARE, MAX_SAVED_TRIALS)))


def choose(
    offers: Sequence[Offer], fair_price_wei: int, trials: Trials, chance: np.random.Generator
) -> Decision:
    """Waiting for a typical trainer is taken to cost as much as the tariff's price for the task."""
    proven = [offer for offer in offers if offer.score.is_proven]
    candidates = list(proven)
    if not proven or trials.left >= 1:
        candidates += _contenders([o for o in offers if not o.score.is_proven], chance)

    speeds = [offer.score.work_per_s for offer in offers if offer.score.work_per_s]
    typical = statistics.median(speeds) if speeds else 1.0
    decisions = []
    for offer in candidates:
        score = offer.score
        draw = float(chance.beta(1 + score.successes, 1 + score.failures))
        time = typical / (score.work_per_s or typical) * (1 + offer.load)
        lost = _FAILURE_TIMES * max(time, 1.0) * (1 - draw) / max(draw, 1e-9)
        cost_wei = offer.price_wei + fair_price_wei * (time + lost)
        decisions.append(Decision(offer, draw, cost_wei, bool(proven) and not score.is_proven))
    return min(decisions, key=lambda decision: decision.cost_wei)


def _contenders(unproven: list[Offer], chance: np.random.Generator) -> list[Offer]:
    """The best of many draws is always good, so many names must not mean many draws.

    The untried enter one of their number, by lot, and so do those that have failed.
    """
    untried = [offer for offer in unproven if offer.score.is_untried]
    tried = [offer for offer in unproven if not offer.score.is_untried]
    failing = [offer for offer in tried if is_failing(offer.score)]
    promising = [offer for offer in tried if not is_failing(offer.score)]
    lots = (_least_loaded(offers) for offers in (untried, failing) if offers)
    return promising + [lot[chance.integers(len(lot))] for lot in lots]


def _least_loaded(offers: list[Offer]) -> list[Offer]:
    least = min(offer.load for offer in offers)
    return [offer for offer in offers if offer.load == least]


def is_failing(score: Score) -> bool:
    return not score.is_untried and score.mean <= 0.5


def patience_s(rules: Rules, longest_gap_s: float, challenges: int) -> float:
    """How long a trainer may be silent before it is challenged. Each false alarm doubles it."""
    return max(rules.accept_s / 2, _PATIENCE_FACTOR * longest_gap_s) * (1 << challenges)
