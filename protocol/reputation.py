"""One node's view of trainers: a fading Beta score from its own tasks and from trusted peers'."""

import bisect
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TypeVar

from protocol.attestations import Conduct, Evidence
from protocol.trust import eigentrust

HALF_LIFE_S = 60 * 86400
KEPT_OF_A_PAIR = 32
MAX_KEPT = 50_000
# All other peers together count for at most this many tasks, shared out by trust.
HEARSAY_TASKS = 400
_FAILURE_WEIGHT = {
    Conduct.DELIVERED: 0.0,
    Conduct.DECLINED: 0.05,  # A trainer bids on several tasks, and may win more than one.
    Conduct.IGNORED: 0.5,
    Conduct.WITHDREW: 0.5,
    Conduct.UNHELPFUL: 0.5,
    Conduct.VANISHED: 1.0,
    Conduct.REJECTED: 1.0,
}
# A failure halves the successes before it, so a long good record buys few bad tasks.
_KEPT_AFTER_FAILURE = 0.5
_PROVEN_SUCCESSES = 2.5
_PROVEN_MEAN = 0.75
_UNTRIED_EVIDENCE = 0.4  # Below a half, so that one lesser lapse still counts when a little faded.
_STALE_S = 3600
_Weighted = list[tuple[Evidence, float]]
_Value = TypeVar("_Value")


@dataclass(frozen=True, slots=True)
class Score:
    """A belief about the chance that a trainer delivers: Beta(1 + successes, 1 + failures)."""

    successes: float = 0.0
    failures: float = 0.0
    work_per_s: float | None = None
    # Others speak of it, and this node's own tasks do not, or not yet, speak for it.
    is_hearsay: bool = False

    @property
    def mean(self) -> float:
        return (1 + self.successes) / (2 + self.successes + self.failures)

    @property
    def deviation(self) -> float:
        return math.sqrt(self.mean * (1 - self.mean) / (3 + self.successes + self.failures))

    @property
    def is_proven(self) -> bool:
        """Whether the trainer has a good enough record to need no more trials.

        Never on hearsay alone, or one trusted peer could lift any number of names past trial.
        """
        is_good = self.successes >= _PROVEN_SUCCESSES and self.mean >= _PROVEN_MEAN
        return is_good and not self.is_hearsay

    @property
    def is_untried(self) -> bool:
        return self.successes + self.failures < _UNTRIED_EVIDENCE


_UNKNOWN = Score()


class Reputation:
    """The evidence that one node holds about trainers, and the scores that follow from it.

    `anchors` are the peers that its operator has chosen to trust.
    """

    def __init__(self, me: str, anchors: Collection[str] = (), max_kept: int = MAX_KEPT) -> None:
        self.me = me
        self._anchors = frozenset(anchors)
        self._max_kept = max_kept
        self._kept = 0
        # The same lists, oldest first, by author then subject and the other way round.
        self._by_author: defaultdict[str, dict[str, list[Evidence]]] = defaultdict(dict)
        self._by_subject: defaultdict[str, dict[str, list[Evidence]]] = defaultdict(dict)
        self._now = 0
        self._local_trust: defaultdict[str, dict[str, float]] = defaultdict(dict)
        self._trust: dict[str, float] | None = None
        self._author_weights: dict[str, float] = {}
        self._scores: dict[str, Score] = {}
        self._second_hand: set[str] = set()  # The scores that others have a say in.

    def __len__(self) -> int:
        return self._kept

    def add(self, evidence: Evidence) -> list[Evidence]:
        """Add evidence, and return what was dropped to keep within the limits, which may be it."""
        author, subject = evidence.author, evidence.subject
        pair = self._by_subject[subject][author] = self._by_author[author].setdefault(subject, [])
        at = bisect.bisect_left(pair, _sort_key(evidence), key=_sort_key)
        if pair[at : at + 1] == [evidence]:
            return []
        pair.insert(at, evidence)
        self._kept += 1
        self._changed(author, subject)
        dropped = pair[:-KEPT_OF_A_PAIR] or self._surplus()
        for each in dropped:
            self.remove(each)
        return dropped

    def remove(self, evidence: Evidence) -> None:
        author, subject = evidence.author, evidence.subject
        pair = self._by_author.get(author, {}).get(subject, [])
        if evidence not in pair:
            return
        pair.remove(evidence)
        self._kept -= 1
        self._changed(author, subject)
        if not pair:
            _discard(self._by_author, author, subject)
            _discard(self._by_subject, subject, author)
            _discard(self._local_trust, author, subject)

    def advance_to(self, now: int, anchors: Collection[str] | None = None) -> None:
        """Set the chain time by which evidence fades. Scores are recomputed about once an hour."""
        named = self._anchors if anchors is None else frozenset(anchors)
        if now - self._now >= _STALE_S or named != self._anchors:
            self._now, self._anchors = now, named
            self._forget_trust()
            self._scores.clear()

    def subjects(self) -> list[str]:
        return list(self._by_subject)

    def trust(self, peer: str) -> float:
        if self._trust is None:
            self._trust = eigentrust(self.me, self._anchors, self._local_trust)
        return self._trust.get(peer, 0.0)

    def score(self, trainer: str) -> Score:
        if trainer not in self._by_subject:
            return _UNKNOWN
        if trainer not in self._scores:
            if any(author != self.me for author in self._by_subject[trainer]):
                self._second_hand.add(trainer)
            weighted = [entry for entry in self.weighted_evidence(trainer) if entry[1]]
            own = [entry for entry in weighted if entry[0].author == self.me]
            self._scores[trainer] = _score(weighted, own)
        return self._scores[trainer]

    def weighted_evidence(self, trainer: str) -> list[tuple[Evidence, float]]:
        """List the evidence on a trainer, oldest first, each with how many tasks it counts for."""
        found = [
            (each, weight * self._decay(each) if self._counts(each) else 0.0)
            for author, pair in self._by_subject.get(trainer, {}).items()
            for weight in [self.author_weight(author)]
            for each in pair
            if each.of_trainer
        ]
        return sorted(found, key=lambda entry: _sort_key(entry[0]))

    def author_weight(self, author: str) -> float:
        """Return what each of an author's statements counts for. The more it says, the less."""
        if author == self.me:
            return 1.0
        if author not in self._author_weights:
            allowance = HEARSAY_TASKS * self.trust(author)
            said = sum(map(self._counts, self._statements(author))) if allowance else 0
            self._author_weights[author] = min(1.0, allowance / max(said, 1))
        return self._author_weights[author]

    def _counts(self, evidence: Evidence) -> bool:
        return evidence.of_trainer and (evidence.author == self.me or evidence.conduct.is_proven)

    def _decay(self, evidence: Evidence) -> float:
        return float(0.5 ** (max(self._now - evidence.time, 0) / HALF_LIFE_S))

    def _statements(self, author: str) -> Iterator[Evidence]:
        return (each for pair in self._by_author.get(author, {}).values() for each in pair)

    def _changed(self, author: str, subject: str) -> None:
        """Update the author's local trust in the subject, and drop what was computed from it.

        Trust follows money, so tasks that cost next to nothing earn next to none.
        """
        pair = self._by_author[author][subject]
        paid = [each.price_wei for each in pair if each.conduct == Conduct.DELIVERED]
        blame = sum(_FAILURE_WEIGHT[each.conduct] for each in pair)
        self._local_trust[author][subject] = sum(paid) * max(0.0, 1 - blame / max(len(paid), 1))
        self._scores.pop(subject, None)
        # A statement by a peer that no trust reaches moves no trust.
        if author == self.me or self._trust is None or author in self._trust:
            self._forget_trust()

    def _forget_trust(self) -> None:
        self._trust = None
        self._author_weights.clear()
        while self._second_hand:
            self._scores.pop(self._second_hand.pop(), None)

    def _surplus(self) -> list[Evidence]:
        """Pick the evidence to evict when there is too much.

        A tenth goes at a time, the least trusted and then the oldest, so a flood evicts itself.
        """
        if self._kept <= self._max_kept:
            return []
        everything = [each for author in self._by_author for each in self._statements(author)]
        everything.sort(
            key=lambda each: (self.author_weight(each.author), each.author == self.me, each.time)
        )
        return everything[: self._kept - self._max_kept * 9 // 10]


def _sort_key(evidence: Evidence) -> tuple[int, bytes, int]:
    return evidence.time, evidence.task, evidence.attempt


def _discard(table: dict[str, dict[str, _Value]], outer: str, inner: str) -> None:
    del table[outer][inner]
    if not table[outer]:
        del table[outer]


def _score(weighted: _Weighted, own: _Weighted) -> Score:
    """Score a trainer from all the evidence, of which `own` is this node's.

    The chain does not know a task's work, so others' speeds yield to any measured here.
    """
    successes, failures = _tally(own)
    if len(own) == len(weighted):
        return Score(successes, failures, _median_speed(own))
    speed = _median_speed(own) or _median_speed(weighted)
    return Score(*_tally(weighted), speed, is_hearsay=successes <= failures)


def _tally(weighted: _Weighted) -> tuple[float, float]:
    successes = failures = 0.0
    for evidence, weight in weighted:
        if blame := weight * _FAILURE_WEIGHT[evidence.conduct]:
            successes *= _KEPT_AFTER_FAILURE**blame
            failures += blame
        else:
            successes += weight
    return successes, failures


def _median_speed(weighted: _Weighted) -> float | None:
    speeds = sorted((each.work_per_s, weight) for each, weight in weighted if each.work_per_s)
    left = sum(weight for _, weight in speeds) / 2
    if left >= _UNTRIED_EVIDENCE / 2:
        for speed, weight in speeds:
            if (left := left - weight) <= 0:
                return speed
    return None
