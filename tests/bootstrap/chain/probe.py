"""A small contract that shows what the chain under it does."""

from functools import cache

import vyper
from eth_utils import function_signature_to_4byte_selector

SOURCE = """
event Noted:
    key: indexed(uint256)
    value: uint256

notes: public(HashMap[uint256, uint256])
claimed: bool
votes: uint256

@external
@payable
def note(key: uint256, value_: uint256):
    self.notes[key] = value_
    log Noted(key=key, value=value_)

@external
def claim():
    assert not self.claimed, "already claimed"
    self.claimed = True

@external
def vote():
    self.votes += 1
    if self.votes == 3:
        for i: uint256 in range(18):
            self.notes[1000 + i] = 1

@external
def refuse():
    raise "not today"

@external
def refuse_silently():
    raise

@external
def need_gas(amount: uint256):
    assert msg.gas >= amount

@external
@view
def hash_of(number: uint256) -> bytes32:
    return blockhash(number)

@external
@view
def height() -> uint256:
    return block.number
"""


@cache
def bytecode():
    return bytes.fromhex(vyper.compile_code(SOURCE)["bytecode"][2:])


def calldata(name, *numbers):
    signature = f"{name}({','.join(['uint256'] * len(numbers))})"
    arguments = b"".join(number.to_bytes(32) for number in numbers)
    return function_signature_to_4byte_selector(signature) + arguments
