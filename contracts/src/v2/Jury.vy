# pragma version 0.4.3
# pragma evm-version cancun
"""
@title A dispute over one claim: jurors are drawn in batches until one side leads by the margin
@license Apache-2.0
@notice Holds no money. A task has one dispute at a time, which the Court opens and closes.
"""

from . import randomness
from . import shared
from . import timer


interface Registry:
    def draw(
        request: shared.DrawRequest, excluded: DynArray[address, shared.MAX_EXCLUDED]
    ) -> shared.Draw: nonpayable
    def discharge(pool: bytes32, holder: address, task: bytes32, judgement: uint256): nonpayable


interface Market:
    def accepted_by(task: bytes32) -> (address, uint256): view


# Kept in one storage word.
struct Dispute:
    phase: uint256
    kind: uint256
    number: uint256  # Among the task's disputes.
    batches: uint256
    used_up: uint256
    jurors: uint256
    batch_from: uint256  # The latest batch's first juror.
    pending: uint256  # Jurors yet to commit.
    sealed: uint256  # Jurors that have committed and not revealed.
    timer: uint256  # While a draw is due, the time when it was asked for.
    ticket: uint256


event JuryRequested:
    task: indexed(bytes32)
    ticket: uint256


event JurorsDrawn:
    task: indexed(bytes32)
    seed: uint256  # Of this batch's witnesses.
    holders: DynArray[address, shared.MAX_MARGIN]
    deadline: uint256


event JurorDismissed:
    task: indexed(bytes32)
    juror: uint256
    judgement: uint256


event FindingCommitted:
    task: indexed(bytes32)
    juror: uint256


event JuryRevealOpened:
    task: indexed(bytes32)
    deadline: uint256


event FindingRevealed:
    task: indexed(bytes32)
    juror: uint256
    finding: uint256
    witness: uint96


event JuryExtended:
    task: indexed(bytes32)
    deadline: uint256


event JuryDecided:
    task: indexed(bytes32)
    outcome: uint256
    is_clear: bool


DRAWING: constant(uint256) = 1
COMMITTING: constant(uint256) = 2
REVEALING: constant(uint256) = 3
DECIDED: constant(uint256) = 4

# A juror's status. A finding is *narrow* where another honest machine might have found otherwise.
DRAWN: constant(uint256) = 1
SEALED: constant(uint256) = 2
GONE: constant(uint256) = 3
CLEARLY_TRUE: constant(uint256) = 4
NARROWLY_TRUE: constant(uint256) = 5
NARROWLY_FALSE: constant(uint256) = 6
CLEARLY_FALSE: constant(uint256) = 7
UNSUPPORTED: constant(uint256) = 8  # Nobody showed this juror the claim's evidence.
STATUS_AT: constant(uint256) = 160
DISCREDITED: constant(uint256) = 1 << 168

MAX_JURORS: constant(uint256) = shared.MAX_JURORS
JUROR_GAS: constant(uint256) = 85_000  # Less than a commit and a reveal ever take.

registry: public(immutable(Registry))
market: public(immutable(Market))
court: public(immutable(address))
MARGIN: immutable(uint256)
MIN_JURORS: immutable(uint256)
REVEAL_S: immutable(uint256)
GRACE_S: immutable(uint256)
UNBOND_S: immutable(uint256)

disputes: HashMap[bytes32, uint256]
# A task's next dispute writes over these.
jurors: HashMap[bytes32, uint256[MAX_JURORS]]  # The holder, its status, and DISCREDITED.
votes: HashMap[bytes32, uint256[MAX_JURORS]]  # The commitment, and then the witness.


@deploy
def __init__(
    rules: shared.Rules, registry_address: Registry, market_address: Market, court_address: address
):
    assert rules.margin >= 1 and rules.margin <= shared.MAX_MARGIN, "bad margin"
    registry = registry_address
    market = market_address
    court = court_address
    MARGIN = rules.margin
    MIN_JURORS = rules.min_seats
    REVEAL_S = rules.reveal_s
    GRACE_S = rules.grace_s
    UNBOND_S = rules.unbond_s


@external
def open(task: bytes32, kind: uint256):
    assert msg.sender == court, "court only"
    dispute: Dispute = empty(Dispute)
    dispute.kind = kind
    dispute.number = self._load(task).number + 1
    self._request_draw(task, dispute)


@external
def draw(terms: shared.Terms):
    """
    @notice Seat the next batch. If nobody did so while its seed could be read, ask for another.
    """
    task: bytes32 = shared.task_id(market.address, terms)
    dispute: Dispute = self._load(task)
    assert dispute.phase == DRAWING, "no draw is due"
    if randomness.is_lost(dispute.ticket, dispute.timer, UNBOND_S):
        self._request_draw(task, dispute)
        return

    trainer: address = empty(address)
    frozen_at: uint256 = 0
    trainer, frozen_at = staticcall market.accepted_by(task)
    excluded: DynArray[address, shared.MAX_EXCLUDED] = [terms.requester, trainer]
    for juror: uint256 in range(dispute.jurors, bound=MAX_JURORS):
        excluded.append(self._holder(task, juror))
    request: shared.DrawRequest = shared.DrawRequest(
        pool=terms.pool,
        frozen_at=frozen_at,
        asked_at=dispute.timer,
        seed=randomness.seed(dispute.ticket, task),
        wanted=MARGIN,
        repeats=False,
    )
    drawn: shared.Draw = extcall registry.draw(request, excluded)
    if len(drawn.holders) == 0:
        dispute.used_up = 1
        self._decide(task, dispute)
    else:
        self._seat_batch(terms, task, dispute, drawn, request.seed)


@external
def commit_finding(terms: shared.Terms, juror: uint256, commitment: bytes32):
    task: bytes32 = shared.task_id(market.address, terms)
    dispute: Dispute = self._load(task)
    assert dispute.phase == COMMITTING, "not taking commits"
    self._require_sender(task, dispute, juror, DRAWN)

    self._set_status(task, juror, SEALED)
    self.votes[task][juror] = convert(commitment, uint256)
    dispute.pending -= 1
    dispute.sealed += 1
    log FindingCommitted(task=task, juror=juror)
    self._proceed(terms, task, dispute)


@external
def abstain(terms: shared.Terms, juror: uint256):
    """
    @notice Hand back a duty that this juror cannot do. It costs nothing, and counts for nobody.
    """
    task: bytes32 = shared.task_id(market.address, terms)
    dispute: Dispute = self._load(task)
    assert dispute.phase == COMMITTING, "not taking commits"
    self._require_sender(task, dispute, juror, DRAWN)

    self._dismiss(terms, task, juror, shared.BLAMELESS)
    dispute.pending -= 1
    self._proceed(terms, task, dispute)


@external
def reveal_finding(
    terms: shared.Terms, juror: uint256, finding: uint256, witness: uint96, salt: bytes32
):
    task: bytes32 = shared.task_id(market.address, terms)
    dispute: Dispute = self._load(task)
    assert dispute.phase == REVEALING, "not taking reveals"
    self._require_sender(task, dispute, juror, SEALED)
    commitment: bytes32 = keccak256(
        abi_encode(task, dispute.number, msg.sender, finding, witness, salt)
    )
    assert self.votes[task][juror] == convert(commitment, uint256), "not what you committed"
    is_exact: bool = terms.witness_tolerance == 0
    is_download: bool = dispute.kind >= shared.MISSING_EVIDENCE
    assert (
        finding in [CLEARLY_TRUE, CLEARLY_FALSE]
        or (finding == UNSUPPORTED and not is_download)
        or (finding in [NARROWLY_TRUE, NARROWLY_FALSE] and not is_download and not is_exact)
    ), "incoherent finding"

    self._set_status(task, juror, finding)
    self.votes[task][juror] = convert(witness, uint256)
    dispute.sealed -= 1
    log FindingRevealed(task=task, juror=juror, finding=finding, witness=witness)
    self._proceed(terms, task, dispute)


@external
def advance(terms: shared.Terms):
    """
    @notice Give notice of a missed deadline or, after the notice, go on without the absent.
    """
    task: bytes32 = shared.task_id(market.address, terms)
    dispute: Dispute = self._load(task)
    assert dispute.phase in [COMMITTING, REVEALING], "nothing to advance"
    is_revealing: bool = dispute.phase == REVEALING
    phase_s: uint256 = REVEAL_S if is_revealing else self._commit_s(terms, dispute)
    dispute.timer = timer.advanced(dispute.timer, GRACE_S, phase_s)
    if dispute.timer != timer.EXPIRED:
        self._store(task, dispute)
        log JuryExtended(task=task, deadline=timer.deadline(dispute.timer))
        return

    for juror: uint256 in range(dispute.batch_from, dispute.jurors, bound=shared.MAX_MARGIN):
        if self._status(task, juror) == (SEALED if is_revealing else DRAWN):
            self._dismiss(terms, task, juror, shared.UNREVEALED if is_revealing else shared.ABSENT)
    dispute.pending = 0
    if is_revealing:
        dispute.sealed = 0
    self._proceed(terms, task, dispute)


@external
def close(terms: shared.Terms, task: bytes32) -> shared.JuryRuling:
    """
    @notice End the jurors' duties, and list what they have earned.
    """
    assert msg.sender == court, "court only"
    dispute: Dispute = self._load(task)
    assert dispute.phase == DECIDED, "not yet"
    dispute.phase = 0
    self._store(task, dispute)

    cast: uint256[UNSUPPORTED + 1] = self._count(task, dispute)
    ruling: shared.JuryRuling = empty(shared.JuryRuling)
    ruling.outcome, ruling.is_clear = self._outcome(dispute, cast)
    sides: uint256[2] = self._sides(cast)
    ruling.is_backed = sides[0] >= sides[1] and sides[0] + sides[1] >= self._quorum(dispute)
    is_upheld: bool = ruling.outcome == shared.UPHELD
    is_download: bool = dispute.kind >= shared.MISSING_EVIDENCE
    was_unsupported: bool = cast[UNSUPPORTED] > cast[NARROWLY_FALSE] + cast[CLEARLY_FALSE]
    # Honest jurors can split on a close call. A bare majority of liars must not then burn them.
    clear: uint256 = cast[CLEARLY_TRUE] if is_upheld else cast[CLEARLY_FALSE]
    has_lead: bool = 2 * clear >= sides[0] + sides[1] + MARGIN or dispute.used_up == 1

    for juror: uint256 in range(dispute.jurors, bound=MAX_JURORS):
        status: uint256 = self._status(task, juror)
        if status == GONE:
            continue
        holder: address = self._holder(task, juror)
        won: bool = (status <= NARROWLY_TRUE) == is_upheld
        lied: bool = ruling.is_clear and has_lead and not won and status != UNSUPPORTED
        extcall registry.discharge(
            terms.pool, holder, task, shared.LIED if lied else shared.BLAMELESS
        )
        fee_wei: uint256 = terms.flat_fee_wei
        if status == UNSUPPORTED:
            won = won and was_unsupported
        elif is_upheld or not was_unsupported:
            won = won and self.jurors[task][juror] < DISCREDITED
            fee_wei += 0 if is_download else terms.claim_fee_wei
        if is_download and not is_upheld:
            # The payer may be honest, so a false alarm must earn its jurors nothing. Never 0, as
            # gas is estimated with no base fee, and a payment that is left out takes less.
            fee_wei = min(fee_wei, max(1, JUROR_GAS * block.basefee))
        if won and ruling.outcome != shared.HUNG:
            ruling.payments.append(shared.Payment(payee=holder, amount_wei=fee_wei))
    return ruling


@external
@view
def dispute_of(task: bytes32) -> Dispute:
    return self._load(task)


@internal
def _request_draw(task: bytes32, dispute: Dispute):
    dispute.phase = DRAWING
    dispute.ticket = randomness.ticket()
    dispute.timer = block.timestamp
    self._store(task, dispute)
    log JuryRequested(task=task, ticket=dispute.ticket)


@internal
def _proceed(terms: shared.Terms, task: bytes32, dispute: Dispute):
    """
    @dev End the phase as soon as nobody is left to wait for.
    """
    if dispute.pending == 0 and dispute.sealed == 0:
        self._compare_witnesses(terms, task, dispute)
        self._draw_or_decide(task, dispute)
        return
    if dispute.pending == 0 and dispute.phase == COMMITTING:
        dispute.phase = REVEALING
        dispute.timer = block.timestamp + REVEAL_S
        log JuryRevealOpened(task=task, deadline=dispute.timer)
    self._store(task, dispute)


@internal
def _draw_or_decide(task: bytes32, dispute: Dispute):
    """
    @dev Each batch has a fresh seed. So nobody knows who is still to come, or can copy a witness.
    """
    sides: uint256[2] = self._sides(self._count(task, dispute))
    is_open: bool = max(sides[0], sides[1]) < min(sides[0], sides[1]) + MARGIN
    has_room: bool = dispute.batches < shared.MAX_BATCHES and dispute.jurors + MARGIN <= MAX_JURORS
    if is_open and has_room and dispute.used_up == 0:
        self._request_draw(task, dispute)
    else:
        self._decide(task, dispute)


@internal
def _decide(task: bytes32, dispute: Dispute):
    dispute.phase = DECIDED
    self._store(task, dispute)
    outcome: uint256 = 0
    is_clear: bool = False
    outcome, is_clear = self._outcome(dispute, self._count(task, dispute))
    log JuryDecided(task=task, outcome=outcome, is_clear=is_clear)


@internal
def _seat_batch(
    terms: shared.Terms, task: bytes32, dispute: Dispute, drawn: shared.Draw, seed: uint256
):
    dispute.batch_from = dispute.jurors
    for holder: address in drawn.holders:
        self.jurors[task][dispute.jurors] = convert(holder, uint256) | DRAWN << STATUS_AT
        dispute.jurors += 1
    dispute.phase = COMMITTING
    dispute.batches += 1
    dispute.used_up = convert(drawn.used_up, uint256)
    dispute.pending = len(drawn.holders)
    dispute.timer = block.timestamp + self._commit_s(terms, dispute)
    self._store(task, dispute)
    log JurorsDrawn(task=task, seed=seed, holders=drawn.holders, deadline=dispute.timer)


@internal
@view
def _outcome(dispute: Dispute, cast: uint256[UNSUPPORTED + 1]) -> (uint256, bool):
    """
    @dev With no lead of a margin the majority decides, if it is not merely the few who turned up.
    @return The outcome, and whether most of the votes computed it and found it clear.
    """
    sides: uint256[2] = self._sides(cast)
    if sides[0] == sides[1] or max(sides[0], sides[1]) < self._quorum(dispute):
        return shared.HUNG, False
    is_upheld: bool = sides[0] > sides[1]
    clear: uint256 = cast[CLEARLY_TRUE] if is_upheld else cast[CLEARLY_FALSE]
    is_clear: bool = dispute.kind < shared.MISSING_EVIDENCE and 2 * clear > sides[0] + sides[1]
    return shared.UPHELD if is_upheld else shared.DISMISSED, is_clear


@internal
@view
def _quorum(dispute: Dispute) -> uint256:
    return min(MARGIN, max(dispute.jurors, MIN_JURORS) // 2 + 1)


@internal
@pure
def _sides(cast: uint256[UNSUPPORTED + 1]) -> uint256[2]:
    """
    @return The votes for the claim, and those against it.
    """
    return [
        cast[CLEARLY_TRUE] + cast[NARROWLY_TRUE],
        cast[NARROWLY_FALSE] + cast[CLEARLY_FALSE] + cast[UNSUPPORTED],
    ]


@internal
@view
def _count(task: bytes32, dispute: Dispute) -> uint256[UNSUPPORTED + 1]:
    cast: uint256[UNSUPPORTED + 1] = empty(uint256[UNSUPPORTED + 1])
    for juror: uint256 in range(dispute.jurors, bound=MAX_JURORS):
        cast[self._status(task, juror)] += 1
    return cast


@internal
def _compare_witnesses(terms: shared.Terms, task: bytes32, dispute: Dispute):
    """
    @dev If over half of the batch share a witness, a juror that is far from it did not compute.
         A file that was found has a witness too: a hash of it, which must match exactly.
    """
    is_download: bool = dispute.kind >= shared.MISSING_EVIDENCE
    tolerance: uint256 = 0 if is_download else terms.witness_tolerance
    jurors: DynArray[uint256, shared.MAX_MARGIN] = []
    witnesses: DynArray[uint256, shared.MAX_MARGIN] = []
    for juror: uint256 in range(dispute.batch_from, dispute.jurors, bound=shared.MAX_MARGIN):
        status: uint256 = self._status(task, juror)
        if status >= (CLEARLY_FALSE if is_download else CLEARLY_TRUE) and status <= CLEARLY_FALSE:
            jurors.append(juror)
            witnesses.append(self.votes[task][juror])

    for centre: uint256 in witnesses:
        sharing: uint256 = 0
        for other: uint256 in witnesses:
            sharing += convert(self._near(centre, other, tolerance), uint256)
        if 2 * sharing > dispute.jurors - dispute.batch_from:
            # Twice the tolerance, or a centre at the edge of the honest ones could exclude some.
            for at: uint256 in range(len(jurors), bound=shared.MAX_MARGIN):
                if not self._near(centre, witnesses[at], 2 * tolerance):
                    self.jurors[task][jurors[at]] |= DISCREDITED
            return


@internal
@pure
def _near(witness: uint256, other: uint256, tolerance: uint256) -> bool:
    if witness == other:
        return True
    for offset: uint256 in [0, 16, 32, 48, 64, 80]:
        mine: uint256 = witness >> offset & 65535
        theirs: uint256 = other >> offset & 65535
        if unsafe_sub(max(mine, theirs), min(mine, theirs)) > tolerance:
            return False
    return True


@internal
def _dismiss(terms: shared.Terms, task: bytes32, juror: uint256, judgement: uint256):
    self._set_status(task, juror, GONE)
    log JurorDismissed(task=task, juror=juror, judgement=judgement)
    extcall registry.discharge(terms.pool, self._holder(task, juror), task, judgement)


@internal
@pure
def _commit_s(terms: shared.Terms, dispute: Dispute) -> uint256:
    # Missing files can be whole shares, so they get the time that a seat had.
    return terms.check_s if dispute.kind >= shared.MISSING_EVIDENCE else terms.jury_s


@internal
@view
def _require_sender(task: bytes32, dispute: Dispute, juror: uint256, status: uint256):
    assert juror < dispute.jurors and self._holder(task, juror) == msg.sender, "not your seat"
    assert self._status(task, juror) == status, "not your turn"


@internal
@view
def _holder(task: bytes32, juror: uint256) -> address:
    return convert(shared.bits(self.jurors[task][juror], 0, 160), address)


@internal
@view
def _status(task: bytes32, juror: uint256) -> uint256:
    return self.jurors[task][juror] >> STATUS_AT & 255


@internal
def _set_status(task: bytes32, juror: uint256, status: uint256):
    self.jurors[task][juror] = convert(self._holder(task, juror), uint256) | status << STATUS_AT


@internal
@view
def _load(task: bytes32) -> Dispute:
    word: uint256 = self.disputes[task]
    return Dispute(
        phase=word & 7,
        kind=word >> 3 & 7,
        number=word >> 6 & 65535,
        batches=word >> 22 & 15,
        used_up=word >> 36 & 1,
        jurors=word >> 37 & 255,
        batch_from=word >> 45 & 255,
        pending=word >> 53 & 31,
        sealed=word >> 58 & 31,
        timer=shared.bits(word, 63, timer.WIDTH),
        ticket=word >> 104,
    )


@internal
def _store(task: bytes32, dispute: Dispute):
    self.disputes[task] = (
        dispute.phase
        | dispute.kind << 3
        | dispute.number << 6
        | dispute.batches << 22
        | dispute.used_up << 36
        | dispute.jurors << 37
        | dispute.batch_from << 45
        | dispute.pending << 53
        | dispute.sealed << 58
        | dispute.timer << 63
        | dispute.ticket << 104
    )
