# pragma version 0.4.3
"""
@title Types, codes and fees that the contracts have in common
@license Apache-2.0
"""

MAX_SEATS: constant(uint256) = 16
MAX_MARGIN: constant(uint256) = 25
MAX_BATCHES: constant(uint256) = 8
MAX_JURORS: constant(uint256) = 150  # Ending so many duties still fits in one transaction.
MAX_EXCLUDED: constant(uint256) = MAX_JURORS + 2  # From a draw, with the two parties.
# Only the winning side is paid, and it leads by under two margins: so at most (8 + 2) / 2 batches.
PAID_BATCHES: constant(uint256) = 5
MAX_PAYEES: constant(uint256) = PAID_BATCHES * MAX_MARGIN + 1  # With the claimant.
MAX_PHASE_S: constant(uint256) = 90 * 86400

# The pool that trainers stake in. It serves no model, and nobody is ever drawn from it.
TRAINERS: constant(bytes32) = empty(bytes32)

PPM: constant(uint256) = 1_000_000

# A task's outcomes, numbered as in version 1.
ACCEPTED: constant(uint256) = 1
UNDECIDED: constant(uint256) = 2
WITHHELD: constant(uint256) = 4
FORGED: constant(uint256) = 6
UNHELPFUL: constant(uint256) = 7
CANCELLED: constant(uint256) = 8
EXPIRED: constant(uint256) = 9

# What a dispute can claim. The first two take a computation to judge, and the others a download.
FORGERY: constant(uint256) = 1  # Against the trainer.
MISREPORT: constant(uint256) = 2  # Against a seat.
MISSING_EVIDENCE: constant(uint256) = 3  # Against the trainer.
MISSING_ROWS: constant(uint256) = 4  # Against the requester, who has the held-out rows.

# How a dispute ends.
UPHELD: constant(uint256) = 1
DISMISSED: constant(uint256) = 2
HUNG: constant(uint256) = 3

# How a seat's or a juror's duty ends.
BLAMELESS: constant(uint256) = 0
OUTVOTED: constant(uint256) = 1  # It only pays for the dispute that it lost.
ABSENT: constant(uint256) = 2
UNREVEALED: constant(uint256) = 3
LIED: constant(uint256) = 4

# Who pays for a dispute.
FROM_BOND: constant(uint256) = 1
FROM_ESCROW: constant(uint256) = 2
FROM_DEPOSIT: constant(uint256) = 3
FROM_STAKE: constant(uint256) = 4


# Fixed at deployment. Nobody can change them, or anything else.
struct Rules:
    min_seats: uint256
    margin: uint256
    stake_wei: uint256
    entry_wei: uint256
    min_fee_wei: uint256
    fee_gas: uint256
    hold_wei_per_s: uint256
    wait_s: uint256
    unbond_s: uint256
    open_s: uint256
    accept_s: uint256
    withdraw_s: uint256
    reveal_s: uint256
    grace_s: uint256
    min_check_s: uint256
    min_dispute_s: uint256


# Never stored: a task's id is the hash of its terms, and each call brings them along.
struct Terms:
    requester: address
    pool: bytes32
    spec_hash: bytes32
    budget_wei: uint256
    flat_fee_wei: uint256  # For the gas of any one vote.
    share_fee_wei: uint256  # For the most work that a share can hold.
    claim_fee_wei: uint256  # For the work of checking one claim.
    bonus_ppm: uint256
    min_gain_ppm: uint256
    target_gain_ppm: uint256
    steps: uint256
    base_steps: uint256
    windows: uint256
    seats: uint256
    audited: bool
    witness_tolerance: uint256  # 0 in exact arithmetic.
    train_s: uint256
    check_s: uint256
    jury_s: uint256
    dispute_s: uint256


struct DrawRequest:
    pool: bytes32
    frozen_at: uint256
    asked_at: uint256
    seed: uint256
    wanted: uint256
    repeats: bool  # Whether a pool that is too small gives each seat several duties.


struct Draw:
    holders: DynArray[address, MAX_MARGIN]
    used_up: bool


struct Payment:
    payee: address
    amount_wei: uint256


struct JuryRuling:
    outcome: uint256
    is_clear: bool  # Whether whoever lost can only have lied.
    is_backed: bool  # Whether a quorum voted, and at least half of them for the claim.
    payments: DynArray[Payment, MAX_PAYEES]


# What the Market must pay when a dispute ends.
struct Costs:
    source: uint256
    depositor: address  # A claimant that put down a deposit.
    staker: address  # A seat whose stake pays.
    payments: DynArray[Payment, MAX_PAYEES]


struct Ruling:
    verdict: uint256
    gain_ppm: uint256
    fees: DynArray[Payment, MAX_SEATS]


@internal
@view
def task_id(market: address, terms: Terms) -> bytes32:
    return keccak256(abi_encode(chain.id, market, terms))


@internal
@pure
def deposit_wei(terms: Terms, margin: uint256, kind: uint256) -> uint256:
    """
    @return The most that losing such a dispute can cost: the jurors, and the claimant's check. For
            missing files, the most that all of a task's disputes of the kind cost together.
    """
    if kind >= MISSING_EVIDENCE:
        return PAID_BATCHES * margin * terms.flat_fee_wei
    return (PAID_BATCHES * margin + 1) * (terms.flat_fee_wei + terms.claim_fee_wei)


@internal
@pure
def held_s(terms: Terms) -> uint256:
    return terms.check_s + terms.jury_s + terms.dispute_s


@internal
@pure
def bits(word: uint256, offset: uint256, width: uint256) -> uint256:
    return word >> offset & (1 << width) - 1
