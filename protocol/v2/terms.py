"""What the version 2 contracts know of a task, and the sums that follow from it."""

import msgspec
from eth_abi.abi import encode as abi_encode
from eth_utils.crypto import keccak

from protocol.codec import Address, Count, Hash, Record, Wei
from protocol.money import PPM
from protocol.v2.rules import PAID_BATCHES, RulesV2
from protocol.v2.votes import ClaimKind


class TermsV2(Record, frozen=True):
    """What the chain enforces of a task. It is the contracts' struct `Terms`, in its order."""

    requester: Address
    pool: Hash
    spec_hash: Hash
    budget_wei: Wei
    flat_fee_wei: Wei  # For the gas of any one vote.
    share_fee_wei: Wei  # For the most work that a share can hold.
    claim_fee_wei: Wei  # For the work of checking one claim.
    bonus_ppm: Count
    min_gain_ppm: Count
    target_gain_ppm: Count
    steps: Count
    base_steps: Count
    windows: Count
    seats: Count
    audited: bool
    witness_tolerance: Count  # 0 in exact arithmetic.
    train_s: Count
    check_s: Count
    jury_s: Count
    dispute_s: Count


_TERMS_ABI = f"(address,bytes32,bytes32,{'uint256,' * 11}bool{',uint256' * 5})"


def task_id(chain_id: int, market: str, terms: TermsV2) -> bytes:
    """Return the id that the Market contract gives to a task with these terms."""
    values = [chain_id, market, msgspec.structs.astuple(terms)]
    return keccak(abi_encode(["uint256", "address", _TERMS_ABI], values))


def most_pay_wei(terms: TermsV2, price_wei: int) -> int:
    return price_wei + price_wei * terms.bonus_ppm // PPM


def most_fees_wei(terms: TermsV2) -> int:
    return terms.seats * (terms.flat_fee_wei + terms.share_fee_wei)


def dispute_cost_wei(terms: TermsV2, rules: RulesV2, kind: ClaimKind) -> int:
    """Return the most that losing a dispute can cost: the jurors, and the claimant's check.

    For missing files, it is the most that all of a task's disputes of the kind cost together.
    """
    jurors = PAID_BATCHES * rules.margin
    if kind.is_download:
        return jurors * terms.flat_fee_wei
    return (jurors + 1) * (terms.flat_fee_wei + terms.claim_fee_wei)


def least_budget_wei(terms: TermsV2, rules: RulesV2, price_wei: int) -> int:
    """Return the budget that this price needs, with juries on missing rows."""
    jury_wei = dispute_cost_wei(terms, rules, ClaimKind.MISSING_ROWS)
    return most_pay_wei(terms, price_wei) + most_fees_wei(terms) + jury_wei


def bond_wei(terms: TermsV2, rules: RulesV2, price_wei: int) -> int:
    """Return a trainer's bond: all that it could earn, and the cost of juries on its work."""
    at_stake_wei = max(most_pay_wei(terms, price_wei), most_fees_wei(terms))
    kinds = ClaimKind.FORGERY, ClaimKind.MISSING_EVIDENCE
    return at_stake_wei + sum(dispute_cost_wei(terms, rules, kind) for kind in kinds)
