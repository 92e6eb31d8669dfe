# pragma version 0.4.3
# pragma evm-version cancun
"""
@title A group's check of one task: the draw, commit-reveal votes, the verdict and the appeal
@license Apache-2.0
@notice Holds no money. Every phase has a deadline, and anyone can move a check past it.
"""

from . import shared
from . import tally


interface Registry:
    def draw(
        pool: bytes32,
        frozen_block: uint256,
        seed: bytes32,
        wanted: uint256,
        excluded: DynArray[address, shared.MAX_EXCLUDED],
    ) -> DynArray[address, shared.MAX_APPEAL_SIZE]: nonpayable
    def discharge(pool: bytes32, holder: address, penalty_ppm: uint256) -> uint256: nonpayable


interface Market:
    def trainer_of(task: bytes32) -> address: view


struct Ballot:
    verdict: uint256
    reason: uint8
    distance: uint256
    loss_before: uint32  # In millionths of a nat a token; 0 if the held-out rows never came.
    loss_after: uint32
    witness: uint96
    appeal_witness: uint96


# Kept in one storage word.
struct Check:
    phase: uint256
    round: uint256  # 1 on appeal.
    replaced: uint256  # 1 once this round has had its replacements.
    seats: uint256
    round_from: uint256  # This round's first seat.
    draw_from: uint256  # The latest draw's first seat.
    pending: uint256  # Seats yet to be drawn, or to commit.
    sealed: uint256  # Seats that have committed and not revealed.
    verdict: uint256
    upheld: uint256
    gain_ppm: uint256
    deadline: uint256
    frozen_block: uint256
    judgements: uint256


event DrawRequested:
    task: indexed(bytes32)
    group: uint256
    round: uint256
    deadline: uint256


event Drawn:
    task: indexed(bytes32)
    group: uint256
    seed: bytes32
    holders: DynArray[address, shared.MAX_APPEAL_SIZE]
    deadline: uint256


event VoteCommitted:
    task: indexed(bytes32)
    group: uint256
    seat: uint256


event RevealOpened:
    task: indexed(bytes32)
    group: uint256
    deadline: uint256


event VoteRevealed:
    task: indexed(bytes32)
    group: uint256
    seat: uint256
    ballot: Ballot


event Decided:
    task: indexed(bytes32)
    group: uint256
    verdict: uint256
    gain_ppm: uint256
    judgements: uint256
    final: bool
    deadline: uint256


DRAWING: constant(uint256) = 1
COMMITTING: constant(uint256) = 2
REVEALING: constant(uint256) = 3
DECIDED: constant(uint256) = 4
FINAL: constant(uint256) = 5

# The top byte of a vote's storage word says what the rest holds.
SEALED_TAG: constant(uint256) = 1 << 248
REVEALED_TAG: constant(uint256) = 2 << 248
BLOCKHASH_WINDOW: constant(uint256) = 256
# A gain is relative to at least this loss. Below it, rounding alone would part honest votes.
LOSS_FLOOR: constant(uint32) = 10_000
# The share of the stake lost, by judgement.
PENALTY_PPM: constant(uint256[5]) = [0, 0, 100_000, 500_000, 1_000_000]

registry: public(immutable(Registry))
market: public(immutable(Market))
RULES: immutable(shared.Rules)

checks: HashMap[bytes32, uint256[shared.MAX_GROUPS]]
holders: HashMap[bytes32, address[shared.MAX_SEATS][shared.MAX_GROUPS]]
votes: HashMap[bytes32, uint256[shared.MAX_SEATS][shared.MAX_GROUPS]]
appellants: HashMap[bytes32, address[shared.MAX_GROUPS]]


@deploy
def __init__(rules: shared.Rules, registry_address: Registry, market_address: Market):
    assert rules.group_size >= 1 and rules.group_size <= shared.MAX_GROUP_SIZE, "bad group size"
    assert rules.appeal_size <= shared.MAX_APPEAL_SIZE, "bad appeal size"
    registry = registry_address
    market = market_address
    RULES = rules


@external
def open(task: bytes32, groups: uint256):
    assert msg.sender == market.address, "market only"
    for group: uint256 in range(groups, bound=shared.MAX_GROUPS):
        self._request_draw(task, group, empty(Check), RULES.group_size)


@external
def draw(terms: shared.Terms, group: uint256):
    """
    @notice Seat the group, by the hash of the block after the one that froze the pool.
    """
    task: bytes32 = shared.task_id(market.address, terms)
    check: Check = self._load(task, group)
    assert check.phase == DRAWING, "no draw is due"
    assert block.number > check.frozen_block + 1, "seed not ready"
    assert not self._overdue(check), "too late"

    seed: bytes32 = keccak256(abi_encode(blockhash(check.frozen_block + 1), task, group))
    excluded: DynArray[address, shared.MAX_EXCLUDED] = [
        terms.requester, staticcall market.trainer_of(task)
    ]
    for seat: uint256 in range(check.seats, bound=shared.MAX_SEATS):
        excluded.append(self.holders[task][group][seat])
    drawn: DynArray[address, shared.MAX_APPEAL_SIZE] = extcall registry.draw(
        terms.pool, check.frozen_block, seed, check.pending, excluded
    )

    for holder: address in drawn:
        self.holders[task][group][check.seats] = holder
        check.seats += 1
    check.phase = COMMITTING
    check.pending = len(drawn)
    check.deadline = block.timestamp + terms.check_s
    log Drawn(task=task, group=group, seed=seed, holders=drawn, deadline=check.deadline)
    self._proceed(terms, task, group, check)


@external
def commit_vote(terms: shared.Terms, group: uint256, seat: uint256, commitment: bytes32):
    task: bytes32 = shared.task_id(market.address, terms)
    check: Check = self._load(task, group)
    assert check.phase == COMMITTING and not self._overdue(check), "not taking commits"
    assert self.holders[task][group][seat] == msg.sender, "not your seat"
    assert seat >= check.draw_from, "too late"
    assert self.votes[task][group][seat] == 0, "already committed"

    self.votes[task][group][seat] = SEALED_TAG | convert(commitment, uint256) >> 8
    check.pending -= 1
    check.sealed += 1
    log VoteCommitted(task=task, group=group, seat=seat)
    self._proceed(terms, task, group, check)


@external
def reveal_vote(terms: shared.Terms, group: uint256, seat: uint256, ballot: Ballot, salt: bytes32):
    task: bytes32 = shared.task_id(market.address, terms)
    check: Check = self._load(task, group)
    assert check.phase == REVEALING and not self._overdue(check), "not taking reveals"
    assert self.holders[task][group][seat] == msg.sender, "not your seat"
    assert seat >= check.round_from, "too late"
    commitment: bytes32 = keccak256(abi_encode(task, group, check.round, msg.sender, ballot, salt))
    assert (
        self.votes[task][group][seat] == SEALED_TAG | convert(commitment, uint256) >> 8
    ), "not what you committed"
    assert self._is_coherent(ballot), "incoherent ballot"

    self.votes[task][group][seat] = (
        REVEALED_TAG
        | ballot.verdict
        | ballot.distance << 8
        | self._gain_ppm(ballot) << 32
        | convert(ballot.witness, uint256) << 56
        | convert(ballot.appeal_witness, uint256) << 152
    )
    check.sealed -= 1
    log VoteRevealed(task=task, group=group, seat=seat, ballot=ballot)
    self._proceed(terms, task, group, check)


@external
def advance(terms: shared.Terms, group: uint256):
    """
    @notice Move a check past a deadline that somebody missed.
    """
    task: bytes32 = shared.task_id(market.address, terms)
    check: Check = self._load(task, group)
    assert check.phase >= DRAWING and check.phase <= REVEALING, "nothing to advance"
    assert self._overdue(check), "not yet"

    wanted: uint256 = RULES.group_size if check.round == 0 else RULES.appeal_size
    if check.phase == DRAWING and check.round == 0 and check.replaced == 0:
        # The seed is known by now, so a second one would be a free redraw for the trainer.
        check.verdict = shared.UNDRAWN
        self._announce(task, group, check, FINAL)
    elif check.phase == COMMITTING and check.replaced == 0 and 2 * check.sealed <= wanted:
        # Replacements come before any reveal, so they have nothing to copy.
        check.replaced = 1
        self._request_draw(task, group, check, wanted - check.sealed)
    else:
        if check.phase == REVEALING:
            check.sealed = 0
        check.pending = 0
        self._proceed(terms, task, group, check)


@external
def appeal(task: bytes32, group: uint256, appellant: address, is_party: bool):
    assert msg.sender == market.address, "market only"
    check: Check = self._load(task, group)
    assert check.phase == DECIDED and not self._overdue(check), "not open to appeal"
    assert is_party or appellant in self._aggrieved(task, group, check), "no standing"

    self.appellants[task][group] = appellant
    check.round = 1
    check.replaced = 0
    check.round_from = check.seats
    self._request_draw(task, group, check, RULES.appeal_size)


@external
@view
def standing(task: bytes32, groups: uint256, waived: bool) -> (bool, bool):
    """
    @param waived Whether both parties have given up their appeal.
    @return Whether every group has a verdict, and whether all of them are beyond appeal.
    """
    final: bool = True
    for group: uint256 in range(groups, bound=shared.MAX_GROUPS):
        check: Check = self._load(task, group)
        if check.phase < DECIDED:
            return False, False
        if check.phase == DECIDED and not self._overdue(check):
            final = final and waived and len(self._aggrieved(task, group, check)) == 0
    return True, final


@external
def close(task: bytes32, group: uint256, pool: bytes32) -> shared.Ruling:
    """
    @notice Release the group's stakes, less penalties. The market calls this once, to settle.
    """
    assert msg.sender == market.address, "market only"
    check: Check = self._load(task, group)
    ruling: shared.Ruling = empty(shared.Ruling)
    ruling.verdict = check.verdict
    ruling.gain_ppm = check.gain_ppm
    if check.round == 1:
        ruling.appellant = self.appellants[task][group]
        ruling.upheld = check.upheld == 1

    for seat: uint256 in range(check.seats, bound=shared.MAX_SEATS):
        holder: address = self.holders[task][group][seat]
        judgement: uint256 = shared.bits(check.judgements, 4 * seat, 4)
        penalty_wei: uint256 = extcall registry.discharge(pool, holder, PENALTY_PPM[judgement])
        ruling.seats.append(
            shared.SeatRuling(
                holder=holder,
                on_appeal=check.round == 1 and seat >= check.round_from,
                judgement=judgement,
                penalty_wei=penalty_wei,
            )
        )
    return ruling


@external
@view
def check_of(task: bytes32, group: uint256) -> Check:
    return self._load(task, group)


@internal
def _request_draw(task: bytes32, group: uint256, check: Check, wanted: uint256):
    check.phase = DRAWING
    check.draw_from = check.seats
    check.pending = wanted
    check.frozen_block = block.number
    check.deadline = block.timestamp + RULES.draw_s
    self._store(task, group, check)
    log DrawRequested(task=task, group=group, round=check.round, deadline=check.deadline)


@internal
def _proceed(terms: shared.Terms, task: bytes32, group: uint256, check: Check):
    """
    @dev End the phase as soon as nobody is left to wait for.
    """
    if check.pending == 0 and check.sealed == 0:
        self._decide(terms, task, group, check)
        return
    if check.pending == 0 and check.phase != REVEALING:
        check.phase = REVEALING
        check.deadline = block.timestamp + RULES.reveal_s
        log RevealOpened(task=task, group=group, deadline=check.deadline)
    self._store(task, group, check)


@internal
def _decide(terms: shared.Terms, task: bytes32, group: uint256, check: Check):
    votes: DynArray[tally.Vote, shared.MAX_SEATS] = []
    for seat: uint256 in range(check.seats, bound=shared.MAX_SEATS):
        word: uint256 = self.votes[task][group][seat]
        if word < REVEALED_TAG:
            word = 0
        votes.append(
            tally.Vote(
                verdict=shared.bits(word, 0, 8),
                distance=shared.bits(word, 8, 24),
                gain_ppm=shared.bits(word, 32, 24),
                witness=shared.bits(word, 56, 96),
                appeal_witness=shared.bits(word, 152, 96),
            )
        )
    appealed: bool = check.round == 1
    # Otherwise a huge fee would let two seats slash a third that cannot raise the bond.
    affordable: bool = RULES.appeal_size * terms.fee_wei <= RULES.stake_wei
    result: tally.Result = tally.count(
        votes,
        check.round_from if appealed else check.seats,
        affordable and not appealed,
        RULES.group_size // 2 + 1,
        terms.half_precision,
    )

    if appealed:
        first_round_changes: uint256 = shared.bits(
            result.judgements ^ check.judgements, 0, 4 * check.round_from
        )
        check.upheld = convert(result.verdict != check.verdict or first_round_changes != 0, uint256)
    check.verdict = result.verdict
    check.gain_ppm = result.gain_ppm
    check.judgements = result.judgements
    check.deadline = block.timestamp + terms.appeal_s
    self._announce(task, group, check, FINAL if appealed else DECIDED)


@internal
def _announce(task: bytes32, group: uint256, check: Check, phase: uint256):
    check.phase = phase
    self._store(task, group, check)
    log Decided(
        task=task,
        group=group,
        verdict=check.verdict,
        gain_ppm=check.gain_ppm,
        judgements=check.judgements,
        final=phase == FINAL,
        deadline=check.deadline,
    )


@internal
@view
def _aggrieved(task: bytes32, group: uint256, check: Check) -> DynArray[address, shared.MAX_SEATS]:
    """
    @dev Those who revealed a vote that the verdict does not pay.
    """
    found: DynArray[address, shared.MAX_SEATS] = []
    for seat: uint256 in range(check.seats, bound=shared.MAX_SEATS):
        unpaid: bool = shared.bits(check.judgements, 4 * seat, 4) != shared.PAID
        if unpaid and self.votes[task][group][seat] >= REVEALED_TAG:
            found.append(self.holders[task][group][seat])
    return found


@internal
@view
def _overdue(check: Check) -> bool:
    seed_lost: bool = block.number > check.frozen_block + 1 + BLOCKHASH_WINDOW
    return block.timestamp > check.deadline or (check.phase == DRAWING and seed_lost)


@internal
@pure
def _is_coherent(ballot: Ballot) -> bool:
    if ballot.verdict == shared.ACCEPTED:
        return ballot.distance <= shared.BOUND
    if ballot.verdict == shared.FORGED:
        return ballot.distance > shared.BOUND and ballot.distance <= shared.MAX_DISTANCE
    if ballot.verdict == shared.MALFORMED:
        return ballot.distance == shared.MAX_DISTANCE
    return ballot.verdict in [shared.WITHHELD, shared.UNDECIDED] and ballot.distance == 0


@internal
@pure
def _gain_ppm(ballot: Ballot) -> uint256:
    if ballot.loss_before == 0:
        return shared.UNMEASURED_GAIN
    fall: uint32 = ballot.loss_before - min(ballot.loss_after, ballot.loss_before)
    before: uint32 = max(ballot.loss_before, LOSS_FLOOR)
    return convert(fall, uint256) * shared.PPM // convert(before, uint256)


@internal
@view
def _load(task: bytes32, group: uint256) -> Check:
    word: uint256 = self.checks[task][group]
    return Check(
        phase=word & 255,
        round=word >> 8 & 255,
        replaced=word >> 16 & 255,
        seats=word >> 24 & 255,
        round_from=word >> 32 & 255,
        draw_from=word >> 40 & 255,
        pending=word >> 48 & 255,
        sealed=word >> 56 & 255,
        verdict=word >> 64 & 255,
        upheld=word >> 72 & 255,
        gain_ppm=word >> 80 & (2**24 - 1),
        deadline=word >> 104 & (2**48 - 1),
        frozen_block=word >> 152 & (2**48 - 1),
        judgements=word >> 200,
    )


@internal
def _store(task: bytes32, group: uint256, check: Check):
    self.checks[task][group] = (
        check.phase
        | check.round << 8
        | check.replaced << 16
        | check.seats << 24
        | check.round_from << 32
        | check.draw_from << 40
        | check.pending << 48
        | check.sealed << 56
        | check.verdict << 64
        | check.upheld << 72
        | check.gain_ppm << 80
        | check.deadline << 104
        | check.frozen_block << 152
        | check.judgements << 200
    )
