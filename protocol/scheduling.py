"""Which bid a requester takes: the lowest expected cost to success, by Thompson sampling."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from protocol.codec import Count, TaggedRecord
from protocol.reputation import Score
from protocol.versions import AnyRules

# Unproven trainers, all together, are preferred to a proven one in this share of assignments.
TRIAL_SHARE = 0.035
FIRST_TRIALS = 10.0
MAX_SAVED_TRIALS = 3.0
# Seldom enough to leave some trials for those that have begun well.
MAX_PASSED_OVER = 40
# A failed attempt is refunded, but wastes its training time, and as much again until it is known.
_FAILURE_TIMES = 2.0
_SPEED_SPREAD = 0.7  # Of the logarithm of a speed that this node has not measured.
_STALL_FACTOR = 4


@dataclass(frozen=True, slots=True)
class Offer:
    """A trainer's bid, with what the requester knows of that trainer."""

    trainer: str
    price_wei: int
    score: Score
    load: int = 0  # Tasks that it has been assigned and has not finished training.


@dataclass(frozen=True, slots=True)
class Decision:
    """The offer that a requester chose, and the sampled figures that it won by."""

    offer: Offer
    draw: float  # The chance of success that was sampled for it.
    cost_wei: float
    is_trial: bool  # Whether it was preferred to a proven trainer.


class Trials(TaggedRecord, frozen=True):
    """A requester's exploration budget: how many more tasks it may give to unproven trainers.

    It starts at `FIRST_TRIALS`, and is only ever refilled up to `MAX_SAVED_TRIALS`.
    """

    TAG = "Trials"

    left: float = FIRST_TRIALS
    passed_over: Count = 0  # Assignments since an untried trainer last had one.

    @property
    def is_overdue(self) -> bool:
        return self.left >= 1 and self.passed_over >= MAX_PASSED_OVER

    def after(self, decision: Decision) -> "Trials":
        left = self.left - 1 if decision.is_trial else self.left
        passed_over = 0 if decision.offer.score.is_untried else self.passed_over + 1
        return Trials(max(left, min(left + TRIAL_SHARE, MAX_SAVED_TRIALS)), passed_over)


def choose(
    offers: Sequence[Offer], fair_price_wei: int, trials: Trials, rng: np.random.Generator
) -> Decision:
    """Pick the best of at least one offer. Unproven trainers compete only while trials are left."""
    proven = [offer for offer in offers if offer.score.is_proven]
    candidates = list(proven)
    if not proven or trials.left >= 1:
        candidates += _contenders([o for o in offers if not o.score.is_proven], rng)
    best = cheapest_draw(candidates, fair_price_wei, rng)
    if trials.is_overdue:
        # Sampling alone seldom prefers a stranger. But a new name must not be a way to overcharge.
        most_wei = max(fair_price_wei, best.offer.price_wei)
        if untried := [o for o in offers if o.score.is_untried and o.price_wei <= most_wei]:
            best = cheapest_draw([_pick_least_loaded(untried, rng)], fair_price_wei, rng)
    return replace(best, is_trial=bool(proven) and not best.offer.score.is_proven)


def cheapest_draw(
    offers: Sequence[Offer], fair_price_wei: int, rng: np.random.Generator
) -> Decision:
    """Sample each offer's chance of success and its speed, and pick the lowest expected cost.

    Waiting for a typical trainer is taken to cost as much as the tariff's price for the task.
    """
    typical = _typical_speed([offer.score for offer in offers])
    drawn = []
    for offer in offers:
        score = offer.score
        draw = float(rng.beta(1 + score.successes, 1 + score.failures))
        time = _drawn_time(score, typical, rng) * (1 + offer.load)
        lost = _FAILURE_TIMES * max(time, 1.0) * (1 - draw) / max(draw, 1e-9)
        drawn.append((offer, draw, offer.price_wei + fair_price_wei * (time + lost)))
    return Decision(*min(drawn, key=lambda entry: entry[2]), is_trial=False)


def _typical_speed(scores: list[Score]) -> float:
    measured = [score.work_per_s for score in scores if score.work_per_s and not score.is_hearsay]
    speeds = measured or [score.work_per_s for score in scores if score.work_per_s]
    return statistics.median(speeds) if speeds else 1.0


def _drawn_time(score: Score, typical: float, rng: np.random.Generator) -> float:
    """Return a trainer's time as a multiple of the typical one.

    An unknown speed is sampled, or no newcomer could ever beat a fast incumbent. Nobody can check a
    speed that others report, so it never makes a trainer slower than unknown.
    """
    known = typical / score.work_per_s if score.work_per_s else math.inf
    if score.work_per_s and not score.is_hearsay:
        return known
    return min(known, float(rng.lognormal(0, _SPEED_SPREAD)))


def _contenders(unproven: list[Offer], rng: np.random.Generator) -> list[Offer]:
    """Pick the unproven offers that may compete.

    The best of many draws is always good, so many names must not mean many draws. The untried enter
    one of their number, at random, and so do those that have failed.
    """
    untried: list[Offer] = []
    failing: list[Offer] = []
    promising: list[Offer] = []
    for offer in unproven:
        score = offer.score
        if score.is_untried:
            untried.append(offer)
        elif is_failing(score):
            failing.append(offer)
        else:
            promising.append(offer)
    return promising + [_pick_least_loaded(offers, rng) for offers in (untried, failing) if offers]


def _pick_least_loaded(offers: list[Offer], rng: np.random.Generator) -> Offer:
    least = min(offer.load for offer in offers)
    idlest = [offer for offer in offers if offer.load == least]
    return idlest[rng.integers(len(idlest))]


def is_failing(score: Score) -> bool:
    return not score.is_untried and score.mean <= 0.5


def stall_timeout_s(rules: AnyRules, longest_gap_s: float, challenges: int) -> float:
    """Return how long a trainer may be silent before it is challenged.

    Each false alarm doubles it.
    """
    return max(rules.accept_s / 2, _STALL_FACTOR * longest_gap_s) * (1 << challenges)
