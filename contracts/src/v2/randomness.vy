# pragma version 0.4.3
"""
@title The source of the draws' seeds: the hash of the block after the one that asked
@license Apache-2.0
@notice A ticket names a seed that does not exist yet. Only this module reads block numbers.
"""

BLOCKHASH_WINDOW: constant(uint256) = 256


@internal
@view
def ticket() -> uint256:
    return block.number + 1


@internal
@view
def is_lost(ticket_number: uint256, asked_at: uint256, unbond_s: uint256) -> bool:
    """
    @dev After `unbond_s`, a seat that knew the seed could have taken its stake out of the draw.
    """
    return block.number > ticket_number + BLOCKHASH_WINDOW or block.timestamp >= asked_at + unbond_s


@internal
@view
def seed(ticket_number: uint256, purpose: bytes32) -> uint256:
    assert block.number > ticket_number, "seed not ready"
    mixed: bytes32 = keccak256(abi_encode(blockhash(ticket_number), self, purpose))
    return convert(mixed, uint256)
