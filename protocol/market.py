"""What differs between the versions of the market, for the code that serves both."""

from dataclasses import astuple
from typing import Any, Protocol, TypeVar

from protocol import opening, task
from protocol.job_plan import JobPlan
from protocol.messages import Want
from protocol.pay import Estimate, Reward
from protocol.rules import Tariff
from protocol.task import Spec
from protocol.v1 import access as access_v1
from protocol.v1 import pay as pay_v1
from protocol.v2 import access as access_v2
from protocol.v2 import evidence
from protocol.v2 import pay as pay_v2
from protocol.v2 import terms as terms_v2
from protocol.v2.rules import RulesV2
from protocol.v2.state import TaskV2
from protocol.v2.terms import TermsV2
from protocol.versions import AnyRules, AnyTask, AnyTerms

T = TypeVar("T")


class Pricing(Protocol[T]):
    """A network's prices and deadlines, and its judgement of a task's terms."""

    def bid_wei(self, spec: Spec, price_wei: int) -> int:
        """Return what a trainer asks, given its operator's price."""

    def estimate(self, spec: Spec, reward: Reward, turns: int = 1) -> Estimate: ...

    def terms(
        self,
        spec: Spec,
        requester: str,
        budget_wei: int,
        *,
        recheck: bool,
        reward: Reward,
        turns: int = 1,
    ) -> T:
        """Build the terms to post. A verifier gets the time for `turns` checks, one by one."""

    def fault_in_terms(self, terms: T, spec: Spec) -> str | None:
        """Say why no honest node should work under these terms, if there is a reason."""

    def risk_to_trainer(self, terms: T, spec: Spec) -> str | None:
        """Say why a trainer should not lock a bond under them, if there is a reason."""

    def most_wei(self, terms: T, price_wei: int) -> int:
        """Return the budget that this price needs."""

    def bond_wei(self, terms: T, price_wei: int) -> int: ...


def pricing_for(rules: AnyRules, tariff: Tariff, base_fee_wei: int = 0) -> Pricing[Any]:
    if isinstance(rules, RulesV2):
        return pay_v2.PricingV2(rules, tariff, base_fee_wei)
    return pay_v1.PricingV1(rules, tariff)


def estimate_job(plan: JobPlan, pricing: Pricing[Any], reward: Reward, turns: int = 1) -> Estimate:
    parts = [astuple(pricing.estimate(spec, reward, turns)) for spec in plan.round_specs()]
    return Estimate(*(plan.trainers * sum(amounts) for amounts in zip(*parts, strict=True)))


def objection_wei(terms: AnyTerms, rules: AnyRules) -> int:
    """Return what a party must keep back, to appeal or dispute whatever the task's votes say."""
    if isinstance(terms, TermsV2):
        assert isinstance(rules, RulesV2)
        return pay_v2.deposit_wei(terms, rules)
    assert not isinstance(rules, RulesV2)
    return terms.groups * pay_v1.appeal_bond_wei(terms, rules)


def task_id(chain_id: int, market: str, terms: AnyTerms) -> bytes:
    if isinstance(terms, TermsV2):
        return terms_v2.task_id(chain_id, market, terms)
    return task.task_id(chain_id, market, terms)


def is_entitled(state: AnyTask, address: str, want: Want) -> bool:
    """Whether `address` may download this file in the task's present state."""
    if isinstance(state, TaskV2):
        return access_v2.is_entitled(state, address, want)
    return access_v1.is_entitled(state, address, want)


def trainer_disk_bytes(spec: Spec) -> int:
    return evidence.log_disk_bytes(spec) if spec.version == 2 else opening.trainer_disk_bytes(spec)


def checking_work(spec: Spec) -> int:
    """Return one verifier's work, as tokens × parameters."""
    return pay_v2.checking_work(spec) if spec.version == 2 else pay_v1.checking_work(spec)
