"""The chances that colluders decide a dispute, and that a sample misses a forgery."""

from collections import defaultdict
from dataclasses import dataclass
from math import comb

from protocol.task import Spec
from protocol.v2.log import steps_in, window_count
from protocol.v2.rules import MAX_BATCHES, MAX_JURORS
from protocol.v2.sample import checked_steps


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


def sampled_windows(spec: Spec, steps_done: int) -> list[tuple[int, int]]:
    """List each window's steps and how many are checked, in the form that `catch_chance` takes.

    That takes a first step to be checked always, so each later window is given one more.
    """
    sizes = (
        (len(steps_in(spec, at, steps_done)), checked_steps(spec, at, steps_done), int(at > 0))
        for at in range(window_count(spec))
    )
    return [
        (steps + extra, checked and checked + extra) for steps, checked, extra in sizes if steps
    ]


def catch_chance_despite(
    spec: Spec, seats: int, colluders: int, forged: int, caught: float
) -> float:
    """Return the chance that an honest seat recomputes one of a task's `forged` steps.

    `caught` is that chance if nobody colludes.
    """
    group = min(spec.shares, seats)
    copies, sampled = min(spec.copies, group), 1 - (1 - caught) ** (1 / forged)
    chance = 0.0
    for drawn in range(min(group, colluders) + 1):
        ways = comb(colluders, drawn) * comb(seats - colluders, group - drawn)
        # The copies of a step go to neighbouring shares.
        seen = 1 - comb(drawn, copies) / comb(group, copies)
        chance += ways / comb(seats, group) * (1 - (1 - sampled * seen) ** forged)
    return chance
