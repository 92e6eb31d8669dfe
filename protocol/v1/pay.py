"""Version 1's fees, bonds and deadlines, and which terms are fair."""

from dataclasses import astuple, dataclass

from msgspec.structs import replace

from protocol.fold import is_bounded
from protocol.job_plan import JobPlan
from protocol.money import PPM
from protocol.opening import max_opening_bytes
from protocol.pay import (
    MAX_CHECK_FACTOR,
    MAX_FEE_FACTOR,
    PRICED_WORK,
    Estimate,
    Reward,
    bid_wei,
    default_reward,
    time_to_check_s,
    tokens_in,
    train_s,
    work_in,
)
from protocol.rows import held_out_count
from protocol.rules import MAX_PHASE_S, Rules, Tariff
from protocol.task import AuditMode, Precision, Spec, Terms


def checked_tokens(spec: Spec) -> int:
    """Return the tokens that one verifier runs through the model.

    Two forward passes over a held-out row cost about one training pass.
    """
    steps = -(-spec.audit.steps // spec.audit.groups)
    return tokens_in(spec, steps * spec.recipe.batch_size + held_out_count(spec.data.rows))


def checking_work(spec: Spec) -> int:
    return work_in(spec, checked_tokens(spec))


def fee_wei(spec: Spec, tariff: Tariff) -> int:
    """Return what each verifier is paid."""
    return tariff.flat_fee_wei + tariff.price_wei * checking_work(spec) // PRICED_WORK


def check_s(spec: Spec, tariff: Tariff, rules: Rules) -> int:
    """Return the time that a verifier is allowed."""
    return time_to_check_s(tariff, rules, checking_work(spec), max_opening_bytes(spec))


def opening_s(spec: Spec, tariff: Tariff, copies: int) -> int:
    """Return the time to send so many copies of each group's opening, on the slowest link."""
    return -(-copies * spec.audit.groups * max_opening_bytes(spec) // tariff.slowest_bytes_per_s)


def can_open_in(spec: Spec, tariff: Tariff, checking_s: int) -> bool:
    """Whether half of this time to check gets one copy to each group, whose seats pass it on."""
    return opening_s(spec, tariff, 1) <= checking_s // 2


def ample_check_s(spec: Spec, tariff: Tariff, rules: Rules) -> int:
    """Return a time to check whose first half lets the trainer open to every seat by itself.

    It is never more than verifiers accept.
    """
    least_s = check_s(spec, tariff, rules)
    wanted_s = 2 * opening_s(spec, tariff, rules.group_size)
    return max(least_s, min(wanted_s, MAX_CHECK_FACTOR * least_s, MAX_PHASE_S))


def fees_wei(terms: Terms, rules: Rules) -> int:
    """Return the fees of all the task's verifiers, leaving out any appeal."""
    return terms.groups * rules.group_size * terms.fee_wei


def bond_wei(terms: Terms, rules: Rules, price_wei: int) -> int:
    """Return what the trainer puts up, and loses if its work is rejected.

    It is never less than the fees, so that a rejected task is refunded in full.
    """
    return max(price_wei, fees_wei(terms, rules))


def appeal_bond_wei(terms: Terms, rules: Rules) -> int:
    """Return what an appeal of one group's verdict puts up, and loses if it changes nothing."""
    return rules.appeal_size * terms.fee_wei


def most_wei(terms: Terms, rules: Rules, price_wei: int) -> int:
    """Return the most that a task can cost at this price."""
    return price_wei + price_wei * terms.bonus_ppm // PPM + fees_wei(terms, rules)


def estimate(spec: Spec, tariff: Tariff, rules: Rules, reward: Reward | None = None) -> Estimate:
    base = bid_wei(spec, tariff, tariff.price_wei)
    fees = spec.audit.groups * rules.group_size * fee_wei(spec, tariff)
    return Estimate(base, base * (reward or default_reward(spec)).bonus_ppm // PPM, fees)


def estimate_job(plan: JobPlan, tariff: Tariff, rules: Rules, reward: Reward) -> Estimate:
    parts = [astuple(estimate(spec, tariff, rules, reward)) for spec in plan.round_specs()]
    return Estimate(*(plan.trainers * sum(amounts) for amounts in zip(*parts, strict=True)))


def fair_terms(
    spec: Spec,
    tariff: Tariff,
    rules: Rules,
    requester: str,
    budget_wei: int,
    *,
    recheck: bool,
    reward: Reward | None = None,
) -> Terms:
    """Build the terms that the network's tariff gives for this spec.

    With `recheck`, the time to appeal leaves the requester room to repeat the checks.
    """
    checking_s, reward = check_s(spec, tariff, rules), reward or default_reward(spec)
    return Terms(
        requester=requester,
        pool=spec.pool,
        spec_hash=spec.hash,
        budget_wei=budget_wei,
        fee_wei=fee_wei(spec, tariff),
        bonus_ppm=reward.bonus_ppm,
        min_gain_ppm=reward.min_gain_ppm,
        target_gain_ppm=reward.target_gain_ppm,
        steps=spec.steps,
        base_steps=spec.base_steps,
        groups=spec.audit.groups,
        audited=spec.audit.mode != AuditMode.NONE,
        half_precision=spec.recipe.precision == Precision.BFLOAT16,
        train_s=train_s(spec, tariff),
        check_s=checking_s,
        appeal_s=rules.min_appeal_s + (checking_s * spec.audit.groups if recheck else 0),
    )


def mismatch(terms: Terms, spec: Spec) -> str | None:
    """Say where the terms and the spec differ, if they do.

    The chain sees only the terms, so they repeat what it must know of the spec.
    """
    if spec.version != 1:
        return "the spec is for another version of the market"
    repeated = {
        "pool": spec.pool,
        "spec_hash": spec.hash,
        "steps": spec.steps,
        "base_steps": spec.base_steps,
        "groups": spec.audit.groups,
        "audited": spec.audit.mode != AuditMode.NONE,
        "half_precision": spec.recipe.precision == Precision.BFLOAT16,
    }
    for field, value in repeated.items():
        if getattr(terms, field) != value:
            return f"the terms and the spec differ in {field}"
    return None


def fault_in_terms(terms: Terms, spec: Spec, tariff: Tariff, rules: Rules) -> str | None:
    """Say why no honest trainer or verifier should work under these terms, if there is a reason."""
    if fault := mismatch(terms, spec):
        return fault
    fair = fair_terms(spec, tariff, rules, terms.requester, terms.budget_wei, recheck=True)
    if not terms.audited and terms.min_gain_ppm > fair.min_gain_ppm:
        return "the minimum gain is so high that honest work could go unpaid"
    if terms.fee_wei < fair.fee_wei:
        return "the verifiers' fee is below the network's standard price"
    if terms.train_s < fair.train_s or terms.check_s < fair.check_s:
        return "a deadline is too short for the work"
    # Verifiers wait for half of this time if the requester holds back the held-out rows.
    if terms.check_s > MAX_CHECK_FACTOR * fair.check_s:
        return "the time to check holds back pay for too long"
    if terms.appeal_s > fair.appeal_s:
        return "the time to appeal holds back pay for too long"
    if max(terms.train_s, terms.check_s, terms.appeal_s) > MAX_PHASE_S:
        return "the task would take more than 90 days"
    return None


def risk_to_trainer(terms: Terms, spec: Spec, tariff: Tariff) -> str | None:
    """Say why a trainer should not lock a bond under these terms, if there is a reason.

    Verifiers do not go by this. If they did, a trainer that took such a task would go unpaid.
    """
    if terms.fee_wei > MAX_FEE_FACTOR * fee_wei(spec, tariff):
        return "the verifiers' fee, which sets the bond and the cost of an appeal, is too high"
    if not is_bounded(spec.recipe):
        return "with these betas, honest weights could be taken for forged ones"
    if not can_open_in(spec, tariff, terms.check_s):
        return "the time to check is too short to send every group its opening"
    return None


@dataclass(frozen=True)
class PricingV1:
    """The prices and deadlines of a version 1 network."""

    rules: Rules
    tariff: Tariff

    def bid_wei(self, spec: Spec, price_wei: int) -> int:
        return bid_wei(spec, self.tariff, price_wei)

    def estimate(self, spec: Spec, reward: Reward, turns: int = 1) -> Estimate:
        return estimate(spec, self.tariff, self.rules, reward)

    def terms(
        self,
        spec: Spec,
        requester: str,
        budget_wei: int,
        *,
        recheck: bool,
        reward: Reward,
        turns: int = 1,
    ) -> Terms:
        tariff, rules = self.tariff, self.rules
        terms = fair_terms(
            spec, tariff, rules, requester, budget_wei, recheck=recheck, reward=reward
        )
        queued_s = min(turns * terms.check_s, MAX_PHASE_S)
        return replace(terms, check_s=max(ample_check_s(spec, tariff, rules), queued_s))

    def fault_in_terms(self, terms: Terms, spec: Spec) -> str | None:
        return fault_in_terms(terms, spec, self.tariff, self.rules)

    def risk_to_trainer(self, terms: Terms, spec: Spec) -> str | None:
        return risk_to_trainer(terms, spec, self.tariff)

    def most_wei(self, terms: Terms, price_wei: int) -> int:
        return most_wei(terms, self.rules, price_wei)

    def bond_wei(self, terms: Terms, price_wei: int) -> int:
        return bond_wei(terms, self.rules, price_wei)
