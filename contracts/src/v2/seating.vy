# pragma version 0.4.3
"""
@title Who holds each share of a task's sample, and what each account has used up on the task
@license Apache-2.0
"""

from . import shared

# A share's word holds its holder, its status, its flags, and the number of holders it has had.
VACANT: constant(uint256) = 0
WAITING: constant(uint256) = 1  # To vote again, since a jury has ruled on its missing files.
DRAWN: constant(uint256) = 2
SEALED: constant(uint256) = 3
REVEALED: constant(uint256) = 4  # Plus its objection.
STATUS_AT: constant(uint256) = 160
MISSED: constant(uint256) = 1 << 168  # Shifted by the kind of file that its holder has missed.
CONTESTED: constant(uint256) = 1 << 176  # A jury on it was hung.
TRIES_AT: constant(uint256) = 184
MAX_TRIES: constant(uint256) = 8

shares: HashMap[bytes32, uint256[shared.MAX_SEATS]]
# Accounts that have given up or lost a share. They are not drawn for another.
removed: HashMap[bytes32, DynArray[address, shared.MAX_SEATS * MAX_TRIES]]
barred: HashMap[bytes32, HashMap[address, bool]]  # It has lost a deposit.
has_asked: HashMap[bytes32, HashMap[address, bool]]  # A party has claimed that files are missing.


@internal
@view
def holder(task: bytes32, share: uint256) -> address:
    return convert(shared.bits(self.shares[task][share], 0, 160), address)


@internal
@view
def status(task: bytes32, share: uint256) -> uint256:
    return self.shares[task][share] >> STATUS_AT & 255


@internal
def set_status(task: bytes32, share: uint256, new: uint256):
    self.shares[task][share] = self.shares[task][share] & ~(255 << STATUS_AT) | new << STATUS_AT


@internal
@view
def to_fill(task: bytes32, seats: uint256) -> DynArray[uint256, shared.MAX_SEATS]:
    found: DynArray[uint256, shared.MAX_SEATS] = []
    for share: uint256 in range(seats, bound=shared.MAX_SEATS):
        if self.status(task, share) == VACANT and self.shares[task][share] >> TRIES_AT < MAX_TRIES:
            found.append(share)
    return found


@internal
def fill(task: bytes32, share: uint256, account: address):
    self.shares[task][share] += convert(account, uint256) | DRAWN << STATUS_AT | 1 << TRIES_AT


@internal
def vacate(task: bytes32, share: uint256):
    self.removed[task].append(self.holder(task, share))
    self.shares[task][share] &= ~(CONTESTED - 1)


@internal
@view
def holds_one(task: bytes32, seats: uint256, account: address) -> bool:
    for share: uint256 in range(seats, bound=shared.MAX_SEATS):
        if self.holder(task, share) == account:
            return True
    return False


@internal
@view
def have_passed(task: bytes32, seats: uint256) -> bool:
    """
    @dev Most shares are enough, or a few seats that abstain could void honest work.
    """
    passed: uint256 = 0
    for share: uint256 in range(seats, bound=shared.MAX_SEATS):
        if self.status(task, share) == REVEALED:
            passed += 1
        elif self.shares[task][share] & CONTESTED != 0:
            return False
    return 2 * passed > seats


@internal
@pure
def lowest(bits: uint256) -> uint256:
    for share: uint256 in range(shared.MAX_SEATS):
        if bits >> share & 1 == 1:
            return share
    raise "no such share"
