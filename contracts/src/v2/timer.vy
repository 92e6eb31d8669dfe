# pragma version 0.4.3
"""
@title Deadlines that blame nobody for a time when everyone was away
@license Apache-2.0
@notice A missed deadline first gets a notice, which extends it. It expires only if somebody is
        there to see the extension run out. Until it has expired, a late call is still taken.
"""

WIDTH: constant(uint256) = 41
NOTICED: constant(uint256) = 1 << 40
EXPIRED: constant(uint256) = 0


@internal
@pure
def deadline(timer: uint256) -> uint256:
    return timer & NOTICED - 1


@internal
@view
def advanced(timer: uint256, grace_s: uint256, phase_s: uint256) -> uint256:
    """
    @dev Time that passed with nobody calling is given back, up to the phase's length.
    @return The extended timer, or EXPIRED.
    """
    assert block.timestamp > self.deadline(timer), "not yet"
    late_s: uint256 = block.timestamp - self.deadline(timer)
    if timer >= NOTICED and late_s <= grace_s:
        return EXPIRED
    return NOTICED | block.timestamp + grace_s + min(late_s, phase_s)
