"""Runtime code for accounts that misbehave when they are paid."""

from functools import cache

import vyper

_REVERTING = """
@external
@payable
def __default__():
    raise "no, thank you"
"""

_RE_ENTERING = """
inside: bool

@external
@payable
def __default__():
    if self.inside:
        return
    self.inside = True
    ok: bool = raw_call(msg.sender, method_id("withdraw()"), revert_on_failure=False)
    again: Bytes[36] = abi_encode({pool}, method_id=method_id("unstake(bytes32)"))
    ok = raw_call(msg.sender, again, revert_on_failure=False)
    self.inside = False
"""


def reverting():
    return _runtime_code(_REVERTING)


def re_entering(pool):
    return _runtime_code(_RE_ENTERING.format(pool="0x" + pool.hex()))


@cache
def _runtime_code(source):
    compiled = vyper.compile_code(source, output_formats=["bytecode_runtime"])
    return bytes.fromhex(compiled["bytecode_runtime"].removeprefix("0x"))
