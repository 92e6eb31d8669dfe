"""The chance that colluders decide a dispute, by the Jury contract's own stopping rule."""

from collections import defaultdict
from dataclasses import dataclass
from math import comb

from protocol.v2.rules import MAX_BATCHES, MAX_JURORS


@dataclass(frozen=True)
class JuryOdds:
    """What to expect of a jury in which every colluder lies, and every other seat votes."""

    wrong: float  # The colluders win, or force a tie.
    mean_jurors: float


def jury_odds(seats: int, colluders: int, margin: int) -> JuryOdds:
    """Work out the odds exactly, for a pool of so many seats beside the two parties."""
    wrong = mean_jurors = 0.0
    undecided, drawn = {0: 1.0}, 0  # The chance of each number of colluders so far.
    last = min(seats, min(MAX_BATCHES, MAX_JURORS // margin) * margin)
    while undecided:
        batch, left = min(margin, last - drawn), seats - drawn
        drawn += batch
        reached: defaultdict[int, float] = defaultdict(float)
        for before, chance in undecided.items():
            bad = colluders - before
            for new in range(max(0, batch - left + bad), min(batch, bad) + 1):
                ways = comb(bad, new) * comb(left - bad, batch - new)
                reached[before + new] += chance * ways / comb(left, batch)
        undecided = {}
        for liars, chance in reached.items():
            if drawn < last and abs(drawn - 2 * liars) < margin:
                undecided[liars] = chance
            else:
                mean_jurors += chance * drawn
                wrong += chance * (2 * liars >= drawn)
    return JuryOdds(wrong, mean_jurors)
