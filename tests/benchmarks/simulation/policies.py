"""Ways to pick a bid: the product's, the usual baselines, and the product's with no defences."""

import bisect
import math
from collections import Counter, defaultdict

import numpy as np

from protocol.attestations import Conduct
from protocol.reputation import Reputation, Score
from protocol.scheduling import Offer, Trials, cheapest_draw, choose, is_failing


class Policy:
    def __init__(self, seed, me="requester"):
        self.me = me
        self.chance = np.random.default_rng(seed)

    def hear(self, evidence):
        """Every attestation that the chain bears out, this requester's own included."""

    def pick(self, bids, busy, work, now):
        """A name from `bids`, or None to wait for one of the `busy`."""
        raise NotImplementedError


class Peertune(Policy):
    def __init__(self, seed, me="requester", anchors=()):
        super().__init__(seed, me)
        self.reputation = Reputation(me, anchors)
        self.trials = Trials()

    def hear(self, evidence):
        self.reputation.add(evidence)

    def pick(self, bids, busy, work, now):
        self.reputation.advance_to(now)
        score = self.reputation.score
        offers = [Offer(name, price_wei, score(name)) for name, price_wei in bids.items()]
        decision = choose(offers, work.fair_price_wei, self.trials, self.chance)
        if is_failing(decision.offer.score) and any(score(name).is_proven for name in busy):
            return None
        self.trials = self.trials.after(decision)
        return decision.offer.trainer


class RoundRobin(Policy):
    """The bidder that has waited longest for its turn."""

    def __init__(self, seed):
        super().__init__(seed)
        self._turns, self._turn = {}, 0

    def pick(self, bids, busy, work, now):
        name = min(bids, key=lambda name: self._turns.get(name, 0))
        self._turn = self._turns[name] = self._turn + 1
        return name


class Random(Policy):
    def pick(self, bids, busy, work, now):
        return list(bids)[self.chance.integers(len(bids))]


class CheapestFirst(Policy):
    def pick(self, bids, busy, work, now):
        return min(bids, key=bids.get)


class Ucb(Policy):
    """UCB1 on delivery, with ties to the cheaper bid."""

    EXPLORATION = 2.0

    def __init__(self, seed):
        super().__init__(seed)
        self._ended, self._delivered, self._total = Counter(), Counter(), 1

    def hear(self, evidence):
        if evidence.author == self.me:
            self._total += 1
            self._ended[evidence.subject] += 1
            self._delivered[evidence.subject] += evidence.conduct == Conduct.DELIVERED

    def pick(self, bids, busy, work, now):
        width = self.EXPLORATION * math.log(self._total)

        def bound(name):
            ended = self._ended.get(name)
            return self._delivered[name] / ended + math.sqrt(width / ended) if ended else math.inf

        return max(bids, key=lambda name: (bound(name), -bids[name]))


class TunedUcb(Ucb):
    EXPLORATION = 0.05


class Undefended(Policy):
    """The product's cost and sampling over plain counts.

    Every name gets a draw of its own, everyone's word counts in full, and nothing is forgotten.
    """

    def __init__(self, seed, me="requester", anchors=()):
        super().__init__(seed, me)
        self._scores, self._speeds = defaultdict(Score), defaultdict(list)

    def hear(self, evidence):
        if not evidence.of_trainer:
            return
        score, speeds = self._scores[evidence.subject], self._speeds[evidence.subject]
        if evidence.work_per_s:
            bisect.insort(speeds, evidence.work_per_s)
        delivered = evidence.conduct == Conduct.DELIVERED
        self._scores[evidence.subject] = Score(
            score.successes + delivered,
            score.failures + (not delivered),
            speeds[len(speeds) // 2] if speeds else None,
        )

    def pick(self, bids, busy, work, now):
        offers = [Offer(name, price_wei, self._scores[name]) for name, price_wei in bids.items()]
        return cheapest_draw(offers, work.fair_price_wei, self.chance).offer.trainer
