# pragma version 0.4.3
"""
@title The currency: the chain's own coin
@license Apache-2.0
@notice Only this module moves money. What is burned stays in the contract, and is owed to nobody.
"""


@internal
@payable
def collect(amount_wei: uint256):
    assert msg.value == amount_wei, "wrong amount"


@internal
def pay(payee: address, amount_wei: uint256):
    raw_call(payee, b"", value=amount_wei)
