"""A task's prices, fees and deadlines, worked out from the work in it."""

from dataclasses import dataclass

from protocol.codec import Record
from protocol.money import PPM
from protocol.rows import max_bundle_bytes
from protocol.rules import MAX_BONUS_PPM, Tariff
from protocol.task import AuditMode, Spec, Terms
from protocol.v2.terms import TermsV2
from protocol.versions import AnyRules

BONUS_PPM = 250_000
MIN_GAIN_PPM = 10_000
TARGET_GAIN_PPM = 100_000
PRICED_WORK = 10**6 * 10**9  # A million tokens through a billion parameters.
FLOPS_PER_WORK = 6
SLOW_PATH_FACTOR = 3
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


def reward_of(terms: Terms | TermsV2) -> Reward:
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
    return tokens_in(spec, spec.steps * spec.recipe.batch_size)


def training_work(spec: Spec, steps: int) -> int:
    """Return the work in so many steps, as tokens × parameters."""
    return work_in(spec, tokens_in(spec, steps * spec.recipe.batch_size))


def tokens_in(spec: Spec, rows: int) -> int:
    return -(-rows * spec.data.tokens // spec.data.rows)


def work_in(spec: Spec, tokens: int) -> int:
    # The files' size is pinned, so understating the parameters cannot make a large model cheap.
    parameters = max(spec.model_parameters, spec.model.size_bytes // 8)
    return tokens * (parameters + spec.adapter_parameters)


def bid_wei(spec: Spec, tariff: Tariff, price_wei: int) -> int:
    """Return what a trainer asks, given its operator's price."""
    return tariff.flat_fee_wei + price_wei * training_work(spec, spec.base_steps) // PRICED_WORK


def step_wei(spec: Spec, price_wei: int) -> int:
    """Return what one more step is worth to a trainer, at its operator's price."""
    return price_wei * training_work(spec, 1) // PRICED_WORK


def max_training_work(spec: Spec) -> int:
    work = training_work(spec, spec.steps)
    return work * _OPEN_TIME_PPM // PPM if spec.bounds else work


def train_s(spec: Spec, tariff: Tariff) -> int:
    """Return the time that the trainer is allowed."""
    return duration_s(tariff, max_training_work(spec), max_bundle_bytes(spec.data))


def time_to_check_s(tariff: Tariff, rules: AnyRules, work: int, opening_bytes: int) -> int:
    return max(rules.min_check_s, duration_s(tariff, SLOW_PATH_FACTOR * work, opening_bytes))


def duration_s(tariff: Tariff, work: int, transfer_bytes: int) -> int:
    compute_s = FLOPS_PER_WORK * work // tariff.slowest_flops
    return tariff.slack_s + compute_s + transfer_bytes // tariff.slowest_bytes_per_s


def quality_ppm(terms: Terms | TermsV2 | Reward, gain_ppm: int) -> int:
    """Return the share of the bonus that this gain earns, in millionths."""
    earned = min(max(gain_ppm, terms.min_gain_ppm), terms.target_gain_ppm) - terms.min_gain_ppm
    return earned * PPM // (terms.target_gain_ppm - terms.min_gain_ppm)


def earned_wei(
    terms: Terms | TermsV2, price_wei: int, steps_done: int, quality: int
) -> tuple[int, int]:
    """Return the base and the bonus for accepted work. A step that diverged was computed too."""
    base_wei = price_wei * min(steps_done + 1, terms.base_steps) // terms.base_steps
    return base_wei, base_wei * terms.bonus_ppm * quality // PPM**2


@dataclass(frozen=True)
class Estimate:
    """What a task or a job costs at the network's prices, if it earns its whole bonus."""

    base_wei: int
    bonus_wei: int
    fees_wei: int
    reserve_wei: int = 0  # What the escrow must hold besides. It is normally refunded.

    @property
    def total_wei(self) -> int:
        return self.base_wei + self.bonus_wei + self.fees_wei

    @property
    def least_budget_wei(self) -> int:
        return self.total_wei + self.reserve_wei

    @property
    def budget_wei(self) -> int:
        """The default budget, which leaves room for a trainer that asks half as much again."""
        return self.least_budget_wei + (self.base_wei + self.bonus_wei) // 2
