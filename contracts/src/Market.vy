# pragma version 0.4.3
# pragma evm-version cancun
"""
@title A task's money, from escrow to pull payment
@license Apache-2.0
@notice The balance of this contract is its escrows, plus bonds, plus `owed`. What is owed to
        the zero address is burned.
"""

from . import shared


interface Registry:
    def peer_key(account: address) -> bytes32: view
    def pool_size(pool: bytes32) -> uint256: view
    def is_trainer(account: address) -> bool: view


interface Court:
    def open(task: bytes32, groups: uint256): nonpayable
    def appeal(task: bytes32, group: uint256, appellant: address, is_party: bool): nonpayable
    def standing(task: bytes32, groups: uint256, waived: bool) -> (bool, bool): view
    def close(task: bytes32, group: uint256, pool: bytes32) -> shared.Ruling: nonpayable


# Kept in two storage words.
struct Task:
    phase: uint256
    waivers: uint256
    challenges: uint256  # Of the present trainer.
    steps_done: uint256
    cut_s: uint256  # What an unanswered challenge has taken off the deadline.
    deadline: uint256
    trainer: address
    price_wei: uint256
    burned_wei: uint256  # Taken from the escrow by withdrawals.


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


event Committed:
    task: indexed(bytes32)
    log_root: bytes32
    adapter_hash: bytes32
    steps_done: uint256
    chosen_steps: uint256
    chosen_rate_nano: uint256
    took_s: uint256


event Appealed:
    task: indexed(bytes32)
    group: uint256
    appellant: address
    bond_wei: uint256


event Waived:
    task: indexed(bytes32)
    party: address


event Penalised:
    task: indexed(bytes32)
    holder: address
    judgement: uint256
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

# What a payment is for.
BASE: constant(uint256) = 1
BONUS: constant(uint256) = 2
BOND: constant(uint256) = 3
FEE: constant(uint256) = 4
REFUND: constant(uint256) = 5
COMPENSATION: constant(uint256) = 6
APPEAL_BOND: constant(uint256) = 7
BURN: constant(uint256) = 8

REQUESTER_WAIVER: constant(uint256) = 1
TRAINER_WAIVER: constant(uint256) = 2
WITHDRAWAL_FEE_PPM: constant(uint256) = 10_000
MAX_PHASE_S: constant(uint256) = 90 * 86400  # Fits the 24 bits of `cut_s`.
MAX_BONUS_PPM: constant(uint256) = 20 * shared.PPM
# Each answer costs the trainer gas. The count has 3 bits.
MAX_CHALLENGES: constant(uint256) = 7

registry: public(immutable(Registry))
court: public(immutable(Court))
rules: public(immutable(shared.Rules))

owed: public(HashMap[address, uint256])
states: HashMap[bytes32, uint256]
amounts: HashMap[bytes32, uint256]


@deploy
def __init__(network_rules: shared.Rules, registry_address: Registry, court_address: Court):
    # A trainer needs time to answer a challenge, and a deadline must not spill into its address.
    assert network_rules.accept_s > 0, "bad times"
    assert max(network_rules.open_s, network_rules.accept_s) <= MAX_PHASE_S, "bad times"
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
    assert msg.value == terms.budget_wei and msg.value < 2**128, "wrong escrow"
    assert terms.groups >= 1 and terms.groups <= shared.MAX_GROUPS, "bad group count"
    assert self._fees_wei(terms) < terms.budget_wei, "budget below fees"
    assert terms.base_steps >= 1 and terms.base_steps <= terms.steps, "bad step count"
    assert terms.steps < 2**24, "bad step count"
    assert terms.min_gain_ppm < terms.target_gain_ppm, "bad gains"
    assert terms.target_gain_ppm <= shared.PPM and terms.bonus_ppm <= MAX_BONUS_PPM, "bad gains"
    assert terms.pool != shared.TRAINERS, "not a model's pool"
    assert terms.check_s >= rules.min_check_s and terms.appeal_s >= rules.min_appeal_s, "bad times"
    assert max(terms.train_s, max(terms.check_s, terms.appeal_s)) <= MAX_PHASE_S, "bad times"
    assert staticcall registry.pool_size(terms.pool) >= rules.group_size, "too few verifiers"

    log Posted(task=task, terms=terms)
    self._offer(task, empty(Task), POSTED)


@external
def assign(terms: shared.Terms, trainer: address, price_wei: uint256):
    task: bytes32 = shared.task_id(self, terms)
    state: Task = self._load(task)
    assert msg.sender == terms.requester, "requester only"
    assert state.phase == OPEN and block.timestamp <= state.deadline, "not open"
    assert trainer != terms.requester, "own task"
    assert staticcall registry.is_trainer(trainer), "not a trainer"
    most_wei: uint256 = price_wei + price_wei * terms.bonus_ppm // shared.PPM
    assert price_wei > 0, "no price"
    assert most_wei + self._fees_wei(terms) + state.burned_wei <= terms.budget_wei, "over budget"

    state.phase = ASSIGNED
    state.trainer = trainer
    state.price_wei = price_wei
    state.deadline = block.timestamp + rules.accept_s
    self._store(task, state)
    log Assigned(task=task, trainer=trainer, price_wei=price_wei, deadline=state.deadline)


@external
@payable
def accept(terms: shared.Terms, price_wei: uint256):
    task: bytes32 = shared.task_id(self, terms)
    state: Task = self._load_as_trainer(task, ASSIGNED)
    assert price_wei == state.price_wei, "wrong price"
    assert msg.value == self._bond_wei(terms, state), "wrong bond"

    state.phase = TRAINING
    state.deadline = block.timestamp + terms.train_s
    self._store(task, state)
    log Bonded(task=task, bond_wei=msg.value, deadline=state.deadline)


@external
def decline(terms: shared.Terms):
    """
    @notice Hand back an assignment at once, so that the requester need not wait for it to lapse.
    """
    task: bytes32 = shared.task_id(self, terms)
    self._offer(task, self._load_as_trainer(task, ASSIGNED), TRAINER_DECLINED)


@external
def challenge(terms: shared.Terms):
    """
    @notice Cut a silent trainer's deadline to `accept_s` from now, unless it answers by then.
    """
    task: bytes32 = shared.task_id(self, terms)
    state: Task = self._load(task)
    assert msg.sender == terms.requester, "requester only"
    assert state.phase == TRAINING, "wrong phase"
    answer_by: uint256 = block.timestamp + rules.accept_s
    assert state.cut_s == 0 and answer_by < state.deadline, "due soon anyway"
    assert state.challenges < MAX_CHALLENGES, "too many challenges"

    state.challenges += 1
    state.cut_s = state.deadline - answer_by
    state.deadline = answer_by
    self._store(task, state)
    log Challenged(task=task, deadline=answer_by)


@external
def answer(terms: shared.Terms):
    """
    @notice Get back the deadline that a challenge cut.
    """
    task: bytes32 = shared.task_id(self, terms)
    state: Task = self._load_as_trainer(task, TRAINING)
    assert state.cut_s > 0, "not challenged"

    state.deadline += state.cut_s
    state.cut_s = 0
    self._store(task, state)
    log Answered(task=task, deadline=state.deadline)


@external
def back_out(terms: shared.Terms):
    """
    @notice Withdraw early, because the rows did not arrive or will not run. Nobody can tell whose
            fault that is, so each side loses a small fee, and nobody gains it.
    """
    task: bytes32 = shared.task_id(self, terms)
    state: Task = self._load_as_trainer(task, TRAINING)
    assert self._trained_s(terms, state) <= rules.withdraw_s, "too late"

    fee_wei: uint256 = state.price_wei * WITHDRAWAL_FEE_PPM // shared.PPM
    self._pay(task, state.trainer, BOND, self._bond_wei(terms, state) - fee_wei)
    self._pay(task, empty(address), BURN, 2 * fee_wei)
    state.burned_wei += fee_wei
    self._offer(task, state, TRAINER_WITHDREW)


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
    @param steps_done Fewer than were planned, to report that the next step diverges.
    @param chosen_steps With the rate, the trainer's choice in an open recipe, and otherwise zero.
           The verifiers hold both to the spec's bounds.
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
        took_s=self._trained_s(terms, state),
    )
    extcall court.open(task, terms.groups)


@external
@payable
def appeal(terms: shared.Terms, group: uint256):
    """
    @notice Pay for more seats to check the same sample.
    """
    task: bytes32 = shared.task_id(self, terms)
    state: Task = self._load(task)
    assert state.phase == CHECKING, "not being checked"
    assert msg.value == rules.appeal_size * terms.fee_wei, "wrong bond"

    waiver: uint256 = self._waiver_of(terms, state)
    log Appealed(task=task, group=group, appellant=msg.sender, bond_wei=msg.value)
    extcall court.appeal(task, group, msg.sender, waiver & ~state.waivers != 0)


@external
def waive(terms: shared.Terms):
    """
    @notice Give up the right to appeal, and settle at once if nobody else has one.
    """
    task: bytes32 = shared.task_id(self, terms)
    state: Task = self._load(task)
    waiver: uint256 = self._waiver_of(terms, state)
    assert state.phase == CHECKING, "not being checked"
    assert waiver & ~state.waivers != 0, "nothing to waive"

    state.waivers |= waiver
    decided: bool = False
    final: bool = False
    decided, final = self._standing(terms, task, state)
    assert decided, "no verdict yet"
    log Waived(task=task, party=msg.sender)
    if final:
        self._settle(terms, task, state)
    else:
        self._store(task, state)


@external
def cancel(terms: shared.Terms):
    task: bytes32 = shared.task_id(self, terms)
    state: Task = self._load(task)
    assert msg.sender == terms.requester, "requester only"
    assert state.phase in [OPEN, ASSIGNED], "not open"
    self._close(terms, task, state, shared.CANCELLED, 0, 0)


@external
def advance(terms: shared.Terms):
    """
    @notice Move a task past its deadline, or settle it once its verdicts are final.
    """
    task: bytes32 = shared.task_id(self, terms)
    state: Task = self._load(task)
    if state.phase == CHECKING:
        assert self._standing(terms, task, state)[1], "not yet"
        self._settle(terms, task, state)
        return

    assert state.phase >= OPEN and state.phase <= TRAINING, "nothing to advance"
    assert block.timestamp > state.deadline, "not yet"
    if state.phase == OPEN:
        self._close(terms, task, state, shared.EXPIRED, 0, 0)
    elif state.phase == ASSIGNED:
        self._offer(task, state, NOT_ACCEPTED)
    else:
        self._pay(task, terms.requester, COMPENSATION, self._bond_wei(terms, state))
        self._offer(task, state, TRAINER_STALLED if state.cut_s > 0 else TRAINER_TIMED_OUT)


@external
def withdraw():
    amount_wei: uint256 = self.owed[msg.sender]
    assert amount_wei > 0, "nothing owed"
    self.owed[msg.sender] = 0
    log Withdrawn(payee=msg.sender, amount_wei=amount_wei)
    raw_call(msg.sender, b"", value=amount_wei)


@external
@payable
def receive_penalty():
    assert msg.sender == registry.address, "registry only"


@external
@view
def trainer_of(task: bytes32) -> address:
    return convert(self.states[task] >> 96, address)


@external
@view
def task_of(task: bytes32) -> Task:
    return self._load(task)


@internal
def _offer(task: bytes32, state: Task, cause: uint256):
    state.phase = OPEN
    state.trainer = empty(address)
    state.price_wei = 0
    state.challenges = 0
    state.cut_s = 0
    state.deadline = block.timestamp + rules.open_s
    self._store(task, state)
    log Offered(task=task, cause=cause, time=block.timestamp, deadline=state.deadline)


@internal
def _settle(terms: shared.Terms, task: bytes32, state: Task):
    outcome: uint256 = shared.ACCEPTED
    gain_ppm: uint256 = 0
    fees_wei: uint256 = 0
    damages_wei: uint256 = 0
    bond_wei: uint256 = self._bond_wei(terms, state)
    spare_wei: uint256 = (bond_wei - self._fees_wei(terms)) // terms.groups
    for group: uint256 in range(terms.groups, bound=shared.MAX_GROUPS):
        ruling: shared.Ruling = extcall court.close(task, group, terms.pool)
        outcome = max(outcome, ruling.verdict)
        if group == 0:
            gain_ppm = ruling.gain_ppm
        group_wei: uint256[2] = self._pay_group(task, terms.fee_wei, spare_wei, ruling)
        fees_wei += group_wei[0]
        damages_wei += group_wei[1]

    if outcome >= shared.UNDRAWN:
        # The trainer's bond pays the verifiers, so the requester gets everything back.
        self._pay(task, terms.requester, COMPENSATION, bond_wei - fees_wei + damages_wei)
        self._close(terms, task, state, outcome, 0, 0)
        return

    base_wei: uint256 = 0
    bonus_wei: uint256 = 0
    quality_ppm: uint256 = 0
    if outcome == shared.ACCEPTED and not terms.audited and gain_ppm < terms.min_gain_ppm:
        outcome = shared.UNHELPFUL
    elif outcome == shared.ACCEPTED:
        earned_ppm: uint256 = min(max(gain_ppm, terms.min_gain_ppm), terms.target_gain_ppm)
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
    self._pay(task, state.trainer, COMPENSATION, damages_wei)
    self._close(terms, task, state, outcome, quality_ppm, base_wei + bonus_wei + fees_wei)


@internal
def _pay_group(
    task: bytes32, fee_wei: uint256, spare_wei: uint256, ruling: shared.Ruling
) -> uint256[2]:
    """
    @dev Requester and trainer may be one person, so what passes between them deters nothing. That
         is why a lapsed draw burns its fees, and why most of a slashed stake is burned.
    @param spare_wei This group's share of the part of the bond that fees cannot use up.
    @return What the group costs the task, and the damages for the wronged party.
    """
    full_cost_wei: uint256 = rules.group_size * fee_wei
    if ruling.verdict == shared.UNDRAWN:
        self._pay(task, empty(address), BURN, full_cost_wei)
        return [full_cost_wei, 0]

    cost_wei: uint256 = 0
    penalties_wei: uint256 = 0
    most_damages_wei: uint256 = full_cost_wei
    appeal_fees_wei: uint256 = 0
    for seat: shared.SeatRuling in ruling.seats:
        if seat.judgement == shared.PAID:
            self._pay(task, seat.holder, FEE, fee_wei)
            if seat.on_appeal:
                appeal_fees_wei += fee_wei
            else:
                cost_wei += fee_wei
        elif seat.judgement != shared.UNPAID:
            penalties_wei += seat.penalty_wei
            if seat.judgement == shared.ABSENT:
                most_damages_wei += seat.penalty_wei
            log Penalised(
                task=task, holder=seat.holder, judgement=seat.judgement, amount_wei=seat.penalty_wei
            )

    if ruling.appellant != empty(address):
        unspent_wei: uint256 = rules.appeal_size * fee_wei - appeal_fees_wei
        self._pay(task, ruling.appellant, APPEAL_BOND, unspent_wei)
    if ruling.upheld:
        # Twice its costs, from penalties. If those do not even cover the costs, the fees that were
        # forfeited make up the rest, and so does the bond of a trainer that was rejected.
        reward_wei: uint256 = min(2 * appeal_fees_wei, penalties_wei)
        reserve_wei: uint256 = full_cost_wei - cost_wei
        if ruling.verdict >= shared.WITHHELD:
            reserve_wei += spare_wei
        top_up_wei: uint256 = min(appeal_fees_wei - min(reward_wei, appeal_fees_wei), reserve_wei)
        self._pay(task, ruling.appellant, COMPENSATION, reward_wei + top_up_wei)
        penalties_wei -= reward_wei
        cost_wei += top_up_wei

    damages_wei: uint256 = min(penalties_wei, most_damages_wei)
    self._pay(task, empty(address), BURN, penalties_wei - damages_wei)
    return [cost_wei, damages_wei]


@internal
def _close(
    terms: shared.Terms,
    task: bytes32,
    state: Task,
    outcome: uint256,
    quality_ppm: uint256,
    spent_wei: uint256,
):
    self._pay(task, terms.requester, REFUND, terms.budget_wei - state.burned_wei - spent_wei)
    self.states[task] = CLOSED
    self.amounts[task] = 0
    log Closed(task=task, outcome=outcome, quality_ppm=quality_ppm, time=block.timestamp)


@internal
def _pay(task: bytes32, payee: address, purpose: uint256, amount_wei: uint256):
    if amount_wei > 0:
        self.owed[payee] += amount_wei
        log Paid(task=task, payee=payee, purpose=purpose, amount_wei=amount_wei)


@internal
@view
def _standing(terms: shared.Terms, task: bytes32, state: Task) -> (bool, bool):
    waived: bool = state.waivers == REQUESTER_WAIVER | TRAINER_WAIVER
    return staticcall court.standing(task, terms.groups, waived)


@internal
@view
def _waiver_of(terms: shared.Terms, state: Task) -> uint256:
    if msg.sender == terms.requester:
        return REQUESTER_WAIVER
    return TRAINER_WAIVER if msg.sender == state.trainer else 0


@internal
@view
def _fees_wei(terms: shared.Terms) -> uint256:
    return terms.groups * rules.group_size * terms.fee_wei


@internal
@view
def _bond_wei(terms: shared.Terms, state: Task) -> uint256:
    return max(state.price_wei, self._fees_wei(terms))


@internal
@view
def _trained_s(terms: shared.Terms, state: Task) -> uint256:
    return block.timestamp + terms.train_s - state.deadline - state.cut_s


@internal
@view
def _load_as_trainer(task: bytes32, phase: uint256) -> Task:
    state: Task = self._load(task)
    assert msg.sender == state.trainer, "trainer only"
    assert state.phase == phase, "wrong phase"
    assert block.timestamp <= state.deadline, "too late"
    return state


@internal
@view
def _load(task: bytes32) -> Task:
    word: uint256 = self.states[task]
    amounts: uint256 = self.amounts[task]
    return Task(
        phase=shared.bits(word, 0, 3),
        waivers=shared.bits(word, 3, 2),
        challenges=shared.bits(word, 5, 3),
        steps_done=shared.bits(word, 8, 24),
        cut_s=shared.bits(word, 32, 24),
        deadline=shared.bits(word, 56, 40),
        trainer=convert(word >> 96, address),
        price_wei=shared.bits(amounts, 0, 128),
        burned_wei=amounts >> 128,
    )


@internal
def _store(task: bytes32, state: Task):
    self.states[task] = (
        state.phase
        | state.waivers << 3
        | state.challenges << 5
        | state.steps_done << 8
        | state.cut_s << 32
        | state.deadline << 56
        | convert(state.trainer, uint256) << 96
    )
    self.amounts[task] = state.price_wei | state.burned_wei << 128
