"""The tasks that simulated requesters post, priced and timed by the product's own rules."""

from dataclasses import dataclass
from functools import cache

from msgspec.structs import replace

from protocol import pay
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF
from protocol.task import Audit, AuditMode, Dataset, Spec, Terms
from protocol.v1 import pay as pay_v1
from tests.protocol.samples import RECIPE, SPEC

RULES, TARIFF = DEVNET_RULES, DEVNET_TARIFF
STEPS = (50, 100, 200, 400)
TYPICAL_WORK_PER_S = 10**11 / 6  # 100 GFLOPS, ten times the slowest that the tariff allows.
_PARAMETERS = 135_000_000
_VOTING_S = 30


@dataclass(frozen=True, eq=False)
class Work:
    spec: Spec
    terms: Terms
    amount: int  # Tokens × parameters.
    fair_price_wei: int
    checking_s: float


@cache
def work_of(requester, steps, batch_size=8, rows=1000):
    """A 135M model on rows of 128 tokens, with the default audit."""
    spec = replace(
        SPEC,
        model_parameters=_PARAMETERS,
        data=Dataset(b"r" * 32, b"g" * 32, rows=rows, tokens=128 * rows, longest_row=128),
        recipe=replace(RECIPE, total_steps=steps, batch_size=batch_size),
        steps=steps,
        audit=Audit(AuditMode.SAMPLE, min(steps, max(3, steps * 3 // 100)), 1),
    )
    estimate = pay_v1.estimate(spec, TARIFF, RULES)
    terms = pay_v1.fair_terms(spec, TARIFF, RULES, requester, estimate.budget_wei, recheck=False)
    checking_s = _VOTING_S + pay_v1.checked_tokens(spec) * _PARAMETERS / TYPICAL_WORK_PER_S
    return Work(spec, terms, pay.training_work(spec, steps), estimate.base_wei, checking_s)


def token_work(requester):
    """The least that makes a real task, for those who want only the attestation."""
    return work_of(requester, steps=1, batch_size=1, rows=2)


@cache
def bid_wei(work, price_wei):
    return pay.bid_wei(work.spec, TARIFF, price_wei)
