# pragma version 0.4.3
# pragma evm-version cancun
"""
@title A task's check: the shares of its sample, their seats' votes, and who may dispute what
@license Apache-2.0
@notice Holds no money. Every phase has a deadline, and anyone can move a check past it.
"""

from . import randomness
from . import seating
from . import shared
from . import timer

initializes: seating


interface Registry:
    def draw(
        request: shared.DrawRequest, excluded: DynArray[address, shared.MAX_EXCLUDED]
    ) -> shared.Draw: nonpayable
    def discharge(pool: bytes32, holder: address, task: bytes32, judgement: uint256): nonpayable
    def reserve(pool: bytes32, holder: address, wanted_wei: uint256) -> uint256: nonpayable
    def release(
        pool: bytes32,
        holder: address,
        task: bytes32,
        amount_wei: uint256,
        spent_wei: uint256,
        lost_wei: uint256,
    ): nonpayable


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
    pending: uint256  # Seats yet to commit.
    sealed: uint256  # Seats that have committed and not revealed.
    timer: uint256  # While a draw is due, the time when it was asked for.
    ticket: uint256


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
    seed: uint256  # Of the last window's sample.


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

# A check's flags.
WAIVED: constant(uint256) = 1  # Shifted by REQUESTER or TRAINER.
ROWS_WITHHELD: constant(uint256) = 4
REQUESTER: constant(uint256) = 0
TRAINER: constant(uint256) = 1
NO_PARTY: constant(uint256) = 2

MAX_DETAILS_BYTES: constant(uint256) = 8192

registry: public(immutable(Registry))
jury: public(immutable(Jury))
market: public(immutable(Market))
MARGIN: immutable(uint256)
REVEAL_S: immutable(uint256)
GRACE_S: immutable(uint256)
UNBOND_S: immutable(uint256)
HOLD_WEI_PER_S: immutable(uint256)

checks: HashMap[bytes32, uint256]
votes: HashMap[bytes32, uint256[shared.MAX_SEATS]]  # The commitment, and then the ballot's numbers.
cases: public(HashMap[bytes32, Case])
# What juries on each kind of missing file have been paid.
downloads_wei: HashMap[bytes32, HashMap[uint256, uint256]]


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
    UNBOND_S = rules.unbond_s
    HOLD_WEI_PER_S = rules.hold_wei_per_s


@external
def open(task: bytes32):
    assert msg.sender == market.address, "market only"
    self._request_draw(task, empty(Check))


@external
def draw(terms: shared.Terms):
    """
    @notice Give each vacant share a seat. If the seed can no longer be read, ask for another.
    """
    task: bytes32 = shared.task_id(market.address, terms)
    check: Check = self._load(task)
    assert check.phase == DRAWING, "no draw is due"
    if randomness.is_lost(check.ticket, check.timer, UNBOND_S):
        self._request_draw(task, check)
        return

    trainer: address = empty(address)
    frozen_at: uint256 = 0
    trainer, frozen_at = staticcall market.accepted_by(task)
    vacant: DynArray[uint256, shared.MAX_SEATS] = seating.to_fill(task, terms.seats)
    request: shared.DrawRequest = shared.DrawRequest(
        pool=terms.pool,
        frozen_at=frozen_at,
        asked_at=check.timer,
        seed=randomness.seed(check.ticket, task),
        wanted=len(vacant),
        repeats=True,
    )
    excluded: DynArray[address, shared.MAX_EXCLUDED] = [terms.requester, trainer]
    if check.round == 0:
        log Seeded(task=task, seed=request.seed)
    else:
        for account: address in seating.removed[task]:
            excluded.append(account)
    drawn: shared.Draw = extcall registry.draw(request, excluded)
    for at: uint256 in range(len(drawn.holders), bound=shared.MAX_SEATS):
        seating.fill(task, vacant[at], drawn.holders[at])
        log Drawn(task=task, share=vacant[at], holder=drawn.holders[at])
    self._open_round(terms, task, check)


@external
def commit_vote(terms: shared.Terms, share: uint256, commitment: bytes32):
    task: bytes32 = shared.task_id(market.address, terms)
    check: Check = self._load(task)
    assert check.phase == COMMITTING, "not taking commits"
    self._require_sender(task, share, seating.DRAWN)

    seating.set_status(task, share, seating.SEALED)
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
    self._require_sender(task, share, seating.DRAWN)

    self._vacate(terms, task, share, shared.BLAMELESS)
    check.pending -= 1
    self._proceed(terms, task, check)


@external
def reveal_vote(terms: shared.Terms, share: uint256, ballot: Ballot, salt: bytes32):
    task: bytes32 = shared.task_id(market.address, terms)
    check: Check = self._load(task)
    assert check.phase == REVEALING, "not taking reveals"
    self._require_sender(task, share, seating.SEALED)
    commitment: bytes32 = keccak256(abi_encode(task, share, check.round, msg.sender, ballot, salt))
    assert self.votes[task][share] == convert(commitment, uint256), "not what you committed"
    assert ballot.work_ppm <= shared.PPM, "incoherent ballot"
    if ballot.objection > shared.FORGERY:
        assert ballot.work_ppm == 0, "incoherent ballot"
        assert self._can_be_missed(check, ballot.objection), "incoherent ballot"
        # Jurors that find a missing file pass it on, so a seat cannot miss it twice.
        missed: uint256 = seating.MISSED << ballot.objection
        assert seating.shares[task][share] & missed == 0, "incoherent ballot"
        seating.shares[task][share] |= missed

    seating.set_status(task, share, seating.REVEALED + ballot.objection)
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
        if seating.status(task, share) == (seating.SEALED if is_revealing else seating.DRAWN):
            self._vacate(terms, task, share, shared.UNREVEALED if is_revealing else shared.ABSENT)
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
    @dev Each dispute bars its claimant, removes a seat or settles a question. So disputes end.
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
        assert self._can_be_missed(check, kind), "no standing"
        assert not seating.has_asked[task][claimant], "no standing"
        seating.has_asked[task][claimant] = True
    else:
        assert kind == shared.FORGERY or kind == shared.MISREPORT, "no such claim"
        assert party != NO_PARTY or seating.holds_one(task, terms.seats, claimant), "no standing"
        assert not seating.barred[task][claimant], "no standing"
    if kind == shared.MISREPORT:
        assert shares != 0 and shares & shares - 1 == 0, "no such share"
        assert seating.status(task, seating.lowest(shares)) >= seating.REVEALED, "no such share"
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
    costs: shared.Costs = empty(shared.Costs)
    if case.kind >= shared.MISSING_EVIDENCE:
        costs = self._resolve_download(terms, task, case, ruling)
    else:
        # The shares of a rejected task are not checked again.
        ruling.is_backed = ruling.is_backed and check.verdict == shared.ACCEPTED
        costs = self._resolve_computation(terms, task, case, ruling)

    if is_upheld and case.kind == shared.MISSING_ROWS:
        check.flags |= ROWS_WITHHELD
    elif is_upheld and case.kind != shared.MISREPORT:
        check.verdict = shared.FORGED if case.kind == shared.FORGERY else shared.WITHHELD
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
        if seating.status(task, share) != seating.VACANT:
            holder: address = seating.holder(task, share)
            extcall registry.discharge(terms.pool, holder, task, shared.BLAMELESS)
            if check.verdict != shared.UNDECIDED:
                fee_wei: uint256 = terms.flat_fee_wei
                if seating.status(task, share) >= seating.REVEALED:
                    fee_wei += terms.share_fee_wei * (self.votes[task][share] >> 128) // shared.PPM
                fee_wei = max(fee_wei, shared.held_s(terms) * HOLD_WEI_PER_S)
                ruling.fees.append(shared.Payment(payee=holder, amount_wei=fee_wei))
        seating.shares[task][share] = 0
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
    check.ticket = randomness.ticket()
    check.timer = block.timestamp
    self._store(task, check)
    log DrawRequested(task=task, ticket=check.ticket)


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
        status: uint256 = seating.status(task, share)
        if status > seating.REVEALED:
            objecting[status - seating.REVEALED] |= 1 << share
    for kind: uint256 in [shared.FORGERY, shared.MISSING_EVIDENCE, shared.MISSING_ROWS]:
        shares: uint256 = objecting[kind]
        if shares != 0:
            if kind == shared.FORGERY:
                shares = 1 << seating.lowest(shares)
            self._open_dispute(terms, task, check, kind, shares, empty(address), empty(bytes32))
            return
    if len(seating.to_fill(task, terms.seats)) > 0:
        self._request_draw(task, check)
    else:
        self._open_round(terms, task, check)


@internal
def _open_round(terms: shared.Terms, task: bytes32, check: Check):
    """
    @dev Take votes on the shares that have none. If no more can be had, give the verdict.
    """
    voting: uint256 = 0
    for share: uint256 in range(terms.seats, bound=shared.MAX_SEATS):
        if seating.status(task, share) in [seating.WAITING, seating.DRAWN]:
            seating.set_status(task, share, seating.DRAWN)
            voting |= 1 << share
            check.pending += 1

    if voting == 0:
        # The requester may have the adapter once it is accepted. Only a jury can then refund it.
        if check.verdict == 0:
            has_passed: bool = seating.have_passed(task, terms.seats)
            check.verdict = shared.ACCEPTED if has_passed else shared.UNDECIDED
        self._decide(terms, task, check)
        return
    check.phase = COMMITTING
    check.round += 1
    check.timer = block.timestamp + terms.check_s
    self._store(task, check)
    log RoundOpened(task=task, round=check.round, shares=voting, deadline=check.timer)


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
            seating.holder(task, seating.lowest(shares)),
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
def _resolve_download(
    terms: shared.Terms, task: bytes32, case: Case, ruling: shared.JuryRuling
) -> shared.Costs:
    """
    @dev Nobody can tell whether a file that turns up was withheld before. Whoever holds it pays the
         jurors either way, or it would pay them to call it missing without looking.
    """
    if case.claimant == empty(address):
        for share: uint256 in range(terms.seats, bound=shared.MAX_SEATS):
            if case.shares >> share & 1 == 1:
                seating.set_status(task, share, seating.WAITING)
                if ruling.outcome == shared.HUNG:
                    seating.shares[task][share] |= seating.CONTESTED

    costs: shared.Costs = empty(shared.Costs)
    costs.source = shared.FROM_ESCROW if case.kind == shared.MISSING_ROWS else shared.FROM_BOND
    spent_wei: uint256 = self.downloads_wei[task][case.kind]
    costs.payments = self._within(
        ruling.payments, shared.deposit_wei(terms, MARGIN, case.kind) - spent_wei
    )
    self.downloads_wei[task][case.kind] = spent_wei + self._total_wei(costs.payments)
    return costs


@internal
def _resolve_computation(
    terms: shared.Terms, task: bytes32, case: Case, ruling: shared.JuryRuling
) -> shared.Costs:
    is_upheld: bool = ruling.outcome == shared.UPHELD
    is_in_ballot: bool = case.claimant == empty(address)
    # Another seat then checks the share. But a claim that nobody backs must not remove a ballot.
    is_in_doubt: bool = ruling.outcome == shared.HUNG and (is_in_ballot or ruling.is_backed)
    costs: shared.Costs = shared.Costs(
        source=shared.FROM_BOND if is_upheld else shared.FROM_DEPOSIT,
        depositor=case.claimant,
        staker=empty(address),
        payments=ruling.payments,
    )
    if not is_in_ballot and is_upheld:
        fee_wei: uint256 = terms.flat_fee_wei + terms.claim_fee_wei
        costs.payments.append(shared.Payment(payee=case.claimant, amount_wei=fee_wei))
    elif not is_in_ballot and not (is_in_doubt and case.kind == shared.MISREPORT):
        seating.barred[task][case.claimant] = True
    if not self._puts_a_stake_at_risk(case):
        return costs

    share: uint256 = seating.lowest(case.shares)
    holder: address = seating.holder(task, share)
    has_lost: bool = ruling.outcome == (shared.DISMISSED if is_in_ballot else shared.UPHELD)
    lost_wei: uint256 = 0
    spent_wei: uint256 = 0
    if has_lost:
        costs.source = shared.FROM_STAKE
        costs.staker = holder
        lost_wei = self._total_wei(costs.payments)
        costs.payments = self._within(costs.payments, case.reserved_wei)
        spent_wei = self._total_wei(costs.payments)
    extcall registry.release(terms.pool, holder, task, case.reserved_wei, spent_wei, lost_wei)
    if is_in_doubt:
        seating.shares[task][share] |= seating.CONTESTED
    if has_lost or is_in_doubt:
        # Even a narrow misreport, or a liar could accuse itself of its smallest lie first.
        has_lied: bool = has_lost and (ruling.is_clear or not is_in_ballot)
        self._vacate(terms, task, share, shared.LIED if has_lied else shared.BLAMELESS)
    return costs


@internal
@pure
def _puts_a_stake_at_risk(case: Case) -> bool:
    is_in_ballot: bool = case.claimant == empty(address)
    return case.kind == (shared.FORGERY if is_in_ballot else shared.MISREPORT)


@internal
@pure
def _within(
    payments: DynArray[shared.Payment, shared.MAX_PAYEES], limit_wei: uint256
) -> DynArray[shared.Payment, shared.MAX_PAYEES]:
    """
    @return The payments, all cut by one factor if they come to more than the limit.
    """
    asked_wei: uint256 = self._total_wei(payments)
    if asked_wei > limit_wei:
        for at: uint256 in range(len(payments), bound=shared.MAX_PAYEES):
            payments[at].amount_wei = payments[at].amount_wei * limit_wei // asked_wei
    return payments


@internal
@pure
def _total_wei(payments: DynArray[shared.Payment, shared.MAX_PAYEES]) -> uint256:
    total_wei: uint256 = 0
    for payment: shared.Payment in payments:
        total_wei += payment.amount_wei
    return total_wei


@internal
@pure
def _can_be_missed(check: Check, kind: uint256) -> bool:
    if kind == shared.MISSING_ROWS:
        return check.flags & ROWS_WITHHELD == 0
    return kind == shared.MISSING_EVIDENCE


@internal
@view
def _gain_ppm(terms: shared.Terms, task: bytes32, check: Check) -> uint256:
    if check.flags & ROWS_WITHHELD != 0:
        return shared.PPM
    before: uint256 = 0
    after: uint256 = 0
    for share: uint256 in range(terms.seats, bound=shared.MAX_SEATS):
        if seating.status(task, share) == seating.REVEALED:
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
    holder: address = seating.holder(task, share)
    seating.vacate(task, share)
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
    assert seating.holder(task, share) == msg.sender, "not your seat"
    assert seating.status(task, share) == status, "not your turn"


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
        pending=word >> 57 & 31,
        sealed=word >> 62 & 31,
        timer=shared.bits(word, 67, timer.WIDTH),
        ticket=word >> 108,
    )


@internal
def _store(task: bytes32, check: Check):
    self.checks[task] = (
        check.phase
        | check.verdict << 3
        | check.flags << 7
        | check.round << 15
        | check.disputes << 31
        | check.pending << 57
        | check.sealed << 62
        | check.timer << 67
        | check.ticket << 108
    )
