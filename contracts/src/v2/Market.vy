# pragma version 0.4.3
# pragma evm-version cancun
"""
@title A task's money, from escrow to pull payment
@license Apache-2.0
@notice The balance of this contract is its escrows, bonds and deposits, plus `owed`. What is owed
        to the zero address is burned. A forfeit pays real costs, and never the other party.
"""

from . import funds
from . import randomness
from . import shared
from . import timer


interface Registry:
    def peer_key(account: address) -> bytes32: view
    def pool_size(pool: bytes32, at_time: uint256, left_out: DynArray[address, 2]) -> uint256: view
    def is_trainer(account: address) -> bool: view


interface Court:
    def open(task: bytes32): nonpayable
    def dispute(
        terms: shared.Terms,
        task: bytes32,
        claimant: address,
        seen: uint256,
        kind: uint256,
        shares: uint256,
        claim: bytes32,
    ): nonpayable
    def waive(terms: shared.Terms, task: bytes32, party: address, seen: uint256) -> bool: nonpayable
    def is_disputed(task: bytes32) -> bool: view
    def resolve(terms: shared.Terms, task: bytes32) -> shared.Costs: nonpayable
    def finalise(terms: shared.Terms, task: bytes32) -> bool: nonpayable
    def close(terms: shared.Terms, task: bytes32) -> shared.Ruling: nonpayable


# Kept in two storage words.
struct Task:
    phase: uint256
    challenges: uint256  # Of the present trainer.
    windows: uint256  # That it has committed.
    timer: uint256
    trainer: address
    price_wei: uint256
    accepted_at: uint256
    challenge_timer: uint256  # 0 unless a challenge is unanswered.
    steps_done: uint256


event Posted:
    task: indexed(bytes32)
    terms: shared.Terms


event Offered:
    task: indexed(bytes32)
    cause: uint256
    time: uint256
    deadline: uint256


event Assigned:
    task: indexed(bytes32)
    trainer: address
    price_wei: uint256
    deadline: uint256


event Bonded:
    task: indexed(bytes32)
    bond_wei: uint256
    deadline: uint256


event Challenged:
    task: indexed(bytes32)
    deadline: uint256


event Answered:
    task: indexed(bytes32)
    deadline: uint256


event TrainingExtended:
    task: indexed(bytes32)
    is_challenge: bool
    deadline: uint256


event WindowCommitted:
    task: indexed(bytes32)
    window: uint256
    log_root: bytes32
    ticket: uint256  # Of the seed that picks its sample.


event Committed:
    task: indexed(bytes32)
    log_root: bytes32
    adapter_hash: bytes32
    steps_done: uint256
    chosen_steps: uint256
    chosen_rate_nano: uint256
    took_s: uint256


event Deposited:
    task: indexed(bytes32)
    claimant: address
    amount_wei: uint256


event StakeSpent:
    task: indexed(bytes32)
    holder: address
    amount_wei: uint256


event Paid:
    task: indexed(bytes32)
    payee: address
    purpose: uint256
    amount_wei: uint256


event Closed:
    task: indexed(bytes32)
    outcome: uint256
    quality_ppm: uint256
    time: uint256


event Withdrawn:
    payee: indexed(address)
    amount_wei: uint256


OPEN: constant(uint256) = 1
ASSIGNED: constant(uint256) = 2
TRAINING: constant(uint256) = 3
CHECKING: constant(uint256) = 4
CLOSED: constant(uint256) = 5

# Why a task is on offer.
POSTED: constant(uint256) = 0
NOT_ACCEPTED: constant(uint256) = 1
TRAINER_WITHDREW: constant(uint256) = 2
TRAINER_TIMED_OUT: constant(uint256) = 3
TRAINER_STALLED: constant(uint256) = 4
TRAINER_DECLINED: constant(uint256) = 5

# What a payment is for, numbered as in version 1.
BASE: constant(uint256) = 1
BONUS: constant(uint256) = 2
BOND: constant(uint256) = 3
FEE: constant(uint256) = 4
REFUND: constant(uint256) = 5
DEPOSIT: constant(uint256) = 7
BURN: constant(uint256) = 8
DISPUTE_FEE: constant(uint256) = 9

MAX_BONUS_PPM: constant(uint256) = 20 * shared.PPM
MAX_FEE_FACTOR: constant(uint256) = 4
MAX_HELD_S: constant(uint256) = 14 * 86400
# Each answer costs the trainer gas. The count has 3 bits.
MAX_CHALLENGES: constant(uint256) = 7

VERSION: public(constant(uint256)) = 2
registry: public(immutable(Registry))
court: public(immutable(Court))
rules: public(immutable(shared.Rules))

owed: public(HashMap[address, uint256])
states: HashMap[bytes32, uint256]
amounts: HashMap[bytes32, uint256]
# What disputes have cost so far.
escrow_spent_wei: HashMap[bytes32, uint256]
bond_spent_wei: HashMap[bytes32, uint256]


@deploy
def __init__(network_rules: shared.Rules, registry_address: Registry, court_address: Court):
    assert network_rules.min_seats >= 1, "bad seat count"
    assert network_rules.min_seats <= shared.MAX_SEATS, "bad seat count"
    for time_s: uint256 in [
        network_rules.wait_s,
        network_rules.unbond_s,
        network_rules.open_s,
        network_rules.accept_s,
        network_rules.reveal_s,
        network_rules.grace_s,
        network_rules.min_check_s,
        network_rules.min_dispute_s,
    ]:
        assert time_s > 0 and time_s <= shared.MAX_PHASE_S, "bad times"
    rules = network_rules
    registry = registry_address
    court = court_address


@external
@payable
def post(terms: shared.Terms):
    task: bytes32 = shared.task_id(self, terms)
    assert self.states[task] == 0, "already posted"
    assert msg.sender == terms.requester, "requester only"
    assert staticcall registry.peer_key(msg.sender) != empty(bytes32), "not registered"
    assert terms.budget_wei < 2**128, "budget too large"
    funds.collect(terms.budget_wei)
    assert terms.seats >= rules.min_seats and terms.seats <= shared.MAX_SEATS, "bad seat count"
    assert terms.base_steps >= 1 and terms.base_steps <= terms.steps, "bad step count"
    assert terms.steps < 2**24, "bad step count"
    assert terms.windows >= 1 and terms.windows <= terms.steps, "bad window count"
    assert terms.min_gain_ppm < terms.target_gain_ppm, "bad gains"
    assert terms.target_gain_ppm <= shared.PPM and terms.bonus_ppm <= MAX_BONUS_PPM, "bad gains"
    assert terms.witness_tolerance < 2**16, "bad tolerance"
    assert terms.pool != shared.TRAINERS, "not a model's pool"
    self._require_fair_fees(terms)
    assert self._checking_wei(terms) < terms.budget_wei, "budget below fees"
    self._require_verifiers(terms, block.timestamp, [])

    log Posted(task=task, terms=terms)
    self._offer(task, POSTED)


@external
def assign(terms: shared.Terms, trainer: address, price_wei: uint256):
    task: bytes32 = shared.task_id(self, terms)
    state: Task = self._load(task)
    assert msg.sender == terms.requester, "requester only"
    assert state.phase == OPEN and block.timestamp <= state.timer, "not open"
    assert trainer != terms.requester, "own task"
    assert staticcall registry.is_trainer(trainer), "not a trainer"
    assert price_wei > 0, "no price"
    most_wei: uint256 = self._most_pay_wei(terms, price_wei) + self._checking_wei(terms)
    assert most_wei <= terms.budget_wei, "over budget"

    state.phase = ASSIGNED
    state.trainer = trainer
    state.price_wei = price_wei
    state.timer = block.timestamp + rules.accept_s
    self._store(task, state)
    log Assigned(task=task, trainer=trainer, price_wei=price_wei, deadline=state.timer)


@external
@payable
def accept(terms: shared.Terms, price_wei: uint256):
    """
    @notice Lock the bond. Only the seats that were in the pool `wait_s` ago will be drawn.
    """
    task: bytes32 = shared.task_id(self, terms)
    state: Task = self._load_as_trainer(task, ASSIGNED)
    assert block.timestamp <= state.timer, "too late"
    assert price_wei == state.price_wei, "wrong price"
    bond_wei: uint256 = self._bond_wei(terms, state)
    funds.collect(bond_wei)
    self._require_verifiers(terms, block.timestamp - rules.wait_s, [terms.requester, msg.sender])

    state.phase = TRAINING
    state.accepted_at = block.timestamp
    state.timer = block.timestamp + terms.train_s
    self._store(task, state)
    log Bonded(task=task, bond_wei=bond_wei, deadline=state.timer)


@external
def decline(terms: shared.Terms):
    """
    @notice Hand back an assignment at once, so that the requester need not wait for it to lapse.
    """
    task: bytes32 = shared.task_id(self, terms)
    self._load_as_trainer(task, ASSIGNED)
    self._offer(task, TRAINER_DECLINED)


@external
def challenge(terms: shared.Terms):
    """
    @notice Give a silent trainer `accept_s` to show that it is there.
    """
    task: bytes32 = shared.task_id(self, terms)
    state: Task = self._load(task)
    assert msg.sender == terms.requester, "requester only"
    assert state.phase == TRAINING, "wrong phase"
    answer_by: uint256 = block.timestamp + rules.accept_s
    assert state.challenge_timer == 0 and answer_by < timer.deadline(state.timer), "due soon anyway"
    assert state.challenges < MAX_CHALLENGES, "too many challenges"

    state.challenges += 1
    state.challenge_timer = answer_by
    self._store(task, state)
    log Challenged(task=task, deadline=answer_by)


@external
def answer(terms: shared.Terms):
    task: bytes32 = shared.task_id(self, terms)
    state: Task = self._load_as_trainer(task, TRAINING)
    assert state.challenge_timer != 0, "not challenged"

    state.challenge_timer = 0
    self._store(task, state)
    log Answered(task=task, deadline=timer.deadline(state.timer))


@external
def back_out(terms: shared.Terms):
    """
    @notice Withdraw early, because the rows did not arrive or will not run. Nobody can tell whose
            fault that is, so it is free. It ends with the first window, whose sample is then known.
    """
    task: bytes32 = shared.task_id(self, terms)
    state: Task = self._load_as_trainer(task, TRAINING)
    is_early: bool = block.timestamp <= state.accepted_at + rules.withdraw_s
    assert is_early and state.windows == 0, "too late"

    self._pay(task, state.trainer, BOND, self._bond_wei(terms, state))
    self._offer(task, TRAINER_WITHDREW)


@external
def commit_window(terms: shared.Terms, window: uint256, log_root: bytes32):
    """
    @notice Fix a part of the log. Once its sample is drawn, the trainer can delete the rest of it.
    """
    task: bytes32 = shared.task_id(self, terms)
    state: Task = self._load_as_trainer(task, TRAINING)
    assert window == state.windows and window + 1 < terms.windows, "wrong window"

    state.windows += 1
    self._store(task, state)
    log WindowCommitted(task=task, window=window, log_root=log_root, ticket=randomness.ticket())


@external
def commit(
    terms: shared.Terms,
    log_root: bytes32,
    adapter_hash: bytes32,
    steps_done: uint256,
    chosen_steps: uint32,
    chosen_rate_nano: uint40,
):
    """
    @notice Fix the last window of the log, and the adapter.
    @param steps_done Fewer than were planned, to report that the next step diverges.
    @param chosen_steps With the rate, the trainer's choice in an open recipe, and otherwise zero.
           The verifiers hold both to the spec's bounds, and the windows to the steps.
    """
    task: bytes32 = shared.task_id(self, terms)
    state: Task = self._load_as_trainer(task, TRAINING)
    assert steps_done <= terms.steps, "too many steps"

    state.phase = CHECKING
    state.steps_done = steps_done
    self._store(task, state)
    log Committed(
        task=task,
        log_root=log_root,
        adapter_hash=adapter_hash,
        steps_done=steps_done,
        chosen_steps=convert(chosen_steps, uint256),
        chosen_rate_nano=convert(chosen_rate_nano, uint256),
        took_s=block.timestamp - state.accepted_at,
    )
    extcall court.open(task)


@external
@payable
def dispute(terms: shared.Terms, seen: uint256, kind: uint256, shares: uint256, claim: bytes32):
    """
    @notice Put one claim to a jury. It takes a deposit, unless it is that files are missing.
    @param seen How many disputes the task has had.
    @param shares A bit for the share whose ballot is false, or for each whose files are missing.
    """
    task: bytes32 = shared.task_id(self, terms)
    deposit_wei: uint256 = 0 if kind >= shared.MISSING_EVIDENCE else self._deposit_wei(terms)
    funds.collect(deposit_wei)
    if deposit_wei > 0:
        log Deposited(task=task, claimant=msg.sender, amount_wei=deposit_wei)
    extcall court.dispute(terms, task, msg.sender, seen, kind, shares, claim)


@external
def waive(terms: shared.Terms, seen: uint256):
    """
    @notice Give up disputing this verdict, and settle at once if the other party has too.
    """
    task: bytes32 = shared.task_id(self, terms)
    if extcall court.waive(terms, task, msg.sender, seen):
        self._settle(terms, task, self._load(task))


@external
def cancel(terms: shared.Terms):
    task: bytes32 = shared.task_id(self, terms)
    assert msg.sender == terms.requester, "requester only"
    assert self._load(task).phase in [OPEN, ASSIGNED], "not open"
    self._close(terms, task, shared.CANCELLED, 0, 0)


@external
def advance(terms: shared.Terms):
    """
    @notice Move a task past its deadline, act on a jury's decision, or settle a final verdict.
    """
    task: bytes32 = shared.task_id(self, terms)
    state: Task = self._load(task)
    assert state.phase >= OPEN and state.phase <= CHECKING, "nothing to advance"
    if state.phase == TRAINING:
        self._advance_training(terms, task, state)
    elif state.phase != CHECKING:
        assert block.timestamp > state.timer, "not yet"
        if state.phase == OPEN:
            self._close(terms, task, shared.EXPIRED, 0, 0)
        else:
            self._offer(task, NOT_ACCEPTED)
    elif staticcall court.is_disputed(task):
        self._pay_costs(terms, task, extcall court.resolve(terms, task))
    elif extcall court.finalise(terms, task):
        self._settle(terms, task, state)


@external
def withdraw():
    amount_wei: uint256 = self.owed[msg.sender]
    assert amount_wei > 0, "nothing owed"
    self.owed[msg.sender] = 0
    log Withdrawn(payee=msg.sender, amount_wei=amount_wei)
    funds.pay(msg.sender, amount_wei)


@external
@payable
def __default__():
    assert msg.sender == registry.address, "registry only"


@external
@view
def accepted_by(task: bytes32) -> (address, uint256):
    """
    @return The trainer, and the time at which the task's pool is frozen.
    """
    state: Task = self._load(task)
    return state.trainer, state.accepted_at - rules.wait_s


@external
@view
def task_of(task: bytes32) -> Task:
    return self._load(task)


@internal
@view
def _require_fair_fees(terms: shared.Terms):
    floor_wei: uint256 = max(rules.min_fee_wei, rules.fee_gas * block.basefee)
    assert terms.flat_fee_wei >= floor_wei, "fee too low"
    # The trainer may have to pay it to jurors, so it must stay near the cost of gas. Endpoints
    # estimate a call with no base fee, and must not refuse there what a block would take.
    assert terms.flat_fee_wei <= MAX_FEE_FACTOR * floor_wei or block.basefee == 0, "fee too high"
    # Half of a stake can be reserved, which then covers two disputes at once.
    assert 4 * self._deposit_wei(terms) <= rules.stake_wei, "fee too high"
    # A seat that is paid without checking must stand to lose as much.
    assert 2 * terms.share_fee_wei <= rules.stake_wei, "fee too high"

    assert min(terms.check_s, terms.jury_s) >= rules.min_check_s, "bad times"
    assert terms.dispute_s >= rules.min_dispute_s, "bad times"
    held_s: uint256 = shared.held_s(terms)
    assert terms.train_s <= shared.MAX_PHASE_S and held_s <= MAX_HELD_S, "bad times"
    seat_fee_wei: uint256 = terms.flat_fee_wei + terms.share_fee_wei
    assert held_s * rules.hold_wei_per_s <= seat_fee_wei, "too long for its fee"


@internal
@view
def _require_verifiers(terms: shared.Terms, at_time: uint256, parties: DynArray[address, 2]):
    size: uint256 = staticcall registry.pool_size(terms.pool, at_time, parties)
    assert size >= rules.min_seats, "too few verifiers"


@internal
def _offer(task: bytes32, cause: uint256):
    state: Task = empty(Task)
    state.phase = OPEN
    state.timer = block.timestamp + rules.open_s
    self._store(task, state)
    log Offered(task=task, cause=cause, time=block.timestamp, deadline=state.timer)


@internal
def _advance_training(terms: shared.Terms, task: bytes32, state: Task):
    is_challenge: bool = state.challenge_timer != 0
    extended: uint256 = 0
    if is_challenge:
        extended = timer.advanced(state.challenge_timer, rules.grace_s, rules.accept_s)
        state.challenge_timer = extended
    else:
        extended = timer.advanced(state.timer, rules.grace_s, terms.train_s)
        state.timer = extended
    if extended != timer.EXPIRED:
        self._store(task, state)
        log TrainingExtended(
            task=task, is_challenge=is_challenge, deadline=timer.deadline(extended)
        )
        return

    # A trainer that has seen a window's sample may be giving up because it would be caught.
    forfeit_wei: uint256 = state.price_wei
    if state.windows > 0:
        forfeit_wei = self._most_pay_wei(terms, state.price_wei)
    self._pay(task, empty(address), BURN, forfeit_wei)
    self._pay(task, state.trainer, BOND, self._bond_wei(terms, state) - forfeit_wei)
    self._offer(task, TRAINER_STALLED if is_challenge else TRAINER_TIMED_OUT)


@internal
def _pay_costs(terms: shared.Terms, task: bytes32, costs: shared.Costs):
    total_wei: uint256 = 0
    for payment: shared.Payment in costs.payments:
        self._pay(task, payment.payee, DISPUTE_FEE, payment.amount_wei)
        total_wei += payment.amount_wei
    if costs.source == shared.FROM_BOND:
        self.bond_spent_wei[task] += total_wei
    elif costs.source == shared.FROM_ESCROW:
        self.escrow_spent_wei[task] += total_wei
    elif costs.source == shared.FROM_STAKE:
        log StakeSpent(task=task, holder=costs.staker, amount_wei=total_wei)
    if costs.depositor != empty(address):
        spent_wei: uint256 = total_wei if costs.source == shared.FROM_DEPOSIT else 0
        self._pay(task, costs.depositor, DEPOSIT, self._deposit_wei(terms) - spent_wei)


@internal
def _settle(terms: shared.Terms, task: bytes32, state: Task):
    ruling: shared.Ruling = extcall court.close(terms, task)
    fees_wei: uint256 = 0
    for fee: shared.Payment in ruling.fees:
        self._pay(task, fee.payee, FEE, fee.amount_wei)
        fees_wei += fee.amount_wei
    bond_wei: uint256 = self._bond_wei(terms, state) - self.bond_spent_wei[task]
    outcome: uint256 = ruling.verdict
    if outcome >= shared.WITHHELD:
        # The bond has paid the jurors and now pays the seats, so the requester is refunded in full.
        self._pay(task, empty(address), BURN, bond_wei - fees_wei)
        self._close(terms, task, outcome, 0, 0)
        return

    base_wei: uint256 = 0
    bonus_wei: uint256 = 0
    quality_ppm: uint256 = 0
    if outcome == shared.ACCEPTED and not terms.audited and ruling.gain_ppm < terms.min_gain_ppm:
        outcome = shared.UNHELPFUL
    elif outcome == shared.ACCEPTED:
        earned_ppm: uint256 = min(max(ruling.gain_ppm, terms.min_gain_ppm), terms.target_gain_ppm)
        quality_ppm = (
            (earned_ppm - terms.min_gain_ppm)
            * shared.PPM
            // (terms.target_gain_ppm - terms.min_gain_ppm)
        )
        # The step that diverged was computed too.
        base_wei = state.price_wei * min(state.steps_done + 1, terms.base_steps) // terms.base_steps
        bonus_wei = base_wei * terms.bonus_ppm * quality_ppm // shared.PPM**2
    self._pay(task, state.trainer, BASE, base_wei)
    self._pay(task, state.trainer, BONUS, bonus_wei)
    self._pay(task, state.trainer, BOND, bond_wei)
    self._close(terms, task, outcome, quality_ppm, base_wei + bonus_wei + fees_wei)


@internal
def _close(
    terms: shared.Terms, task: bytes32, outcome: uint256, quality_ppm: uint256, spent_wei: uint256
):
    left_wei: uint256 = terms.budget_wei - self.escrow_spent_wei[task] - spent_wei
    self._pay(task, terms.requester, REFUND, left_wei)
    self.states[task] = CLOSED
    self.amounts[task] = 0
    log Closed(task=task, outcome=outcome, quality_ppm=quality_ppm, time=block.timestamp)


@internal
def _pay(task: bytes32, payee: address, purpose: uint256, amount_wei: uint256):
    if amount_wei > 0:
        self.owed[payee] += amount_wei
        log Paid(task=task, payee=payee, purpose=purpose, amount_wei=amount_wei)


@internal
@pure
def _most_pay_wei(terms: shared.Terms, price_wei: uint256) -> uint256:
    return price_wei + price_wei * terms.bonus_ppm // shared.PPM


@internal
@pure
def _fees_wei(terms: shared.Terms) -> uint256:
    return terms.seats * (terms.flat_fee_wei + terms.share_fee_wei)


@internal
@view
def _checking_wei(terms: shared.Terms) -> uint256:
    """
    @return The most that the escrow pays for the check: the seats, and juries on missing rows.
    """
    return self._fees_wei(terms) + shared.deposit_wei(terms, rules.margin, shared.MISSING_ROWS)


@internal
@view
def _deposit_wei(terms: shared.Terms) -> uint256:
    return shared.deposit_wei(terms, rules.margin, shared.FORGERY)


@internal
@view
def _bond_wei(terms: shared.Terms, state: Task) -> uint256:
    most_pay_wei: uint256 = self._most_pay_wei(terms, state.price_wei)
    files_wei: uint256 = shared.deposit_wei(terms, rules.margin, shared.MISSING_EVIDENCE)
    return max(most_pay_wei, self._fees_wei(terms)) + self._deposit_wei(terms) + files_wei


@internal
@view
def _load_as_trainer(task: bytes32, phase: uint256) -> Task:
    state: Task = self._load(task)
    assert msg.sender == state.trainer, "trainer only"
    assert state.phase == phase, "wrong phase"
    return state


@internal
@view
def _load(task: bytes32) -> Task:
    word: uint256 = self.states[task]
    amounts: uint256 = self.amounts[task]
    return Task(
        phase=word & 7,
        challenges=word >> 3 & 7,
        windows=shared.bits(word, 6, 24),
        timer=shared.bits(word, 30, timer.WIDTH),
        trainer=convert(word >> 96, address),
        price_wei=shared.bits(amounts, 0, 128),
        accepted_at=shared.bits(amounts, 128, 40),
        challenge_timer=shared.bits(amounts, 168, timer.WIDTH),
        steps_done=amounts >> 209,
    )


@internal
def _store(task: bytes32, state: Task):
    self.states[task] = (
        state.phase
        | state.challenges << 3
        | state.windows << 6
        | state.timer << 30
        | convert(state.trainer, uint256) << 96
    )
    self.amounts[task] = (
        state.price_wei
        | state.accepted_at << 128
        | state.challenge_timer << 168
        | state.steps_done << 209
    )
