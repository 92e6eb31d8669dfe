# pragma version 0.4.3
"""
@title Types and codes that the contracts have in common
@license Apache-2.0
"""

MAX_GROUP_SIZE: constant(uint256) = 3
MAX_APPEAL_SIZE: constant(uint256) = 4
# Each seat of each round can be replaced once.
MAX_SEATS: constant(uint256) = 2 * (MAX_GROUP_SIZE + MAX_APPEAL_SIZE)
MAX_EXCLUDED: constant(uint256) = MAX_SEATS + 2
MAX_GROUPS: constant(uint256) = 8

# The pool that trainers stake in. It serves no model, and nobody is ever drawn from it.
TRAINERS: constant(bytes32) = empty(bytes32)

PPM: constant(uint256) = 1_000_000
# Above every target, so held-out rows that were withheld count as full quality.
UNMEASURED_GAIN: constant(uint256) = PPM + 1

# Verdicts, ordered so that a task's outcome is the greatest among its groups'.
ACCEPTED: constant(uint256) = 1
UNDECIDED: constant(uint256) = 2
UNDRAWN: constant(uint256) = 3
WITHHELD: constant(uint256) = 4
MALFORMED: constant(uint256) = 5
FORGED: constant(uint256) = 6
# Outcomes that are no group's verdict.
UNHELPFUL: constant(uint256) = 7
CANCELLED: constant(uint256) = 8
EXPIRED: constant(uint256) = 9

# What a seat has earned.
UNPAID: constant(uint256) = 0
PAID: constant(uint256) = 1
ABSENT: constant(uint256) = 2
LAZY: constant(uint256) = 3
LIED: constant(uint256) = 4

# A vote's distance is in thousandths of the bound that it was judged against.
BOUND: constant(uint256) = 1000
MAX_DISTANCE: constant(uint256) = 2**24 - 1


# Fixed at deployment. Nobody can change them, or anything else.
struct Rules:
    group_size: uint256
    appeal_size: uint256
    stake_wei: uint256
    entry_wei: uint256
    unbond_s: uint256
    open_s: uint256
    accept_s: uint256
    withdraw_s: uint256
    draw_s: uint256
    reveal_s: uint256
    min_check_s: uint256
    min_appeal_s: uint256


# Never stored: a task's id is the hash of its terms, and each call brings them along.
struct Terms:
    requester: address
    pool: bytes32
    spec_hash: bytes32
    budget_wei: uint256
    fee_wei: uint256
    bonus_ppm: uint256
    min_gain_ppm: uint256
    target_gain_ppm: uint256
    steps: uint256
    base_steps: uint256
    groups: uint256
    audited: bool
    half_precision: bool
    train_s: uint256
    check_s: uint256
    appeal_s: uint256


struct SeatRuling:
    holder: address
    on_appeal: bool
    judgement: uint256
    penalty_wei: uint256


struct Ruling:
    verdict: uint256
    gain_ppm: uint256
    appellant: address
    upheld: bool
    seats: DynArray[SeatRuling, MAX_SEATS]


@internal
@view
def task_id(market: address, terms: Terms) -> bytes32:
    return keccak256(abi_encode(chain.id, market, terms))


@internal
@pure
def bits(word: uint256, offset: uint256, width: uint256) -> uint256:
    return word >> offset & (1 << width) - 1
