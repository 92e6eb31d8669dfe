import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from protocol import early_stopping, pay
from protocol.early_stopping import GainMeasurement, Incentive
from protocol.money import PPM
from protocol.task import Audit, AuditMode, Bounds, Schedule
from tests.protocol.samples import SEEDED, SPEC, with_recipe

INCENTIVE = Incentive(step_wei=1, bonus_wei=100, min_gain_ppm=10_000, target_gain_ppm=100_000)
BOUNDS = Bounds(min_steps=50, min_rate_nano=100, max_rate_nano=10_000)


def spec_of(steps=100, **recipe):
    spec = with_recipe(SPEC, total_steps=max(steps, 20), **recipe)
    return replace(spec, steps=steps, audit=Audit(AuditMode.SAMPLE, 1, 1))


def stops(gains, doubt=0.0, schedule=Schedule.CONSTANT, **incentive):
    measurements = [
        GainMeasurement(steps, gain, doubt) for steps, gain in zip((25, 50), gains, strict=False)
    ]
    spec = spec_of(schedule=schedule)
    return early_stopping.should_stop(spec, replace(INCENTIVE, **incentive), measurements, 50)


@SEEDED
@given(st.integers(1, 3000), st.floats(0, 1), st.integers(1, 64), st.integers(0, 5000))
def test_a_plan_keeps_to_its_budget_and_its_bounds(steps, share, batch_size, bonus_wei):
    bounds = replace(BOUNDS, min_steps=max(1, round(share * steps)))
    incentive = replace(INCENTIVE, bonus_wei=bonus_wei)
    plan = early_stopping.plan_search(spec_of(steps, batch_size=batch_size), bounds, incentive)

    cost = plan.cost_in_steps(batch_size, len(plan.measure_at))
    assert cost <= early_stopping.SEARCH_SHARE * min(steps, bonus_wei) + 1e-9
    assert all(bounds.min_steps <= stop < steps for stop in plan.stops)
    assert all(100 <= rate <= 10_000 for rate in plan.rates_nano)
    assert all(
        len(early_stopping.measurement_steps(plan, seen)) <= len(plan.measure_at)
        for seen in (1, 9, steps)
    )


def test_a_plan_probes_both_bounds_and_their_middle():
    plan = early_stopping.plan_search(spec_of(), BOUNDS, INCENTIVE)
    assert (plan.rates_nano, plan.stops) == ((100, 1000, 10_000), (50, 63, 79))


def test_bounds_that_leave_no_choice_cost_nothing():
    plan = early_stopping.plan_search(spec_of(), Bounds(100, 500, 500), INCENTIVE)
    assert (plan.rates_nano, plan.stops, plan.cost_in_steps(4, 0)) == ((500,), (), 0)


@pytest.mark.parametrize(
    ("unseen_steps", "measure_at"), [(100, (25, 50, 63, 79)), (62, (25, 50)), (30, (15, 30))]
)
def test_measurements_end_where_training_reaches_the_validation_rows(unseen_steps, measure_at):
    plan = early_stopping.plan_search(spec_of(), BOUNDS, INCENTIVE)
    assert early_stopping.measurement_steps(plan, unseen_steps) == measure_at


@pytest.mark.parametrize(
    ("gains", "rate"),
    [
        ((0.01, 0.05, 0.1), 3),
        ((0.01, 0.095, 0.1), 2),
        ((0.01, 0.05, -math.inf), 2),
        ((-0.2, -0.1, -0.3), 1),
    ],
)
def test_the_lowest_rate_that_is_nearly_the_best_is_picked(gains, rate):
    assert early_stopping.pick_rate(dict(enumerate(gains, start=1))) == rate


def test_a_measurements_error_grows_as_its_rows_disagree():
    even = early_stopping.measure_gain(SPEC, 5, [10, 30], [9, 27])
    uneven = early_stopping.measure_gain(SPEC, 5, [20, 20], [16, 20])

    assert (even.gain, even.doubt) == pytest.approx((0.1, 0))
    assert (uneven.gain, uneven.doubt) == pytest.approx((0.1, math.sqrt(0.02 * (1 / 2 + 1 / 5))))


@pytest.mark.parametrize(("before", "after"), [(0, 0), (1, math.nan), (math.inf, 1), (math.nan, 1)])
def test_a_loss_that_is_no_number_reads_as_harm(before, after):
    assert early_stopping.measure_gain(SPEC, 5, [before], [after]).gain < 0


@pytest.mark.parametrize("doubt", [0, 0.03])
@pytest.mark.parametrize("gain", [-0.1, 0.01, 0.04, 0.1, 0.2])
def test_expected_quality_is_the_mean_of_what_is_paid(gain, doubt):
    gains = np.random.default_rng(0).normal(gain, doubt, 4000)
    paid = np.mean([pay.quality_ppm(pay.Reward(), round(each * PPM)) for each in gains]) / PPM
    assert early_stopping.expected_quality(INCENTIVE, gain, doubt) == pytest.approx(paid, abs=0.015)


def test_it_stops_at_the_target_only_when_sure_of_it():
    assert stops([0.03, 0.101])
    assert not stops([0.03, 0.101], doubt=0.02)


def test_it_stops_when_the_gain_has_levelled_off_or_falls():
    assert not stops([0.02, 0.06])
    assert stops([0.059, 0.06])
    assert stops([0.07, 0.06])


def test_one_dip_does_not_end_a_run_that_has_much_to_earn():
    assert not stops([0.07, 0.06], bonus_wei=1000)
    assert stops([0.07, -0.01], bonus_wei=1000)


def test_a_dearer_trainer_stops_sooner():
    assert stops([0.02, 0.06], step_wei=2)


def test_a_decayed_rate_is_not_worth_the_same_steps():
    assert stops([0.02, 0.06], schedule=Schedule.COSINE, bonus_wei=90)
    assert not stops([0.02, 0.06], bonus_wei=90)


def test_it_looks_past_steps_that_earn_nothing():
    assert not stops([0.0, 0.05], min_gain_ppm=70_000, bonus_wei=1000)


def test_with_no_measurements_it_goes_on_if_the_bonus_could_pay_for_the_rest():
    assert stops([], bonus_wei=50)
    assert not stops([], bonus_wei=51)
