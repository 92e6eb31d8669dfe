# pragma version 0.4.3
# pragma evm-version cancun
"""
@title A task's check: the shares of its sample, their seats' votes, and who may dispute what
@license Apache-2.0
@notice Holds no money. Every phase has a deadline, and anyone can move a check past it.
"""

from . import randomness
from . import shared
from . import timer


interface Registry:
    def draw(
        pool: bytes32,
        frozen_at: uint256,
        seed: uint256,
        first_turn: uint256,
        wanted: uint256,
        parties: address[2],
    ) -> shared.Draw: nonpayable
    def discharge(pool: bytes32, holder: address, task: bytes32, judgement: uint256): nonpayable
    def reserve(pool: bytes32, holder: address, wanted_wei: uint256) -> uint256: nonpayable
    def release(pool: bytes32, holder: address, amount_wei: uint256, spent_wei: uint256): nonpayable


interface Jury:
    def open(task: bytes32, kind: uint256): nonpayable
    def close(terms: shared.Terms, task: bytes32) -> shared.JuryRuling: nonpayable


interface Market:
    def accepted_by(task: bytes32) -> (address, uint256): view


struct Ballot:
    objection: uint256  # A kind of dispute, or 0 if the share passed.
    claim: bytes32  # What a forgery is found in. Only nodes read it.
    loss_before: uint64  # Summed over the share's held-out tokens, in millionths of a nat.
    loss_after: uint64
    work_ppm: uint256  # Of the most that a share can hold.
    # A witness for each step and the losses of each row, so that a dispute can name one.
    details: Bytes[MAX_DETAILS_BYTES]


# Kept in one storage word.
struct Check:
    phase: uint256
    verdict: uint256  # The latest. It stands while a dispute is heard.
    flags: uint256
    round: uint256
    disputes: uint256
    turn: uint256
    pending: uint256  # Seats yet to commit.
    sealed: uint256  # Seats that have committed and not revealed.
    timer: uint256
    seed: uint256  # Its ticket, until the first draw.


struct Case:
    kind: uint256
    shares: uint256  # A bit for each share that objected, or for the one that is accused.
    claimant: address  # Empty if the objection came in a ballot.
    reserved_wei: uint256  # From the stake of that one share's holder.


event DrawRequested:
    task: indexed(bytes32)
    ticket: uint256


event Seeded:
    task: indexed(bytes32)
    seed: uint256  # Of the seats, and of the last window's sample.


event Drawn:
    task: indexed(bytes32)
    share: uint256
    holder: address


event RoundOpened:
    task: indexed(bytes32)
    round: uint256
    shares: uint256
    deadline: uint256


event Vacated:
    task: indexed(bytes32)
    share: uint256
    judgement: uint256


event VoteCommitted:
    task: indexed(bytes32)
    share: uint256


event RevealOpened:
    task: indexed(bytes32)
    deadline: uint256


event VoteRevealed:
    task: indexed(bytes32)
    share: uint256
    ballot: Ballot


event CheckExtended:
    task: indexed(bytes32)
    deadline: uint256


event Disputed:
    task: indexed(bytes32)
    number: uint256
    kind: uint256
    shares: uint256
    claimant: address
    claim: bytes32  # Empty if the claim is in a ballot.


event Decided:
    task: indexed(bytes32)
    verdict: uint256
    gain_ppm: uint256
    deadline: uint256


event Waived:
    task: indexed(bytes32)
    party: address


DRAWING: constant(uint256) = 1
COMMITTING: constant(uint256) = 2
REVEALING: constant(uint256) = 3
DISPUTED: constant(uint256) = 4
DECIDED: constant(uint256) = 5
FINAL: constant(uint256) = 6

# A check's flags. The first three come in pairs: shift them by REQUESTER or TRAINER.
WAIVED: constant(uint256) = 1
BARRED: constant(uint256) = 4  # It has lost a dispute.
HAS_ASKED: constant(uint256) = 16  # It has made its free claim that files are missing.
ROWS_WITHHELD: constant(uint256) = 64
REQUESTER: constant(uint256) = 0
TRAINER: constant(uint256) = 1
NO_PARTY: constant(uint256) = 2

# A share's word holds its holder, its status, its flags, and the number of holders it has had.
VACANT: constant(uint256) = 0
WAITING: constant(uint256) = 1  # To vote again, since a jury has ruled on its missing files.
DRAWN: constant(uint256) = 2
SEALED: constant(uint256) = 3
REVEALED: constant(uint256) = 4  # Plus its objection.
STATUS_AT: constant(uint256) = 160
OBJECTED: constant(uint256) = 1 << 168  # Shifted by the kind of objection.
HOLDER_BARRED: constant(uint256) = 1 << 176
TRIES_AT: constant(uint256) = 184

MAX_TRIES: constant(uint256) = 8
MAX_DETAILS_BYTES: constant(uint256) = 8192

registry: public(immutable(Registry))
jury: public(immutable(Jury))
market: public(immutable(Market))
MARGIN: immutable(uint256)
REVEAL_S: immutable(uint256)
GRACE_S: immutable(uint256)

checks: HashMap[bytes32, uint256]
shares: HashMap[bytes32, uint256[shared.MAX_SEATS]]
votes: HashMap[bytes32, uint256[shared.MAX_SEATS]]  # The commitment, and then the ballot's numbers.
cases: public(HashMap[bytes32, Case])


@deploy
def __init__(
    rules: shared.Rules, registry_address: Registry, market_address: Market, jury_address: Jury
):
    registry = registry_address
    market = market_address
    jury = jury_address
    MARGIN = rules.margin
    REVEAL_S = rules.reveal_s
    GRACE_S = rules.grace_s


@external
def open(task: bytes32):
    assert msg.sender == market.address, "market only"
    self._request_draw(task, empty(Check))


@external
def draw(terms: shared.Terms):
    """
    @notice Give each share a seat. If nobody did so while the seed could be read, ask for another.
    """
    task: bytes32 = shared.task_id(market.address, terms)
    check: Check = self._load(task)
    assert check.phase == DRAWING, "no draw is due"
    if randomness.is_lost(check.seed):
        self._request_draw(task, check)
        return
    check.seed = randomness.seed(check.seed, task)
    log Seeded(task=task, seed=check.seed)
    self._next_round(terms, task, check)


@external
def commit_vote(terms: shared.Terms, share: uint256, commitment: bytes32):
    task: bytes32 = shared.task_id(market.address, terms)
    check: Check = self._load(task)
    assert check.phase == COMMITTING, "not taking commits"
    self._require_sender(task, share, DRAWN)

    self._set_status(task, share, SEALED)
    self.votes[task][share] = convert(commitment, uint256)
    check.pending -= 1
    check.sealed += 1
    log VoteCommitted(task=task, share=share)
    self._proceed(terms, task, check)


@external
def abstain(terms: shared.Terms, share: uint256):
    """
    @notice Hand back a share that this seat cannot check. It costs nothing, and frees the stake.
    """
    task: bytes32 = shared.task_id(market.address, terms)
    check: Check = self._load(task)
    assert check.phase == COMMITTING, "not taking commits"
    self._require_sender(task, share, DRAWN)

    self._vacate(terms, task, share, shared.BLAMELESS)
    check.pending -= 1
    self._proceed(terms, task, check)


@external
def reveal_vote(terms: shared.Terms, share: uint256, ballot: Ballot, salt: bytes32):
    task: bytes32 = shared.task_id(market.address, terms)
    check: Check = self._load(task)
    assert check.phase == REVEALING, "not taking reveals"
    self._require_sender(task, share, SEALED)
    commitment: bytes32 = keccak256(abi_encode(task, share, check.round, msg.sender, ballot, salt))
    assert self.votes[task][share] == convert(commitment, uint256), "not what you committed"
    assert ballot.work_ppm <= shared.PPM, "incoherent ballot"
    if ballot.objection != 0:
        assert self._may_object(task, check, share, ballot.objection), "incoherent ballot"
        self.shares[task][share] |= OBJECTED << ballot.objection

    self._set_status(task, share, REVEALED + ballot.objection)
    self.votes[task][share] = (
        convert(ballot.loss_before, uint256)
        | convert(ballot.loss_after, uint256) << 64
        | ballot.work_ppm << 128
    )
    check.sealed -= 1
    log VoteRevealed(task=task, share=share, ballot=ballot)
    self._proceed(terms, task, check)


@external
def advance(terms: shared.Terms):
    """
    @notice Give notice of a missed deadline or, after the notice, go on without the absent.
    """
    task: bytes32 = shared.task_id(market.address, terms)
    check: Check = self._load(task)
    assert check.phase in [COMMITTING, REVEALING], "nothing to advance"
    is_revealing: bool = check.phase == REVEALING
    if not self._expires(task, check, REVEAL_S if is_revealing else terms.check_s):
        return

    for share: uint256 in range(terms.seats, bound=shared.MAX_SEATS):
        if self._status(task, share) == (SEALED if is_revealing else DRAWN):
            self._vacate(terms, task, share, shared.ABSENT)
    check.pending = 0
    if is_revealing:
        check.sealed = 0
    self._proceed(terms, task, check)


@external
def dispute(
    terms: shared.Terms,
    task: bytes32,
    claimant: address,
    seen: uint256,
    kind: uint256,
    shares: uint256,
    claim: bytes32,
):
    """
    @dev Whoever loses is barred, and a win removes a seat or settles a question. So disputes end.
    """
    assert msg.sender == market.address, "market only"
    check: Check = self._load_decided(task, seen)
    is_accepted: bool = check.verdict == shared.ACCEPTED
    party: uint256 = self._party(terms, task, claimant)
    assert shares >> terms.seats == 0, "no such share"
    assert party == NO_PARTY or check.flags & WAIVED << party == 0, "no standing"
    assert is_accepted or (kind == shared.MISREPORT and party != TRAINER), "no standing"

    if kind == shared.MISSING_EVIDENCE or kind == shared.MISSING_ROWS:
        assert party == (TRAINER if kind == shared.MISSING_ROWS else REQUESTER), "no standing"
        assert check.flags & HAS_ASKED << party == 0, "no standing"
        assert party == REQUESTER or check.flags & ROWS_WITHHELD == 0, "no standing"
        check.flags |= HAS_ASKED << party
    else:
        assert kind == shared.FORGERY or kind == shared.MISREPORT, "no such claim"
        if party == NO_PARTY:
            assert self._holds_unbarred(terms, task, claimant), "no standing"
        else:
            assert check.flags & BARRED << party == 0, "no standing"
    if kind == shared.MISREPORT:
        assert shares != 0 and shares & shares - 1 == 0, "no such share"
        assert self._status(task, self._lowest(shares)) >= REVEALED, "no such share"
    self._open_dispute(terms, task, check, kind, shares, claimant, claim)


@external
def waive(terms: shared.Terms, task: bytes32, sender: address, seen: uint256) -> bool:
    """
    @return Whether the verdict is now final.
    """
    assert msg.sender == market.address, "market only"
    check: Check = self._load_decided(task, seen)
    party: uint256 = self._party(terms, task, sender)
    assert party != NO_PARTY and check.flags & WAIVED << party == 0, "nothing to waive"

    check.flags |= WAIVED << party
    # A rejected trainer has nothing left to dispute.
    needed: uint256 = WAIVED << REQUESTER
    if check.verdict == shared.ACCEPTED:
        needed |= WAIVED << TRAINER
    if check.flags & needed == needed:
        check.phase = FINAL
    self._store(task, check)
    log Waived(task=task, party=sender)
    return check.phase == FINAL


@external
def resolve(terms: shared.Terms, task: bytes32) -> shared.Costs:
    """
    @notice Act on a jury's decision.
    @return What the Market must pay for the dispute.
    """
    assert msg.sender == market.address, "market only"
    check: Check = self._load(task)
    case: Case = self.cases[task]
    self.cases[task] = empty(Case)
    ruling: shared.JuryRuling = extcall jury.close(terms, task)
    is_upheld: bool = ruling.outcome == shared.UPHELD
    is_in_ballot: bool = case.claimant == empty(address)
    is_download: bool = case.kind >= shared.MISSING_EVIDENCE
    costs: shared.Costs = shared.Costs(
        source=shared.NOBODY_PAYS,
        depositor=empty(address),
        staker=empty(address),
        payments=ruling.payments,
    )

    if not is_in_ballot and not is_download:
        costs.depositor = case.claimant
        if is_upheld:
            fee_wei: uint256 = terms.flat_fee_wei + terms.claim_fee_wei
            costs.payments.append(shared.Payment(payee=case.claimant, amount_wei=fee_wei))
        else:
            costs.source = shared.FROM_DEPOSIT
            check.flags |= self._bar(terms, task, case.claimant)

    if self._puts_a_stake_at_risk(case):
        share: uint256 = self._lowest(case.shares)
        has_lost: bool = ruling.outcome == (shared.DISMISSED if is_in_ballot else shared.UPHELD)
        spent_wei: uint256 = 0
        if has_lost:
            costs.source = shared.FROM_STAKE
            costs.staker = self._holder(task, share)
            costs.payments, spent_wei = self._within(costs.payments, case.reserved_wei)
        extcall registry.release(
            terms.pool, self._holder(task, share), case.reserved_wei, spent_wei
        )
        if has_lost or (is_in_ballot and not is_upheld):
            self._vacate(terms, task, share, shared.LIED if ruling.is_clear else shared.BLAMELESS)
    elif is_in_ballot:
        for share: uint256 in range(terms.seats, bound=shared.MAX_SEATS):
            if case.shares >> share & 1 == 1:
                self._set_status(task, share, WAITING)

    if is_upheld and case.kind == shared.MISSING_ROWS:
        costs.source = shared.FROM_ESCROW
        check.flags |= ROWS_WITHHELD
    elif is_upheld and case.kind != shared.MISREPORT:
        costs.source = shared.FROM_BOND
        check.verdict = shared.FORGED if case.kind == shared.FORGERY else shared.WITHHELD
    elif ruling.outcome == shared.HUNG and check.verdict == 0 and not is_download:
        # Not for a download, or a forger could save its bond by showing files to half a jury.
        check.verdict = shared.UNDECIDED

    if check.verdict > shared.ACCEPTED:
        self._decide(terms, task, check)
    else:
        self._hear_objections(terms, task, check)
    return costs


@external
def finalise(terms: shared.Terms, task: bytes32) -> bool:
    """
    @notice Give notice that the time for disputes is over or, after the notice, end it.
    @return Whether the verdict is now final.
    """
    assert msg.sender == market.address, "market only"
    check: Check = self._load(task)
    assert check.phase >= DECIDED, "not yet"
    return check.phase == FINAL or self._expires(task, check, terms.dispute_s)


@external
def close(terms: shared.Terms, task: bytes32) -> shared.Ruling:
    """
    @notice End the seats' duties, and list what they have earned. The Market calls this to settle.
    """
    assert msg.sender == market.address, "market only"
    check: Check = self._load(task)
    ruling: shared.Ruling = shared.Ruling(
        verdict=check.verdict, gain_ppm=self._gain_ppm(terms, task, check), fees=[]
    )
    for share: uint256 in range(terms.seats, bound=shared.MAX_SEATS):
        if self._status(task, share) != VACANT:
            holder: address = self._holder(task, share)
            extcall registry.discharge(terms.pool, holder, task, shared.BLAMELESS)
            if check.verdict != shared.UNDECIDED:
                fee_wei: uint256 = terms.flat_fee_wei
                if self._status(task, share) >= REVEALED:
                    fee_wei += terms.share_fee_wei * (self.votes[task][share] >> 128) // shared.PPM
                ruling.fees.append(shared.Payment(payee=holder, amount_wei=fee_wei))
        self.shares[task][share] = 0
        self.votes[task][share] = 0
    self.checks[task] = 0
    return ruling


@external
@view
def is_disputed(task: bytes32) -> bool:
    return self.checks[task] & 7 == DISPUTED


@external
@view
def check_of(task: bytes32) -> Check:
    return self._load(task)


@internal
def _request_draw(task: bytes32, check: Check):
    check.phase = DRAWING
    check.seed = randomness.ticket()
    self._store(task, check)
    log DrawRequested(task=task, ticket=check.seed)


@internal
def _proceed(terms: shared.Terms, task: bytes32, check: Check):
    """
    @dev End the phase as soon as nobody is left to wait for.
    """
    if check.pending == 0 and check.sealed == 0:
        self._hear_objections(terms, task, check)
        return
    if check.pending == 0 and check.phase == COMMITTING:
        check.phase = REVEALING
        check.timer = block.timestamp + REVEAL_S
        log RevealOpened(task=task, deadline=check.timer)
    self._store(task, check)


@internal
def _hear_objections(terms: shared.Terms, task: bytes32, check: Check):
    """
    @dev Forgeries are heard one at a time. One jury looks for all the files of one kind.
    """
    objecting: uint256[shared.MISSING_ROWS + 1] = empty(uint256[shared.MISSING_ROWS + 1])
    for share: uint256 in range(terms.seats, bound=shared.MAX_SEATS):
        status: uint256 = self._status(task, share)
        if status > REVEALED:
            objecting[status - REVEALED] |= 1 << share
    for kind: uint256 in [shared.FORGERY, shared.MISSING_EVIDENCE, shared.MISSING_ROWS]:
        shares: uint256 = objecting[kind]
        if shares != 0:
            if kind == shared.FORGERY:
                shares = 1 << self._lowest(shares)
            self._open_dispute(terms, task, check, kind, shares, empty(address), empty(bytes32))
            return
    self._next_round(terms, task, check)


@internal
def _next_round(terms: shared.Terms, task: bytes32, check: Check):
    """
    @dev Take votes on the shares that have none. If no more can be had, give the verdict.
    """
    vacant: DynArray[uint256, shared.MAX_SEATS] = []
    voting: uint256 = 0
    passed: uint256 = 0
    for share: uint256 in range(terms.seats, bound=shared.MAX_SEATS):
        status: uint256 = self._status(task, share)
        if status == VACANT and self.shares[task][share] >> TRIES_AT < MAX_TRIES:
            vacant.append(share)
        elif status == WAITING:
            self._set_status(task, share, DRAWN)
            voting |= 1 << share
            check.pending += 1
        elif status == REVEALED:
            passed += 1

    holders: DynArray[address, shared.MAX_SEATS] = []
    if len(vacant) > 0:
        holders, check.turn = self._draw_holders(terms, task, check, len(vacant))
    for at: uint256 in range(len(holders), bound=shared.MAX_SEATS):
        share: uint256 = vacant[at]
        tries: uint256 = (self.shares[task][share] >> TRIES_AT) + 1
        self.shares[task][share] = (
            convert(holders[at], uint256) | DRAWN << STATUS_AT | tries << TRIES_AT
        )
        voting |= 1 << share
        check.pending += 1
        log Drawn(task=task, share=share, holder=holders[at])

    if voting == 0:
        # The requester may have the adapter once it is accepted. Only a jury can then refund it.
        if check.verdict == 0:
            check.verdict = shared.ACCEPTED if 2 * passed > terms.seats else shared.UNDECIDED
        self._decide(terms, task, check)
        return
    check.phase = COMMITTING
    check.round += 1
    check.timer = block.timestamp + terms.check_s
    self._store(task, check)
    log RoundOpened(task=task, round=check.round, shares=voting, deadline=check.timer)


@internal
def _draw_holders(
    terms: shared.Terms, task: bytes32, check: Check, wanted: uint256
) -> (DynArray[address, shared.MAX_SEATS], uint256):
    """
    @dev Once every seat has had a turn the draw starts over, so a seat can hold several shares.
    @return The holders, and where the next draw goes on.
    """
    trainer: address = empty(address)
    frozen_at: uint256 = 0
    trainer, frozen_at = staticcall market.accepted_by(task)
    holders: DynArray[address, shared.MAX_SEATS] = []
    turn: uint256 = check.turn
    for _: uint256 in range(shared.MAX_SEATS + 1):
        drawn: shared.Draw = extcall registry.draw(
            terms.pool, frozen_at, check.seed, turn, wanted - len(holders), [terms.requester, trainer]
        )
        is_empty: bool = turn == 0 and len(drawn.holders) == 0
        for holder: address in drawn.holders:
            holders.append(holder)
        turn = 0 if drawn.used_up else drawn.turn
        if len(holders) == wanted or is_empty:
            break
    return holders, turn


@internal
def _decide(terms: shared.Terms, task: bytes32, check: Check):
    # An undecided task pays nobody, so there is nothing to dispute.
    check.phase = FINAL if check.verdict == shared.UNDECIDED else DECIDED
    check.timer = block.timestamp + (terms.dispute_s if check.phase == DECIDED else 0)
    self._store(task, check)
    gain_ppm: uint256 = self._gain_ppm(terms, task, check)
    log Decided(task=task, verdict=check.verdict, gain_ppm=gain_ppm, deadline=check.timer)


@internal
def _open_dispute(
    terms: shared.Terms,
    task: bytes32,
    check: Check,
    kind: uint256,
    shares: uint256,
    claimant: address,
    claim: bytes32,
):
    case: Case = Case(kind=kind, shares=shares, claimant=claimant, reserved_wei=0)
    if self._puts_a_stake_at_risk(case):
        case.reserved_wei = extcall registry.reserve(
            terms.pool,
            self._holder(task, self._lowest(shares)),
            shared.deposit_wei(terms, MARGIN, kind),
        )
    self.cases[task] = case
    check.phase = DISPUTED
    check.disputes += 1
    # What a party waived was the old verdict.
    check.flags &= ~(WAIVED << REQUESTER | WAIVED << TRAINER)
    self._store(task, check)
    log Disputed(
        task=task, number=check.disputes, kind=kind, shares=shares, claimant=claimant, claim=claim
    )
    extcall jury.open(task, kind)


@internal
@pure
def _puts_a_stake_at_risk(case: Case) -> bool:
    is_in_ballot: bool = case.claimant == empty(address)
    return case.kind == (shared.FORGERY if is_in_ballot else shared.MISREPORT)


@internal
@pure
def _within(
    payments: DynArray[shared.Payment, shared.MAX_PAYEES], limit_wei: uint256
) -> (DynArray[shared.Payment, shared.MAX_PAYEES], uint256):
    """
    @return The payments, all cut by one factor if they come to more than the limit, and their sum.
    """
    asked_wei: uint256 = 0
    for payment: shared.Payment in payments:
        asked_wei += payment.amount_wei
    total_wei: uint256 = 0
    for at: uint256 in range(len(payments), bound=shared.MAX_PAYEES):
        if asked_wei > limit_wei:
            payments[at].amount_wei = payments[at].amount_wei * limit_wei // asked_wei
        total_wei += payments[at].amount_wei
    return payments, total_wei


@internal
def _bar(terms: shared.Terms, task: bytes32, claimant: address) -> uint256:
    """
    @return The check's flag for that, if the claimant is a party.
    """
    party: uint256 = self._party(terms, task, claimant)
    if party != NO_PARTY:
        return BARRED << party
    for share: uint256 in range(terms.seats, bound=shared.MAX_SEATS):
        if self._holder(task, share) == claimant:
            self.shares[task][share] |= HOLDER_BARRED
    return 0


@internal
@view
def _holds_unbarred(terms: shared.Terms, task: bytes32, account: address) -> bool:
    for share: uint256 in range(terms.seats, bound=shared.MAX_SEATS):
        if self._holder(task, share) == account and self.shares[task][share] & HOLDER_BARRED == 0:
            return True
    return False


@internal
@view
def _may_object(task: bytes32, check: Check, share: uint256, kind: uint256) -> bool:
    """
    @dev Jurors that find a missing file pass it on, so a seat cannot miss the same kind twice.
    """
    if kind == shared.MISSING_ROWS and check.flags & ROWS_WITHHELD != 0:
        return False
    if kind == shared.MISSING_EVIDENCE or kind == shared.MISSING_ROWS:
        return self.shares[task][share] & OBJECTED << kind == 0
    return kind == shared.FORGERY


@internal
@view
def _gain_ppm(terms: shared.Terms, task: bytes32, check: Check) -> uint256:
    if check.flags & ROWS_WITHHELD != 0:
        return shared.PPM
    before: uint256 = 0
    after: uint256 = 0
    for share: uint256 in range(terms.seats, bound=shared.MAX_SEATS):
        if self._status(task, share) == REVEALED:
            before += shared.bits(self.votes[task][share], 0, 64)
            after += shared.bits(self.votes[task][share], 64, 64)
    return (before - after) * shared.PPM // before if before > after else 0


@internal
def _expires(task: bytes32, check: Check, phase_s: uint256) -> bool:
    check.timer = timer.advanced(check.timer, GRACE_S, phase_s)
    if check.timer == timer.EXPIRED:
        return True
    self._store(task, check)
    log CheckExtended(task=task, deadline=timer.deadline(check.timer))
    return False


@internal
def _vacate(terms: shared.Terms, task: bytes32, share: uint256, judgement: uint256):
    holder: address = self._holder(task, share)
    self.shares[task][share] = self.shares[task][share] >> TRIES_AT << TRIES_AT
    log Vacated(task=task, share=share, judgement=judgement)
    extcall registry.discharge(terms.pool, holder, task, judgement)


@internal
@view
def _party(terms: shared.Terms, task: bytes32, account: address) -> uint256:
    if account == terms.requester:
        return REQUESTER
    return TRAINER if account == (staticcall market.accepted_by(task))[0] else NO_PARTY


@internal
@view
def _load_decided(task: bytes32, seen: uint256) -> Check:
    """
    @param seen The disputes that the sender knows of, so a slow call cannot meet a later verdict.
    """
    check: Check = self._load(task)
    assert check.phase == DECIDED, "no verdict to dispute"
    assert check.disputes == seen, "stale verdict"
    return check


@internal
@view
def _require_sender(task: bytes32, share: uint256, status: uint256):
    assert self._holder(task, share) == msg.sender, "not your seat"
    assert self._status(task, share) == status, "not your turn"


@internal
@view
def _holder(task: bytes32, share: uint256) -> address:
    return convert(shared.bits(self.shares[task][share], 0, 160), address)


@internal
@view
def _status(task: bytes32, share: uint256) -> uint256:
    return self.shares[task][share] >> STATUS_AT & 255


@internal
def _set_status(task: bytes32, share: uint256, status: uint256):
    self.shares[task][share] = self.shares[task][share] & ~(255 << STATUS_AT) | status << STATUS_AT


@internal
@pure
def _lowest(shares: uint256) -> uint256:
    for share: uint256 in range(shared.MAX_SEATS):
        if shares >> share & 1 == 1:
            return share
    raise "no such share"


@internal
@view
def _load(task: bytes32) -> Check:
    word: uint256 = self.checks[task]
    return Check(
        phase=word & 7,
        verdict=word >> 3 & 15,
        flags=word >> 7 & 255,
        round=word >> 15 & 65535,
        disputes=word >> 31 & 65535,
        turn=word >> 47 & 1023,
        pending=word >> 57 & 31,
        sealed=word >> 62 & 31,
        timer=shared.bits(word, 67, timer.WIDTH),
        seed=word >> 108,
    )


@internal
def _store(task: bytes32, check: Check):
    self.checks[task] = (
        check.phase
        | check.verdict << 3
        | check.flags << 7
        | check.round << 15
        | check.disputes << 31
        | check.turn << 47
        | check.pending << 57
        | check.sealed << 62
        | check.timer << 67
        | check.seed << 108
    )
