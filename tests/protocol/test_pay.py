import pytest
from msgspec.structs import replace

from protocol import pay
from protocol.money import COIN, PPM
from protocol.opening import max_opening_bytes
from protocol.rules import (
    DEVNET_RULES,
    DEVNET_TARIFF,
    MAX_BONUS_PPM,
    MAX_PHASE_S,
    PRODUCTION_RULES,
    PRODUCTION_TARIFF,
    Tariff,
)
from protocol.task import Audit, AuditMode, Bounds
from protocol.v1 import pay as pay_v1
from protocol.votes import UNMEASURED_GAIN
from tests.protocol.samples import SPEC, UNAUDITED, keys_of, with_recipe

RULES = DEVNET_RULES
# One wei, and one second, for each unit of work.
TARIFF = Tariff(10**15, flat_fee_wei=5, slowest_flops=6, slowest_bytes_per_s=2**60, slack_s=7)
PARAMETERS = 1_000_000 + 344
FULL = replace(SPEC, audit=Audit(AuditMode.FULL, 20, 3))
OPEN = replace(SPEC, bounds=Bounds(5, 1, 10))


def terms_of(spec=SPEC, tariff=DEVNET_TARIFF, rules=RULES, recheck=True):
    return pay_v1.fair_terms(spec, tariff, rules, keys_of("alice").address, COIN, recheck=recheck)


def fault(spec=SPEC, **changes):
    return pay_v1.fault_in_terms(replace(terms_of(spec), **changes), spec, DEVNET_TARIFF, RULES)


def test_a_bid_and_its_time_follow_the_tokens_and_the_parameters():
    work = 20 * 4 * 50 * PARAMETERS
    assert pay.bid_wei(SPEC, TARIFF, 2 * TARIFF.price_wei) == 5 + 2 * work
    assert pay.train_s(SPEC, TARIFF) == 7 + work


def test_an_open_recipe_is_bid_at_its_fewest_steps_and_timed_beyond_its_most():
    step_work = 4 * 50 * PARAMETERS
    assert pay.step_wei(OPEN, TARIFF.price_wei) == step_work
    assert pay.bid_wei(OPEN, TARIFF, TARIFF.price_wei) == 5 + 5 * step_work
    assert pay.train_s(OPEN, TARIFF) == 7 + 30 * step_work


@pytest.mark.parametrize(
    ("steps", "min_steps", "bonus_ppm"),
    [(20, 20, 250_000), (20, 5, 4 * PPM), (84, 5, MAX_BONUS_PPM), (85, 5, MAX_BONUS_PPM)],
)
def test_the_default_bonus_pays_for_the_most_steps_up_to_the_cap(steps, min_steps, bonus_ppm):
    spec = replace(with_recipe(total_steps=steps), steps=steps, bounds=Bounds(min_steps, 1, 10))
    assert terms_of(spec).bonus_ppm == bonus_ppm


def test_a_requesters_own_reward_reaches_the_terms_and_the_estimate():
    reward = pay.Reward(3 * PPM, 5, 50)
    terms = pay_v1.fair_terms(
        OPEN, TARIFF, RULES, keys_of("alice").address, COIN, recheck=False, reward=reward
    )
    estimate = pay_v1.estimate(OPEN, TARIFF, RULES, reward)
    assert pay.reward_of(terms) == reward
    assert estimate.total_wei == pay_v1.most_wei(terms, RULES, estimate.base_wei)


@pytest.mark.parametrize(("spec", "steps"), [(UNAUDITED, 0), (SPEC, 3), (FULL, 7)])
def test_a_fee_and_its_time_follow_one_verifiers_steps_and_the_held_out_rows(spec, steps):
    work = (steps * 4 + 5) * 50 * PARAMETERS
    assert pay_v1.fee_wei(spec, TARIFF) == 5 + work
    assert pay_v1.check_s(spec, TARIFF, RULES) == 7 + 3 * work


def test_a_check_gets_at_least_the_networks_minimum_time():
    assert pay_v1.check_s(SPEC, DEVNET_TARIFF, replace(RULES, min_check_s=9999)) == 9999


def test_a_slow_link_gets_more_time():
    slow = replace(DEVNET_TARIFF, slowest_bytes_per_s=1)
    assert pay.train_s(SPEC, slow) > pay.train_s(SPEC, DEVNET_TARIFF) + 5 * SPEC.data.tokens
    assert (
        pay_v1.check_s(SPEC, slow, RULES)
        > pay_v1.check_s(SPEC, DEVNET_TARIFF, RULES) + 20 * 344 * 4
    )


def test_understating_the_parameters_does_not_make_a_model_cheap():
    understated = replace(SPEC, model_parameters=1)
    assert pay_v1.fee_wei(understated, TARIFF) > pay_v1.fee_wei(SPEC, TARIFF) // 2


def test_a_bond_is_the_price_or_all_the_fees():
    terms = replace(terms_of(FULL), fee_wei=10)
    assert [pay_v1.bond_wei(terms, RULES, price) for price in (89, 90, 91)] == [90, 90, 91]


@pytest.mark.parametrize(
    ("gain_ppm", "quality_ppm"),
    [(0, 0), (10_000, 0), (10_001, 11), (55_000, PPM // 2), (100_000, PPM), (UNMEASURED_GAIN, PPM)],
)
def test_quality_runs_from_the_minimum_gain_to_the_target(gain_ppm, quality_ppm):
    assert pay.quality_ppm(terms_of(), gain_ppm) == quality_ppm


@pytest.mark.parametrize("spec", [SPEC, FULL, UNAUDITED, OPEN])
def test_the_estimate_is_the_most_that_the_usual_price_can_cost(spec):
    estimate, terms = pay_v1.estimate(spec, DEVNET_TARIFF, RULES), terms_of(spec)
    assert estimate.total_wei == pay_v1.most_wei(terms, RULES, estimate.base_wei)
    assert estimate.budget_wei >= pay_v1.most_wei(terms, RULES, estimate.base_wei * 149 // 100)


@pytest.mark.parametrize("spec", [SPEC, FULL, UNAUDITED, OPEN])
@pytest.mark.parametrize("recheck", [False, True])
@pytest.mark.parametrize(
    "network", [(DEVNET_TARIFF, DEVNET_RULES), (PRODUCTION_TARIFF, PRODUCTION_RULES)]
)
def test_fair_terms_have_no_fault(spec, recheck, network):
    assert pay_v1.fault_in_terms(terms_of(spec, *network, recheck), spec, *network) is None


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("pool", bytes(32)),
        ("spec_hash", bytes(32)),
        ("steps", 21),
        ("base_steps", 19),
        ("groups", 2),
        ("audited", False),
        ("half_precision", True),
    ],
)
def test_terms_that_differ_from_the_spec_are_unfair(field, value):
    assert fault(**{field: value}) == f"the terms and the spec differ in {field}"


def test_a_fee_below_the_tariff_is_unfair():
    assert fault(fee_wei=terms_of().fee_wei + 1) is None
    assert "fee is below" in fault(fee_wei=terms_of().fee_wei - 1)


@pytest.mark.parametrize("field", ["train_s", "check_s"])
def test_a_deadline_one_second_short_is_unfair(field):
    assert "too short" in fault(**{field: getattr(terms_of(), field) - 1})


def test_a_time_to_appeal_one_second_long_is_unfair():
    assert "time to appeal" in fault(appeal_s=terms_of().appeal_s + 1)


def test_a_time_to_check_that_could_hold_back_pay_is_unfair():
    most_s = pay.MAX_CHECK_FACTOR * terms_of().check_s
    assert fault(check_s=most_s) is None
    assert "time to check" in fault(check_s=most_s + 1)


def test_a_phase_of_more_than_90_days_is_unfair():
    assert fault(train_s=MAX_PHASE_S) is None
    assert "90 days" in fault(train_s=MAX_PHASE_S + 1)


def test_a_raised_minimum_gain_is_unfair_where_it_decides_the_base():
    assert fault(min_gain_ppm=pay.MIN_GAIN_PPM + 1) is None
    assert "minimum gain" in fault(UNAUDITED, min_gain_ppm=pay.MIN_GAIN_PPM + 1)


@pytest.mark.parametrize("adapter_parameters", [10**3, 10**7, 10**9])
def test_the_time_to_send_every_opening_is_allowed_as_far_as_verifiers_accept(adapter_parameters):
    spec = replace(SPEC, adapter_parameters=adapter_parameters, audit=Audit(AuditMode.FULL, 20, 8))
    network = DEVNET_TARIFF, DEVNET_RULES
    terms = pay_v1.fair_terms(spec, *network, "requester", 1, recheck=False)
    ample_s = pay_v1.ample_check_s(spec, *network)
    sent_bytes = ample_s // 2 * DEVNET_TARIFF.slowest_bytes_per_s

    assert sent_bytes >= 24 * max_opening_bytes(spec) or ample_s == 4 * terms.check_s
    assert pay_v1.fault_in_terms(replace(terms, check_s=ample_s), spec, *network) is None
