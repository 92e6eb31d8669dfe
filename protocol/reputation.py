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
_BLAME = {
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
_Weighed = list[tuple[Evidence, float]]
_Value = TypeVar("_Value")


@dataclass(frozen=True, slots=True)
class Score:
    """Beta(1 + successes, 1 + failures): the chance that the trainer delivers."""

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
        """Never on hearsay alone, or one trusted peer could lift any number of names past trial."""
        is_good = self.successes >= _PROVEN_SUCCESSES and self.mean >= _PROVEN_MEAN
        return is_good and not self.is_hearsay

    @property
    def is_untried(self) -> bool:
        return self.successes + self.failures < _UNTRIED_EVIDENCE


_UNKNOWN = Score()


class Reputation:
    def __init__(self, me: str, anchors: Collection[str] = (), max_kept: int = MAX_KEPT) -> None:
        self.me = me
        self._anchors = frozenset(anchors)
        self._max_kept = max_kept
        self._kept = 0
        # The same lists, oldest first, by author then subject and the other way round.
        self._said: defaultdict[str, dict[str, list[Evidence]]] = defaultdict(dict)
        self._heard: defaultdict[str, dict[str, list[Evidence]]] = defaultdict(dict)
        self._now = 0
        self._dealings: defaultdict[str, dict[str, float]] = defaultdict(dict)
        self._trust: dict[str, float] | None = None
        self._voices: dict[str, float] = {}
        self._scores: dict[str, Score] = {}
        self._resting_on_trust: set[str] = set()  # The scores that others have a say in.

    def __len__(self) -> int:
        return self._kept

    def add(self, evidence: Evidence) -> list[Evidence]:
        """Returns what was dropped to keep within the limits, which may be `evidence` itself."""
        author, subject = evidence.author, evidence.subject
        pair = self._heard[subject][author] = self._said[author].setdefault(subject, [])
        at = bisect.bisect_left(pair, _order(evidence), key=_order)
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
        pair = self._said.get(author, {}).get(subject, [])
        if evidence not in pair:
            return
        pair.remove(evidence)
        self._kept -= 1
        self._changed(author, subject)
        if not pair:
            _discard(self._said, author, subject)
            _discard(self._heard, subject, author)
            _discard(self._dealings, author, subject)

    def advance_to(self, now: int, anchors: Collection[str] | None = None) -> None:
        """Evidence fades by chain time. Scores are worked out afresh about once an hour."""
        named = self._anchors if anchors is None else frozenset(anchors)
        if now - self._now >= _STALE_S or named != self._anchors:
            self._now, self._anchors = now, named
            self._forget_trust()
            self._scores.clear()

    def subjects(self) -> list[str]:
        return list(self._heard)

    def trust(self, peer: str) -> float:
        if self._trust is None:
            self._trust = eigentrust(self.me, self._anchors, self._dealings)
        return self._trust.get(peer, 0.0)

    def score(self, trainer: str) -> Score:
        if trainer not in self._heard:
            return _UNKNOWN
        if trainer not in self._scores:
            if any(author != self.me for author in self._heard[trainer]):
                self._resting_on_trust.add(trainer)
            weighed = [entry for entry in self.weighted_evidence(trainer) if entry[1]]
            own = [entry for entry in weighed if entry[0].author == self.me]
            self._scores[trainer] = _score(weighed, own)
        return self._scores[trainer]

    def weighted_evidence(self, trainer: str) -> list[tuple[Evidence, float]]:
        """What is said of its training, oldest first, each with how many tasks it counts for."""
        found = [
            (each, voice * self._fading(each) if self._counts(each) else 0.0)
            for author, pair in self._heard.get(trainer, {}).items()
            for voice in [self.author_weight(author)]
            for each in pair
            if each.of_trainer
        ]
        return sorted(found, key=lambda entry: _order(entry[0]))

    def author_weight(self, author: str) -> float:
        """What each of its statements counts for. The more it says, the less."""
        if author == self.me:
            return 1.0
        if author not in self._voices:
            allowance = HEARSAY_TASKS * self.trust(author)
            said = sum(map(self._counts, self._statements(author))) if allowance else 0
            self._voices[author] = min(1.0, allowance / max(said, 1))
        return self._voices[author]

    def _counts(self, evidence: Evidence) -> bool:
        return evidence.of_trainer and (evidence.author == self.me or evidence.conduct.is_proven)

    def _fading(self, evidence: Evidence) -> float:
        return float(0.5 ** (max(self._now - evidence.time, 0) / HALF_LIFE_S))

    def _statements(self, author: str) -> Iterator[Evidence]:
        return (each for pair in self._said.get(author, {}).values() for each in pair)

    def _changed(self, author: str, subject: str) -> None:
        """Trust follows money, so tasks that cost next to nothing earn next to none."""
        pair = self._said[author][subject]
        paid = [each.price_wei for each in pair if each.conduct == Conduct.DELIVERED]
        blame = sum(_BLAME[each.conduct] for each in pair)
        self._dealings[author][subject] = sum(paid) * max(0.0, 1 - blame / max(len(paid), 1))
        self._scores.pop(subject, None)
        # A statement by a peer that no trust reaches moves no trust.
        if author == self.me or self._trust is None or author in self._trust:
            self._forget_trust()

    def _forget_trust(self) -> None:
        self._trust = None
        self._voices.clear()
        while self._resting_on_trust:
            self._scores.pop(self._resting_on_trust.pop(), None)

    def _surplus(self) -> list[Evidence]:
        """A tenth at a time, the least trusted and then the oldest, so a flood evicts itself."""
        if self._kept <= self._max_kept:
            return []
        everything = [each for author in self._said for each in self._statements(author)]
        everything.sort(
            key=lambda each: (self.author_weight(each.author), each.author == self.me, each.time)
        )
        return everything[: self._kept - self._max_kept * 9 // 10]


def _order(evidence: Evidence) -> tuple[int, bytes, int]:
    return evidence.time, evidence.task, evidence.attempt


def _discard(table: dict[str, dict[str, _Value]], outer: str, inner: str) -> None:
    del table[outer][inner]
    if not table[outer]:
        del table[outer]


def _score(weighed: _Weighed, own: _Weighed) -> Score:
    """The chain does not know a task's work, so others' speeds yield to any measured here."""
    successes, failures = _tally(own)
    if len(own) == len(weighed):
        return Score(successes, failures, _median_speed(own))
    speed = _median_speed(own) or _median_speed(weighed)
    return Score(*_tally(weighed), speed, is_hearsay=successes <= failures)


def _tally(weighed: _Weighed) -> tuple[float, float]:
    successes = failures = 0.0
    for evidence, weight in weighed:
        if blame := weight * _BLAME[evidence.conduct]:
            successes *= _KEPT_AFTER_FAILURE**blame
            failures += blame
        else:
            successes += weight
    return successes, failures


def _median_speed(weighed: _Weighed) -> float | None:
    speeds = sorted((each.work_per_s, weight) for each, weight in weighed if each.work_per_s)
    left = sum(weight for _, weight in speeds) / 2
    if left >= _UNTRIED_EVIDENCE / 2:
        for speed, weight in speeds:
            if (left := left - weight) <= 0:
                return speed
    return None
