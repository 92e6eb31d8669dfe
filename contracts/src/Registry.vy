# pragma version 0.4.3
# pragma evm-version cancun
"""
@title Identities, pools, seats and stakes
@license Apache-2.0
@notice The balance of this contract is the sum of its stakes.
"""

from . import shared


interface Market:
    def receive_penalty(): payable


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


struct Seat:
    stake_wei: uint256
    seated: bool
    position: uint256
    free_at: uint256


# The cell of `history` that holds a pool's size rather than a holder.
SIZE_CELL: constant(uint256) = max_value(uint256)
VALUE_BITS: constant(uint256) = 160
# Keeps a duty counter's storage slot in use, which saves 17,100 gas on every draw.
NO_DUTIES: constant(uint256) = 1

court: public(immutable(address))
market: public(immutable(address))
STAKE_WEI: immutable(uint256)
ENTRY_WEI: immutable(uint256)
UNBOND_S: immutable(uint256)

peer_key: public(HashMap[address, bytes32])
seats: public(HashMap[bytes32, HashMap[address, Seat]])
duties: HashMap[bytes32, HashMap[address, uint256]]
# Every value that a cell of a pool has had, each with its block number above it. A draw reads the
# pool as it stood before its seed existed, so joining or leaving cannot steer it.
history: HashMap[bytes32, HashMap[uint256, DynArray[uint256, 2**32]]]


@deploy
def __init__(rules: shared.Rules, court_address: address, market_address: address):
    # A holder who leaves after a freeze must still have its stake here at the draw.
    assert rules.unbond_s > rules.draw_s, "unbonding too short"
    assert rules.stake_wei > 0, "no stake"
    court = court_address
    market = market_address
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
    @notice Take a seat. Stake that is still unbonding counts towards it. An account's first seat
            among the trainers also costs the entry fee, which is burned.
    """
    assert self.peer_key[msg.sender] != empty(bytes32), "not registered"
    seat: Seat = self.seats[pool][msg.sender]
    assert not seat.seated, "already seated"
    entering: bool = pool == shared.TRAINERS and self.duties[pool][msg.sender] == 0
    fee_wei: uint256 = ENTRY_WEI if entering else 0
    assert seat.stake_wei + msg.value == STAKE_WEI + fee_wei, "wrong stake"

    size: uint256 = self._read(pool, SIZE_CELL, block.number)
    self._write(pool, size, convert(msg.sender, uint256))
    self._write(pool, SIZE_CELL, size + 1)
    self.seats[pool][msg.sender] = Seat(stake_wei=STAKE_WEI, seated=True, position=size, free_at=0)
    self.duties[pool][msg.sender] = max(self.duties[pool][msg.sender], NO_DUTIES)
    log Joined(pool=pool, holder=msg.sender, paid_wei=msg.value - fee_wei)
    if entering:
        log Entered(account=msg.sender, fee_wei=fee_wei)
        send(empty(address), fee_wei)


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
    log Unstaked(pool=pool, holder=msg.sender, amount_wei=seat.stake_wei)
    raw_call(msg.sender, b"", value=seat.stake_wei)


@external
@view
def pool_size(pool: bytes32) -> uint256:
    return self._read(pool, SIZE_CELL, block.number)


@external
@view
def is_trainer(account: address) -> bool:
    return self.seats[shared.TRAINERS][account].seated


@external
def draw(
    pool: bytes32,
    frozen_block: uint256,
    seed: bytes32,
    wanted: uint256,
    excluded: DynArray[address, shared.MAX_EXCLUDED],
) -> DynArray[address, shared.MAX_APPEAL_SIZE]:
    """
    @notice Draw distinct seats uniformly, and hold their stakes. A small pool gives what it has.
    """
    assert msg.sender == court, "court only"
    size: uint256 = self._read(pool, SIZE_CELL, frozen_block)
    drawn: DynArray[address, shared.MAX_APPEAL_SIZE] = []
    # A Fisher-Yates shuffle that remembers only the positions it has disturbed.
    sources: DynArray[uint256, shared.MAX_EXCLUDED + shared.MAX_APPEAL_SIZE] = []
    refills: DynArray[uint256, shared.MAX_EXCLUDED + shared.MAX_APPEAL_SIZE] = []

    for turn: uint256 in range(shared.MAX_EXCLUDED + shared.MAX_APPEAL_SIZE):
        if len(drawn) == wanted or turn == size:
            break
        source: uint256 = turn + convert(keccak256(abi_encode(seed, turn)), uint256) % (size - turn)
        position: uint256 = source
        refill: uint256 = turn
        for earlier: uint256 in range(turn, bound=shared.MAX_EXCLUDED + shared.MAX_APPEAL_SIZE):
            if sources[earlier] == source:
                position = refills[earlier]
            if sources[earlier] == turn:
                refill = refills[earlier]
        sources.append(source)
        refills.append(refill)

        holder: address = convert(self._read(pool, position, frozen_block), address)
        if holder not in excluded:
            drawn.append(holder)
            self.duties[pool][holder] += 1
    return drawn


@external
def discharge(pool: bytes32, holder: address, penalty_ppm: uint256) -> uint256:
    """
    @notice End one duty. A penalty goes to the market, and costs the holder its seat.
    @return The penalty taken, in wei.
    """
    assert msg.sender == court, "court only"
    self.duties[pool][holder] -= 1
    if penalty_ppm == 0:
        return 0

    taken: uint256 = min(STAKE_WEI * penalty_ppm // shared.PPM, self.seats[pool][holder].stake_wei)
    self.seats[pool][holder].stake_wei -= taken
    if self.seats[pool][holder].seated:
        self._unseat(pool, holder)
    extcall Market(market).receive_penalty(value=taken)
    return taken


@internal
def _unseat(pool: bytes32, holder: address):
    last: uint256 = self._read(pool, SIZE_CELL, block.number) - 1
    position: uint256 = self.seats[pool][holder].position
    if position != last:
        moved: uint256 = self._read(pool, last, block.number)
        self._write(pool, position, moved)
        self.seats[pool][convert(moved, address)].position = position
    self._write(pool, SIZE_CELL, last)

    self.seats[pool][holder].seated = False
    self.seats[pool][holder].free_at = block.timestamp + UNBOND_S
    log Left(pool=pool, holder=holder, free_at=block.timestamp + UNBOND_S)


@internal
def _write(pool: bytes32, cell: uint256, content: uint256):
    self.history[pool][cell].append(block.number << VALUE_BITS | content)


@internal
@view
def _read(pool: bytes32, cell: uint256, at_block: uint256) -> uint256:
    """
    @dev The cell's value at the end of `at_block`: a binary search that tries the newest first.
    """
    low: uint256 = 0
    high: uint256 = len(self.history[pool][cell])
    probe: uint256 = unsafe_sub(high, 1)
    content: uint256 = 0
    for _: uint256 in range(34):
        if low == high:
            break
        entry: uint256 = self.history[pool][cell][probe]
        if entry >> VALUE_BITS <= at_block:
            content = shared.bits(entry, 0, VALUE_BITS)
            low = probe + 1
        else:
            high = probe
        probe = (low + high) // 2
    return content
