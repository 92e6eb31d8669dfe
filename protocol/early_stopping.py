"""How the default trainer searches for a learning rate in an open recipe, and when it stops.

None of this binds anyone. The audit holds a trainer only to the choice that it declares.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import NormalDist

from msgspec.structs import replace

from protocol.codec import Record
from protocol.fold import learning_rate
from protocol.money import PPM
from protocol.rows import held_out_count
from protocol.task import NANO, Bounds, Recipe, Schedule, Spec

# The search may cost this share of the most steps, or of the bonus if that is less.
SEARCH_SHARE = 0.3
_ROW_PASSES_PER_STEP_ROW = 2  # A forward pass costs half of a training pass.
_MIN_ROWS, _MAX_ROWS = 3, 32
_MAX_PROBE_STEPS = 20
_STOPS = 3
_NEARLY_BEST = 0.9
# Of the gain so far. Early curves dip, and one dip must not pass for the end of learning.
_MIN_SLOPE = 0.25


class Incentive(Record, frozen=True):
    """What a step costs a trainer in an open recipe, and what a better adapter earns it."""

    step_wei: int  # What one more step costs it.
    bonus_wei: int  # What it gets at the target gain.
    min_gain_ppm: int
    target_gain_ppm: int


class GainMeasurement(Record, frozen=True):
    """The relative fall in loss after some steps, on rows that those steps did not train on."""

    steps: int
    gain: float
    doubt: float  # The standard deviation of the held-out gain about this one.


@dataclass(frozen=True)
class SearchPlan:
    """Which learning rates a trainer tries, and when it measures its gain and may stop."""

    rates_nano: tuple[int, ...]  # Probed, if there is more than one.
    probe_steps: int
    validation_rows: int
    measure_at: tuple[int, ...]
    stops: tuple[int, ...]  # Where it asks whether to go on.

    def cost_in_steps(self, batch_size: int, measurements: int) -> float:
        """Return what the search costs, counted in training steps.

        The probes share their first step, and the measurements share the loss at the start.
        """
        probes = len(self.rates_nano) if self.probe_steps else 0
        row_passes = self.validation_rows * (1 + probes + measurements)
        probing = 1 + probes * (self.probe_steps - 1) if probes else 0
        return probing + row_passes / (_ROW_PASSES_PER_STEP_ROW * batch_size)


def plan_search(spec: Spec, bounds: Bounds, incentive: Incentive) -> SearchPlan:
    """Plan a search that fits the budget: half for probes, and half for validation rows.

    A small budget buys neither.
    """
    bonus_steps = incentive.bonus_wei // max(incentive.step_wei, 1)
    half_budget = SEARCH_SHARE * min(spec.steps, bonus_steps) / 2
    lowest, highest, fewest = bounds.min_rate_nano, bounds.max_rate_nano, bounds.min_steps
    middle = math.isqrt(lowest * highest)
    rates = tuple(sorted({lowest, middle, highest}))
    probes = len(rates) if len(rates) > 1 else 0
    geometric = {round(fewest * (spec.steps / fewest) ** (at / _STOPS)) for at in range(_STOPS)}
    stops = tuple(sorted(geometric - {spec.steps}))
    # One more before the first stop, to give it a slope.
    measure_at = tuple(sorted({fewest // 2, *stops} - {0})) if stops else ()

    row_passes = half_budget * _ROW_PASSES_PER_STEP_ROW * spec.recipe.batch_size
    rows = min(int(row_passes / (1 + probes + len(measure_at))), _MAX_ROWS)
    if rows < _MIN_ROWS or not (probes or stops):
        return SearchPlan((middle,), 0, 0, (), stops[:1])
    if not probes or half_budget < 1:
        return SearchPlan((middle,), 0, rows, measure_at, stops)
    probe_steps = min(1 + int((half_budget - 1) / probes), _MAX_PROBE_STEPS)
    return SearchPlan(rates, probe_steps, rows, measure_at, stops)


def measurement_steps(plan: SearchPlan, unseen_steps: int) -> tuple[int, ...]:
    """Return the steps at which to measure the gain, none later than `unseen_steps`.

    After that the validation rows have been trained on, and would overstate it.
    """
    early = tuple(steps for steps in plan.measure_at if steps <= unseen_steps)
    if len(early) >= min(2, len(plan.measure_at)):
        return early
    return tuple(sorted({unseen_steps // 2, unseen_steps} - {0}))


def probe_recipe(recipe: Recipe, rate_nano: int) -> Recipe:
    """Return the recipe for a short trial of one learning rate.

    It has no warm-up, which would outlast the probe and hide a rate that is too high.
    """
    rate = rate_nano / NANO
    return replace(recipe, learning_rate=rate, schedule=Schedule.CONSTANT, warmup_steps=0)


def pick_rate(gains: Mapping[int, float]) -> int:
    """Pick the lowest rate that is nearly the best, since short probes favour high rates."""
    best = max(gains.values())
    if best <= 0:
        return min(gains)
    return min(rate for rate, gain in gains.items() if gain >= _NEARLY_BEST * best)


def measure_gain(
    spec: Spec, steps: int, before: Sequence[float], after: Sequence[float]
) -> GainMeasurement:
    """Estimate the gain and its error from each validation row's summed loss.

    The error allows for both these rows and the held-out ones being a sample.
    """
    total, rows = sum(before), len(before)
    if not (0 < total < math.inf and math.isfinite(sum(after))):
        return GainMeasurement(steps, -1.0, 0.0)
    left = sum(after) / total
    squares = sum((now - left * was) ** 2 for was, now in zip(before, after, strict=True))
    row_spread = math.sqrt(squares / max(rows - 1, 1)) / (total / rows)
    doubt = row_spread * math.sqrt(1 / rows + 1 / held_out_count(spec.data.rows))
    return GainMeasurement(steps, 1 - left, doubt)


def expected_quality(incentive: Incentive, gain: float, doubt: float) -> float:
    """Return the mean of `pay.quality_ppm`, as a share, for a gain that is normal about `gain`."""
    least, target = incentive.min_gain_ppm / PPM, incentive.target_gain_ppm / PPM
    return (_mean_excess(gain - least, doubt) - _mean_excess(gain - target, doubt)) / (
        target - least
    )


def _mean_excess(mean: float, deviation: float) -> float:
    if deviation == 0:
        return max(mean, 0.0)
    unit = NormalDist()
    return mean * unit.cdf(mean / deviation) + deviation * unit.pdf(mean / deviation)


def should_stop(
    spec: Spec, incentive: Incentive, measurements: Sequence[GainMeasurement], steps: int
) -> bool:
    """Whether no later step is expected to add more bonus than the steps up to it cost.

    The forecast carries the last two measurements on, in a line against the logarithm of the
    schedule's summed rates. So it knows that a decayed rate adds little.
    """
    if not measurements:
        return incentive.bonus_wei <= incentive.step_wei * (spec.steps - steps)
    rates = (learning_rate(spec.recipe, spec.first_step + step) for step in range(spec.steps))
    summed_rates = [0.0, *accumulate(rates)]
    last = measurements[-1]
    if len(measurements) > 1:
        earlier = measurements[-2]
        span = math.log(summed_rates[last.steps] / summed_rates[earlier.steps])
        rise = (last.gain - earlier.gain) / span if span else 0
        slope = max(rise, _MIN_SLOPE * last.gain, 0)
    else:
        slope = max(last.gain, 0)  # The tangent to a line from the start.

    def quality_at(step: int) -> float:
        gain = last.gain + slope * math.log(summed_rates[step] / summed_rates[last.steps])
        return expected_quality(incentive, gain, last.doubt)

    now = quality_at(steps)
    return all(
        incentive.bonus_wei * (quality_at(later) - now) <= incentive.step_wei * (later - steps)
        for later in range(steps + 1, spec.steps + 1)
    )
