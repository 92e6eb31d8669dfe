import pytest
from msgspec.structs import replace

from protocol.pay import Reward
from protocol.task import AuditMode
from protocol.v2.pay import PricingV2
from protocol.v2.rules import PRODUCTION_RULES, PRODUCTION_TARIFF
from tests.protocol.samples import with_recipe
from tests.protocol.v2.samples import SPEC, spec_of

PRICING = PricingV2(PRODUCTION_RULES, PRODUCTION_TARIFF, 10**7)
LONG = spec_of(1000, checked=30, window_steps=200)
LARGE = replace(
    LONG, model_parameters=7 * 10**9, data=replace(LONG.data, tokens=40_000, longest_row=512)
)


def terms_of(spec, pricing=PRICING):
    return pricing.terms(spec, "", 0, recheck=False, reward=Reward())


TERMS = terms_of(LARGE)


@pytest.mark.parametrize(
    ("spec", "verifiers", "shares"),
    [
        (SPEC, 200, 3),
        (LONG, 3, 3),
        (LONG, 12, 4),
        (LONG, 200, 6),
        (replace(LARGE, model_parameters=70 * 10**9), 200, 16),
        (spec_of(2000, AuditMode.FULL, 2000, window_steps=200), 3, 6),
    ],
)
def test_a_group_grows_with_the_pool_and_the_work(spec, verifiers, shares):
    assert PRICING.group_size(spec, verifiers) == shares


def test_the_standard_terms_are_fair_and_safe():
    assert PRICING.fault_in_terms(TERMS, LARGE) is PRICING.risk_to_trainer(TERMS, LARGE) is None


@pytest.mark.parametrize(
    ("field", "factor", "fault"),
    [
        ("seats", 2, "differ in seats"),
        ("windows", 2, "differ in windows"),
        ("share_fee_wei", 0.5, "verifiers' fee is below"),
        ("claim_fee_wei", 0.5, "jurors' fee is below"),
        ("share_fee_wei", 10**6, "half of its stake"),
        *((f"{x}_s", 0.99, "too short") for x in ("train", "check", "jury", "dispute")),
        *((f"{x}_s", 1000, "too long") for x in ("check", "jury", "dispute")),
    ],
)
def test_unfair_terms_are_named(field, factor, fault):
    terms = replace(TERMS, **{field: int(getattr(TERMS, field) * factor)})
    assert fault in PRICING.fault_in_terms(terms, LARGE)


@pytest.mark.parametrize("field", ["flat_fee_wei", "share_fee_wei", "claim_fee_wei"])
def test_a_trainer_refuses_a_fee_that_would_swell_its_bond(field):
    terms = replace(TERMS, **{field: 5 * getattr(TERMS, field)})
    assert "too high" in PRICING.risk_to_trainer(terms, LARGE)


@pytest.mark.parametrize("betas", [(0.999, 0.5), (0.9, 0.99999)])
def test_betas_that_adams_bound_does_not_cover_are_unfair(betas):
    spec = with_recipe(SPEC, beta1=betas[0], beta2=betas[1])
    assert "betas" in PRICING.fault_in_terms(terms_of(spec), spec)


def test_each_window_adds_the_time_to_commit_it():
    one, many = (terms_of(spec_of(1000, window_steps=each)) for each in (1000, 1))
    assert many.train_s - one.train_s >= 999 * 5 * 12  # Five blocks of 12 s each.


def test_the_flat_fee_follows_gas():
    dear = PricingV2(PRODUCTION_RULES, PRODUCTION_TARIFF, 10**9)
    assert terms_of(LARGE, dear).flat_fee_wei == 100 * TERMS.flat_fee_wei
