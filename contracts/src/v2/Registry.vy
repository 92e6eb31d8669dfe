# pragma version 0.4.3
# pragma evm-version cancun
"""
@title Identities, pools, seats and stakes
@license Apache-2.0
@notice The balance of this contract is the sum of its stakes, plus `burned_wei`.
"""

from . import funds
from . import shared


struct OldSeat:
    stake_wei: uint256
    seated: bool
    position: uint256
    free_at: uint256


interface OldRegistry:
    def seats(pool: bytes32, holder: address) -> OldSeat: view


event Registered:
    account: indexed(address)
    peer_key: bytes32
    proof: Bytes[129]


event Entered:
    account: indexed(address)
    fee_wei: uint256


event Joined:
    pool: indexed(bytes32)
    holder: indexed(address)
    paid_wei: uint256


event Left:
    pool: indexed(bytes32)
    holder: indexed(address)
    free_at: uint256


event Unstaked:
    pool: indexed(bytes32)
    holder: indexed(address)
    amount_wei: uint256


event Reserved:
    pool: indexed(bytes32)
    holder: indexed(address)
    amount_wei: uint256


event Released:
    pool: indexed(bytes32)
    holder: indexed(address)
    amount_wei: uint256
    spent_wei: uint256


event Penalised:
    pool: indexed(bytes32)
    holder: indexed(address)
    cause: bytes32  # The task.
    judgement: uint256
    burned_wei: uint256


struct Seat:
    stake_wei: uint256  # With what is reserved.
    seated: bool
    position: uint256
    free_at: uint256
    staked_since: uint256
    reserved_wei: uint256  # For the jurors of its open disputes.
    suspended: bool
    unpaid_wei: uint256  # Of its penalties, to be burned from the reserves as they are released.


# A cell of `history` is a position, which holds an address, or else one of these.
SIZE_CELL: constant(uint256) = max_value(uint256)
SEAT_CELLS: constant(uint256) = 1 << 160  # Plus an address: `staked_since`, or 0 if unseated.
VALUE_BITS: constant(uint256) = 160
# Keeps a duty counter's storage slot in use, which saves 17,100 gas on every draw.
NO_DUTIES: constant(uint256) = 1
MAX_TURNS: constant(uint256) = 256  # Bounds a draw's gas.
ABSENT_PPM: constant(uint256) = 10_000
UNREVEALED_PPM: constant(uint256) = 100_000
LIED_PPM: constant(uint256) = 500_000

market: public(immutable(address))
court: public(immutable(address))
jury: public(immutable(address))
# The version 1 Registry whose entry fees count here, if there is one.
predecessor: public(immutable(OldRegistry))
STAKE_WEI: immutable(uint256)
ENTRY_WEI: immutable(uint256)
UNBOND_S: immutable(uint256)

peer_key: public(HashMap[address, bytes32])
seats: public(HashMap[bytes32, HashMap[address, Seat]])
burned_wei: public(uint256)
duties: HashMap[bytes32, HashMap[address, uint256]]
# Every value that a cell of a pool has had, each with its time above it. A draw reads only the
# past, so nobody who knows its seed can steer it by joining or leaving.
history: HashMap[bytes32, HashMap[uint256, DynArray[uint256, 2**32]]]

# The positions that the running shuffle has disturbed, each with its new content plus one.
shuffles: transient(uint256)
swapped: transient(HashMap[uint256, uint256])
excluded_from: transient(HashMap[address, uint256])  # The latest shuffle to leave an account out.


@deploy
def __init__(
    rules: shared.Rules,
    market_address: address,
    court_address: address,
    jury_address: address,
    old_registry: OldRegistry,
):
    assert rules.stake_wei > 0, "no stake"
    market = market_address
    court = court_address
    jury = jury_address
    predecessor = old_registry
    STAKE_WEI = rules.stake_wei
    ENTRY_WEI = rules.entry_wei
    UNBOND_S = rules.unbond_s


@external
def register(key: bytes32, proof: Bytes[129]):
    """
    @notice Bind the sender to a peer key, for good. The EVM cannot check Ed25519, so readers
            check `proof`: each key's signature over both.
    """
    assert key != empty(bytes32), "empty key"
    assert self.peer_key[msg.sender] == empty(bytes32), "already registered"
    self.peer_key[msg.sender] = key
    log Registered(account=msg.sender, peer_key=key, proof=proof)


@external
@payable
def join(pool: bytes32):
    """
    @notice Take a seat, or come back to one. Stake that is still here counts towards it. An
            account's first seat among the trainers also costs the entry fee, which is burned.
    """
    assert self.peer_key[msg.sender] != empty(bytes32), "not registered"
    seat: Seat = self.seats[pool][msg.sender]
    assert not seat.seated, "already seated"
    entering: bool = pool == shared.TRAINERS and self.duties[pool][msg.sender] == 0
    fee_wei: uint256 = ENTRY_WEI if entering and not self._has_entered_before(msg.sender) else 0
    top_up_wei: uint256 = STAKE_WEI - seat.stake_wei
    funds.collect(top_up_wei + fee_wei)

    size: uint256 = self._read(pool, SIZE_CELL, block.timestamp)
    self._write(pool, size, convert(msg.sender, uint256))
    self._write(pool, SIZE_CELL, size + 1)
    if seat.stake_wei == 0:
        seat.staked_since = block.timestamp
    self._write(pool, SEAT_CELLS + convert(msg.sender, uint256), seat.staked_since)
    seat.stake_wei = STAKE_WEI
    seat.seated = True
    seat.suspended = False
    seat.position = size
    self.seats[pool][msg.sender] = seat
    self.duties[pool][msg.sender] = max(self.duties[pool][msg.sender], NO_DUTIES)
    log Joined(pool=pool, holder=msg.sender, paid_wei=top_up_wei)
    if entering:
        self.burned_wei += fee_wei
        log Entered(account=msg.sender, fee_wei=fee_wei)


@external
def leave(pool: bytes32):
    assert self.seats[pool][msg.sender].seated, "not seated"
    self._unseat(pool, msg.sender)


@external
def unstake(pool: bytes32):
    seat: Seat = self.seats[pool][msg.sender]
    assert not seat.seated, "still seated"
    assert seat.stake_wei > 0, "no stake"
    assert block.timestamp >= seat.free_at, "still unbonding"
    assert self.duties[pool][msg.sender] == NO_DUTIES, "on an open task"

    self.seats[pool][msg.sender].stake_wei = 0
    if pool != shared.TRAINERS:  # There it also records the entry fee.
        self.duties[pool][msg.sender] = 0
    log Unstaked(pool=pool, holder=msg.sender, amount_wei=seat.stake_wei)
    funds.pay(msg.sender, seat.stake_wei)


@external
@view
def pool_size(pool: bytes32, at_time: uint256, left_out: DynArray[address, 2]) -> uint256:
    size: uint256 = self._read(pool, SIZE_CELL, at_time)
    for account: address in left_out:
        if self._read(pool, SEAT_CELLS + convert(account, uint256), at_time) != 0:
            size -= 1
    return size


@external
@view
def is_trainer(account: address) -> bool:
    return self.seats[shared.TRAINERS][account].seated


@external
def draw(
    request: shared.DrawRequest, excluded: DynArray[address, shared.MAX_EXCLUDED]
) -> shared.Draw:
    """
    @notice Draw from the frozen pool's seats that were still there when the seed was asked for.
    @dev A seat is drawn however many duties it has. If busy seats were skipped, junk tasks could
         fill the honest ones and leave only colluders.
    """
    assert msg.sender in [court, jury], "court only"
    pool: bytes32 = request.pool
    size: uint256 = self._read(pool, SIZE_CELL, request.frozen_at)
    self.shuffles += 1
    shuffle: uint256 = self.shuffles << 128
    for account: address in excluded:
        self.excluded_from[account] = shuffle
    result: shared.Draw = shared.Draw(holders=[], used_up=True)

    # A Fisher-Yates shuffle, as far as it is needed.
    for turn: uint256 in range(min(size, MAX_TURNS), bound=MAX_TURNS):
        if len(result.holders) == request.wanted:
            result.used_up = False
            break
        random: uint256 = convert(keccak256(abi_encode(request.seed, turn)), uint256)
        source: uint256 = turn + random % (size - turn)
        position: uint256 = self._shuffled(shuffle, source)
        self.swapped[shuffle | source] = self._shuffled(shuffle, turn) + 1
        holder: address = convert(self._read(pool, position, request.frozen_at), address)
        if self.excluded_from[holder] != shuffle and self._can_be_drawn(request, holder):
            result.holders.append(holder)

    found: uint256 = len(result.holders)
    if request.repeats and found > 0:
        for at: uint256 in range(request.wanted - found, bound=shared.MAX_SEATS):
            again: address = result.holders[at]
            result.holders.append(again)
    for holder: address in result.holders:
        self.duties[pool][holder] += 1
    return result


@external
def discharge(pool: bytes32, holder: address, task: bytes32, judgement: uint256):
    """
    @notice End one duty. A penalty is burned, and costs the seat until its holder joins again.
    """
    assert msg.sender in [court, jury], "court only"
    self.duties[pool][holder] -= 1
    if judgement == shared.BLAMELESS:
        return

    # A vote that is kept back may be a lie that was about to lose.
    penalty_ppm: uint256 = LIED_PPM if judgement == shared.LIED else UNREVEALED_PPM
    if judgement == shared.ABSENT:
        # One absence costs one penalty, however many duties fell in it.
        penalty_ppm = 0 if self.seats[pool][holder].suspended else ABSENT_PPM
        self.seats[pool][holder].suspended = True
    self._penalise(pool, holder, task, judgement, STAKE_WEI * penalty_ppm // shared.PPM)


@external
def reserve(pool: bytes32, holder: address, wanted_wei: uint256) -> uint256:
    """
    @notice Set stake aside for a dispute's jurors, where no other task's penalty can reach it.
    @dev What a lie burns is never reserved. Or a liar could first pay it to jurors of its own.
    @return What was free to reserve. The holder's duty keeps it from being withdrawn.
    """
    assert msg.sender == court, "court only"
    free_wei: uint256 = self._unreserved_wei(pool, holder)
    kept_wei: uint256 = min(free_wei, STAKE_WEI * LIED_PPM // shared.PPM)
    amount_wei: uint256 = min(wanted_wei, free_wei - kept_wei)
    self.seats[pool][holder].reserved_wei += amount_wei
    log Reserved(pool=pool, holder=holder, amount_wei=amount_wei)
    return amount_wei


@external
def release(
    pool: bytes32,
    holder: address,
    task: bytes32,
    amount_wei: uint256,
    spent_wei: uint256,
    lost_wei: uint256,
):
    """
    @notice End a reserve, and send the Market the part of it that the jurors have earned.
    @param lost_wei What the dispute costs the holder. Whatever the reserve lacks of that is burned,
           or a seat could tie its stake up in disputes of its own, and then object for free.
    """
    assert msg.sender == court, "court only"
    self.seats[pool][holder].reserved_wei -= amount_wei
    self.seats[pool][holder].stake_wei -= spent_wei
    log Released(pool=pool, holder=holder, amount_wei=amount_wei, spent_wei=spent_wei)
    if lost_wei > 0 or self.seats[pool][holder].unpaid_wei > 0:
        self._penalise(pool, holder, task, shared.OUTVOTED, lost_wei - spent_wei)
    if spent_wei > 0:
        funds.pay(market, spent_wei)


@internal
def _penalise(
    pool: bytes32, holder: address, task: bytes32, judgement: uint256, amount_wei: uint256
):
    due_wei: uint256 = amount_wei + self.seats[pool][holder].unpaid_wei
    burned: uint256 = min(due_wei, self._unreserved_wei(pool, holder))
    # Or a liar could shelter half of its stake in disputes of its own.
    reserved_wei: uint256 = self.seats[pool][holder].reserved_wei
    self.seats[pool][holder].unpaid_wei = min(due_wei - burned, reserved_wei)
    self.seats[pool][holder].stake_wei -= burned
    self.burned_wei += burned
    log Penalised(pool=pool, holder=holder, cause=task, judgement=judgement, burned_wei=burned)
    if self.seats[pool][holder].seated:
        self._unseat(pool, holder)


@internal
@view
def _can_be_drawn(request: shared.DrawRequest, holder: address) -> bool:
    # A second earlier, since the seed's block may share its time with the one that asked.
    cell: uint256 = SEAT_CELLS + convert(holder, uint256)
    staked_since: uint256 = self._read(request.pool, cell, request.asked_at - 1)
    # Money that was taken out and put back has not backed this seat since the freeze.
    is_backed: bool = staked_since != 0 and staked_since <= request.frozen_at
    return is_backed and self.duties[request.pool][holder] >= NO_DUTIES


@internal
@view
def _unreserved_wei(pool: bytes32, holder: address) -> uint256:
    return self.seats[pool][holder].stake_wei - self.seats[pool][holder].reserved_wei


@internal
@view
def _has_entered_before(account: address) -> bool:
    if predecessor.address == empty(address):
        return False
    old: OldSeat = staticcall predecessor.seats(shared.TRAINERS, account)
    return old.seated or old.free_at != 0


@internal
@view
def _shuffled(shuffle: uint256, position: uint256) -> uint256:
    content: uint256 = self.swapped[shuffle | position]
    return position if content == 0 else content - 1


@internal
def _unseat(pool: bytes32, holder: address):
    last: uint256 = self._read(pool, SIZE_CELL, block.timestamp) - 1
    position: uint256 = self.seats[pool][holder].position
    if position != last:
        moved: uint256 = self._read(pool, last, block.timestamp)
        self._write(pool, position, moved)
        self.seats[pool][convert(moved, address)].position = position
    self._write(pool, SIZE_CELL, last)
    self._write(pool, SEAT_CELLS + convert(holder, uint256), 0)

    self.seats[pool][holder].seated = False
    self.seats[pool][holder].free_at = block.timestamp + UNBOND_S
    log Left(pool=pool, holder=holder, free_at=block.timestamp + UNBOND_S)


@internal
def _write(pool: bytes32, cell: uint256, content: uint256):
    self.history[pool][cell].append(block.timestamp << VALUE_BITS | content)


@internal
@view
def _read(pool: bytes32, cell: uint256, at_time: uint256) -> uint256:
    """
    @dev The cell's last value up to `at_time`: a binary search that tries the newest first.
    """
    low: uint256 = 0
    high: uint256 = len(self.history[pool][cell])
    probe: uint256 = unsafe_sub(high, 1)
    content: uint256 = 0
    for _: uint256 in range(34):
        if low == high:
            break
        entry: uint256 = self.history[pool][cell][probe]
        if entry >> VALUE_BITS <= at_time:
            content = shared.bits(entry, 0, VALUE_BITS)
            low = probe + 1
        else:
            high = probe
        probe = (low + high) // 2
    return content
