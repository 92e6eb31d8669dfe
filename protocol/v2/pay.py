"""Version 2's fees, bonds and deadlines, and which terms are fair."""

from dataclasses import dataclass

from msgspec.structs import replace

from protocol import pay
from protocol.adapter import max_adapter_bytes
from protocol.fold import is_bounded
from protocol.money import PPM
from protocol.rows import held_out_count
from protocol.rules import MAX_PHASE_S, Tariff
from protocol.task import AuditMode, Precision, Spec
from protocol.v2 import evidence
from protocol.v2 import terms as sums
from protocol.v2.ballots import MAX_SHARE_STEPS
from protocol.v2.log import MAX_WINDOWS, moments_bytes, window_count
from protocol.v2.rules import MAX_HELD_S, MAX_SEATS, PAID_BATCHES, RulesV2
from protocol.v2.sample import all_checked_steps
from protocol.v2.terms import TermsV2
from protocol.v2.votes import ClaimKind
from protocol.witness import WITNESS_TOLERANCE

MAX_UNPAID_FACTOR = 2  # A seat gives up a share with more than so many times its paid tokens.
_WINDOWS_A_FLAT_FEE = 8  # A window's commit takes about an eighth of a trainer's other gas.
_POOL_SEATS_A_SHARE = 3
# However low its bid, a long task gets so many shares, or a few colluders hide too much of it.
_SAFE_SHARES, _SAFE_STEPS = 6, 5
_FLAT_FEES_PPM = 25_000  # Of the bid: the most that a larger group may cost in flat fees.


def share_steps(spec: Spec) -> int:
    """Return the most steps in one share."""
    return -(-all_checked_steps(spec, spec.steps) * spec.copies // spec.shares)


def share_rows(spec: Spec) -> int:
    """Return the most rows in one share. Measuring a held-out row is priced as training on it."""
    held_out = -(-held_out_count(spec.data.rows) // spec.shares)
    return share_steps(spec) * spec.recipe.batch_size + held_out


def paid_tokens(spec: Spec, rows: int) -> int:
    """Return the most tokens that a fee for so many rows pays for. Few samples have more."""
    longest = spec.data.longest_row
    return min(rows * longest, pay.tokens_in(spec, rows) * 5 // 4 + 4 * longest)


def share_tokens(spec: Spec) -> int:
    """Return the tokens that earn the whole of a share's fee."""
    return paid_tokens(spec, share_rows(spec))


def checking_work(spec: Spec) -> int:
    """Return the work of one share, if its rows are of the mean length."""
    return pay.work_in(spec, pay.tokens_in(spec, share_rows(spec)))


def witness_tolerance(spec: Spec) -> int:
    precision = spec.recipe.precision
    return 0 if precision == Precision.EXACT else WITNESS_TOLERANCE[precision == Precision.BFLOAT16]


def mismatch(terms: TermsV2, spec: Spec) -> str | None:
    """Say where the terms and the spec differ, if they do."""
    if spec.version != 2:
        return "the spec is for another version of the market"
    if window_count(spec) > MAX_WINDOWS:
        return f"the log has more than {MAX_WINDOWS:,} windows"
    repeated = {
        "pool": spec.pool,
        "spec_hash": spec.hash,
        "steps": spec.steps,
        "base_steps": spec.base_steps,
        "windows": window_count(spec),
        "seats": spec.shares,
        "audited": spec.audit.mode != AuditMode.NONE,
        "witness_tolerance": witness_tolerance(spec),
    }
    differing = (field for field, value in repeated.items() if getattr(terms, field) != value)
    return next((f"the terms and the spec differ in {field}" for field in differing), None)


@dataclass(frozen=True)
class PricingV2:
    """The prices and deadlines of a version 2 network, while gas has this base fee."""

    rules: RulesV2
    tariff: Tariff
    base_fee_wei: int = 0

    @property
    def flat_fee_wei(self) -> int:
        # Above the floor, which may rise before the task is mined.
        return self.rules.least_flat_fee_wei(self.base_fee_wei) * 3 // 2

    def group_size(self, spec: Spec, verifiers: int) -> int:
        """Choose the number of shares: more in a larger pool, while the task is worth their gas."""
        checked = all_checked_steps(spec, spec.steps) * spec.copies
        bid_wei = self.bid_wei(spec, self.tariff.price_wei)
        is_full = spec.audit.mode == AuditMode.FULL
        wanted = verifiers if is_full else verifiers // _POOL_SEATS_A_SHARE
        affordable = bid_wei * _FLAT_FEES_PPM // PPM // self.flat_fee_wei
        wanted = min(wanted, checked, max(affordable, min(_SAFE_SHARES, checked // _SAFE_STEPS)))
        needed = max(self.rules.min_seats, spec.copies, -(-checked // MAX_SHARE_STEPS))
        return min(MAX_SEATS, max(wanted, needed))

    def bid_wei(self, spec: Spec, price_wei: int) -> int:
        windows_wei = (window_count(spec) - 1) * self.tariff.flat_fee_wei // _WINDOWS_A_FLAT_FEE
        return pay.bid_wei(spec, self.tariff, price_wei) + windows_wei

    def estimate(self, spec: Spec, reward: pay.Reward, turns: int = 1) -> pay.Estimate:
        base_wei = self.bid_wei(spec, self.tariff.price_wei)
        # The time for a recheck can raise the fees, which pay for it.
        terms, slowest = (
            self.terms(spec, "", 0, recheck=recheck, reward=reward, turns=turns)
            for recheck in (False, True)
        )
        rows = all_checked_steps(spec, spec.steps) * spec.copies * spec.recipe.batch_size
        tokens = pay.tokens_in(spec, rows + held_out_count(spec.data.rows))
        work_wei = terms.share_fee_wei * tokens // share_tokens(spec)
        fees_wei = max(
            spec.shares * self._holding_wei(terms), spec.shares * terms.flat_fee_wei + work_wei
        )
        reserve_wei = sums.least_budget_wei(slowest, self.rules, 0) - fees_wei
        return pay.Estimate(base_wei, base_wei * reward.bonus_ppm // PPM, fees_wei, reserve_wei)

    def terms(
        self,
        spec: Spec,
        requester: str,
        budget_wei: int,
        *,
        recheck: bool,
        reward: pay.Reward,
        turns: int = 1,
    ) -> TermsV2:
        """Build the standard terms. A seat gets the time to check `turns` shares, one by one."""
        check_s = self._check_s(spec)
        terms = TermsV2(
            requester=requester,
            pool=spec.pool,
            spec_hash=spec.hash,
            budget_wei=budget_wei,
            flat_fee_wei=self.flat_fee_wei,
            share_fee_wei=self._price_wei(spec, share_tokens(spec)),
            claim_fee_wei=self._claim_fee_wei(spec, self.flat_fee_wei),
            bonus_ppm=reward.bonus_ppm,
            min_gain_ppm=reward.min_gain_ppm,
            target_gain_ppm=reward.target_gain_ppm,
            steps=spec.steps,
            base_steps=spec.base_steps,
            windows=window_count(spec),
            seats=spec.shares,
            audited=spec.audit.mode != AuditMode.NONE,
            witness_tolerance=witness_tolerance(spec),
            train_s=self._train_s(spec),
            check_s=turns * check_s,
            jury_s=self._jury_s(spec),
            dispute_s=self._dispute_s(spec, recheck=recheck),
        )
        unpaid_wei = self._holding_wei(terms) - terms.flat_fee_wei
        return replace(terms, share_fee_wei=max(terms.share_fee_wei, unpaid_wei))

    def fault_in_terms(self, terms: TermsV2, spec: Spec) -> str | None:
        """Say why no honest node should work under these terms, if there is a reason."""
        if fault := mismatch(terms, spec):
            return fault
        if not is_bounded(spec.recipe):
            return "with these betas, honest weights could be taken for forged ones"
        if share_steps(spec) > MAX_SHARE_STEPS:
            return f"a verifier would have more than {MAX_SHARE_STEPS} steps to check"
        if not terms.audited and terms.min_gain_ppm > pay.MIN_GAIN_PPM:
            return "the minimum gain is so high that honest work could go unpaid"
        if terms.share_fee_wei < self._price_wei(spec, share_tokens(spec)):
            return "the verifiers' fee is below the network's standard price"
        if terms.claim_fee_wei < self._claim_fee_wei(spec, terms.flat_fee_wei):
            return "the jurors' fee is below the network's standard price"
        if 2 * terms.share_fee_wei > self.rules.stake_wei:
            return "a verifier's fee would be more than half of its stake"
        times = terms.train_s, terms.check_s, terms.jury_s, terms.dispute_s
        least = self._train_s(spec), self._check_s(spec), self._jury_s(spec)
        if any(map(int.__lt__, times, (*least, self._dispute_s(spec, recheck=False)))):
            return "a deadline is too short for the work"
        most = [pay.MAX_CHECK_FACTOR * each for each in least[1:]]
        if any(map(int.__gt__, times[1:], (*most, self._dispute_s(spec, recheck=True)))):
            return "a deadline holds back pay for too long"
        if terms.train_s > MAX_PHASE_S or sum(times[1:]) > MAX_HELD_S:
            return "the task would take more than 90 days, or its check more than 14"
        return None

    def risk_to_trainer(self, terms: TermsV2, spec: Spec) -> str | None:
        """Say why a trainer should not lock a bond, which these fees are part of."""
        share_wei = max(self._price_wei(spec, share_tokens(spec)), self._holding_wei(terms))
        fees = terms.flat_fee_wei, terms.share_fee_wei, terms.claim_fee_wei
        usual = self.flat_fee_wei, share_wei, self._claim_fee_wei(spec, terms.flat_fee_wei)
        if any(fee > pay.MAX_FEE_FACTOR * each for fee, each in zip(fees, usual, strict=True)):
            return "the verifiers' fees, which set the bond and the cost of a dispute, are too high"
        return None

    def most_wei(self, terms: TermsV2, price_wei: int) -> int:
        return sums.least_budget_wei(terms, self.rules, price_wei)

    def bond_wei(self, terms: TermsV2, price_wei: int) -> int:
        return sums.bond_wei(terms, self.rules, price_wei)

    def evidence_s(self, spec: Spec) -> int:
        """Return the time in which the slowest link sends each seat its files.

        That must also do to send one share's files to each of a batch of jurors.
        """
        share_bytes = spec.copies * evidence.sample_bytes(spec) // spec.shares
        all_bytes = max(spec.shares, self.rules.margin) * (
            share_bytes + evidence.common_bytes(spec)
        )
        return self.tariff.slack_s // 2 + all_bytes // self.tariff.slowest_bytes_per_s

    def _train_s(self, spec: Spec) -> int:
        """Each window's commit must be mined and confirmed before the next."""
        windows_s = (window_count(spec) - 1) * self.rules.accept_s // 4
        return pay.train_s(spec, self.tariff) + windows_s

    def _check_s(self, spec: Spec) -> int:
        compute_s = self.tariff.slack_s // 2 + self._compute_s(spec, share_tokens(spec))
        return max(self.rules.min_check_s, self.evidence_s(spec) + compute_s)

    def _jury_s(self, spec: Spec) -> int:
        """Half is for a batch of jurors to get one claim's files, and half for checking it."""
        claim_bytes = max(evidence.max_step_bytes(spec), evidence.max_blocks_bytes(spec))
        batch_bytes = self.rules.margin * (claim_bytes + evidence.common_bytes(spec))
        half_s = max(batch_bytes // self.tariff.slowest_bytes_per_s, self._claim_s(spec))
        return max(self.rules.min_check_s, self.tariff.slack_s + 2 * half_s)

    def _dispute_s(self, spec: Spec, *, recheck: bool) -> int:
        """The requester downloads the result, and either party may have one claim checked."""
        result_bytes = max_adapter_bytes(spec.adapter_parameters)
        result_bytes += moments_bytes(spec) if spec.gives_moments else 0
        review_s = result_bytes // self.tariff.slowest_bytes_per_s + self._claim_s(spec)
        recheck_s = self.evidence_s(spec) + spec.shares * self._compute_s(spec, share_tokens(spec))
        return self.rules.min_dispute_s + review_s + (recheck_s if recheck else 0)

    def _claim_s(self, spec: Spec) -> int:
        return self._compute_s(spec, paid_tokens(spec, spec.recipe.batch_size))

    def _compute_s(self, spec: Spec, tokens: int) -> int:
        passes = 1 if spec.recipe.precision == Precision.EXACT else pay.SLOW_PATH_FACTOR
        return passes * pay.FLOPS_PER_WORK * pay.work_in(spec, tokens) // self.tariff.slowest_flops

    def _price_wei(self, spec: Spec, tokens: int) -> int:
        return self.tariff.price_wei * pay.work_in(spec, tokens) // pay.PRICED_WORK

    def _claim_fee_wei(self, spec: Spec, flat_fee_wei: int) -> int:
        """One step's price, or as much of it as the Market's ceiling on a deposit allows."""
        most_wei = self.rules.stake_wei // 4 // (PAID_BATCHES * self.rules.margin + 1)
        step_wei = self._price_wei(spec, pay.tokens_in(spec, spec.recipe.batch_size))
        return max(0, min(step_wei, most_wei - flat_fee_wei))

    def _holding_wei(self, terms: TermsV2) -> int:
        return (terms.check_s + terms.jury_s + terms.dispute_s) * self.rules.hold_wei_per_s


def deposit_wei(terms: TermsV2, rules: RulesV2) -> int:
    """Return what it takes to dispute a ballot, or to claim a forgery after the verdict."""
    return sums.dispute_cost_wei(terms, rules, ClaimKind.FORGERY)
