"""A task's prices, fees and deadlines, worked out from the work in it."""

from dataclasses import astuple, dataclass

from protocol.codec import Record
from protocol.job_plan import JobPlan
from protocol.money import PPM
from protocol.opening import max_opening_bytes
from protocol.rows import held_out_count, max_bundle_bytes
from protocol.rules import MAX_BONUS_PPM, MAX_PHASE_S, Rules, Tariff
from protocol.task import AuditMode, Precision, Spec, Terms

BONUS_PPM = 250_000
MIN_GAIN_PPM = 10_000
TARGET_GAIN_PPM = 100_000
_PRICED_WORK = 10**6 * 10**9  # A million tokens through a billion parameters.
FLOPS_PER_WORK = 6
_SLOW_PATH_FACTOR = 3
MAX_CHECK_FACTOR = 4
MAX_FEE_FACTOR = 4
# In an open recipe the trainer also tries learning rates, and watches its gain.
_OPEN_TIME_PPM = 1_500_000


class Reward(Record, frozen=True):
    """The bonus that a trainer can earn by lowering the held-out loss.

    Quality runs from 0 at the minimum gain to 1 at the target, which earns the whole bonus.
    """

    bonus_ppm: int = BONUS_PPM
    min_gain_ppm: int = MIN_GAIN_PPM
    target_gain_ppm: int = TARGET_GAIN_PPM


def reward_of(terms: Terms) -> Reward:
    return Reward(terms.bonus_ppm, terms.min_gain_ppm, terms.target_gain_ppm)


def default_reward(spec: Spec) -> Reward:
    """Return the reward for a job that sets none.

    At full quality an open recipe pays what its most steps would, had they been pinned.
    """
    return Reward(min(MAX_BONUS_PPM, (PPM + BONUS_PPM) * spec.steps // spec.base_steps - PPM))


def reward_for(spec: Spec, reward: Reward) -> Reward:
    """Scale a job's reward to one of its tasks, which is asked for its share of the gain."""
    least, target = (
        gain_ppm * spec.steps // spec.recipe.total_steps
        for gain_ppm in (reward.min_gain_ppm, reward.target_gain_ppm)
    )
    # With no audit the minimum decides who is paid, and honest work late in a job may gain nothing.
    if spec.first_step and spec.audit.mode == AuditMode.NONE:
        least = 0
    return Reward(reward.bonus_ppm, least, max(target, least + 1))


def training_tokens(spec: Spec) -> int:
    """Return the tokens that the task trains on: in an open recipe, the most that it may."""
    return _tokens_in(spec, spec.steps * spec.recipe.batch_size)


def training_work(spec: Spec, steps: int) -> int:
    """Return the work in so many steps, as tokens × parameters."""
    return _work(spec, _tokens_in(spec, steps * spec.recipe.batch_size))


def checked_tokens(spec: Spec) -> int:
    """Return the tokens that one verifier runs through the model.

    Two forward passes over a held-out row cost about one training pass.
    """
    steps = -(-spec.audit.steps // spec.audit.groups)
    return _tokens_in(spec, steps * spec.recipe.batch_size + held_out_count(spec.data.rows))


def checking_work(spec: Spec) -> int:
    return _work(spec, checked_tokens(spec))


def _tokens_in(spec: Spec, rows: int) -> int:
    return -(-rows * spec.data.tokens // spec.data.rows)


def _work(spec: Spec, tokens: int) -> int:
    # The files' size is pinned, so understating the parameters cannot make a large model cheap.
    parameters = max(spec.model_parameters, spec.model.size_bytes // 8)
    return tokens * (parameters + spec.adapter_parameters)


def bid_wei(spec: Spec, tariff: Tariff, price_wei: int) -> int:
    """Return what a trainer asks, given its operator's price."""
    return tariff.flat_fee_wei + price_wei * training_work(spec, spec.base_steps) // _PRICED_WORK


def step_wei(spec: Spec, price_wei: int) -> int:
    """Return what one more step is worth to a trainer, at its operator's price."""
    return price_wei * training_work(spec, 1) // _PRICED_WORK


def fee_wei(spec: Spec, tariff: Tariff) -> int:
    """Return what each verifier is paid."""
    return tariff.flat_fee_wei + tariff.price_wei * checking_work(spec) // _PRICED_WORK


def max_training_work(spec: Spec) -> int:
    work = training_work(spec, spec.steps)
    return work * _OPEN_TIME_PPM // PPM if spec.bounds else work


def train_s(spec: Spec, tariff: Tariff) -> int:
    """Return the time that the trainer is allowed."""
    return _duration_s(tariff, max_training_work(spec), max_bundle_bytes(spec.data))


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


def time_to_check_s(tariff: Tariff, rules: Rules, work: int, opening_bytes: int) -> int:
    return max(rules.min_check_s, _duration_s(tariff, _SLOW_PATH_FACTOR * work, opening_bytes))


def _duration_s(tariff: Tariff, work: int, transfer_bytes: int) -> int:
    compute_s = FLOPS_PER_WORK * work // tariff.slowest_flops
    return tariff.slack_s + compute_s + transfer_bytes // tariff.slowest_bytes_per_s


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


def quality_ppm(terms: Terms | Reward, gain_ppm: int) -> int:
    """Return the share of the bonus that this gain earns, in millionths."""
    earned = min(max(gain_ppm, terms.min_gain_ppm), terms.target_gain_ppm) - terms.min_gain_ppm
    return earned * PPM // (terms.target_gain_ppm - terms.min_gain_ppm)


def earned_wei(terms: Terms, price_wei: int, steps_done: int, quality: int) -> tuple[int, int]:
    """Return the base and the bonus for accepted work. A step that diverged was computed too."""
    base_wei = price_wei * min(steps_done + 1, terms.base_steps) // terms.base_steps
    return base_wei, base_wei * terms.bonus_ppm * quality // PPM**2


@dataclass(frozen=True)
class Estimate:
    """What a task or a job costs at the network's prices, if it earns its whole bonus."""

    base_wei: int
    bonus_wei: int
    fees_wei: int

    @property
    def total_wei(self) -> int:
        return self.base_wei + self.bonus_wei + self.fees_wei

    @property
    def budget_wei(self) -> int:
        """The default budget, which leaves room for a trainer that asks half as much again."""
        return self.total_wei + (self.base_wei + self.bonus_wei) // 2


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
    if not can_open_in(spec, tariff, terms.check_s):
        return "the time to check is too short to send every group its opening"
    return None
