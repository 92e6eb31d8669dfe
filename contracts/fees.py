"""The gas fees of a transaction, when it is first sent and when it is replaced."""

from web3 import Web3
from web3.exceptions import MethodUnavailable
from web3.types import BlockData, RPCEndpoint

Fees = dict[str, int]

MAX_QUOTE_MULTIPLE = 10
# Asked for directly: web3 answers a missing method with a warning and a guess of 1 gwei or more.
_SUGGEST_TIP = RPCEndpoint("eth_maxPriorityFeePerGas")


def quote_fees(w3: Web3, head: BlockData) -> Fees:
    base_fee = head.get("baseFeePerGas")
    if base_fee is None:
        return {"gasPrice": w3.eth.gas_price * 5 // 4}
    try:
        tip = int(w3.manager.request_blocking(_SUGGEST_TIP, []), 16)
    except MethodUnavailable:
        tip = max(w3.eth.gas_price - base_fee, 0)
    # The base fee rises by at most 12.5% a block, so doubling it outlasts five full blocks.
    return {"maxFeePerGas": 2 * base_fee + tip, "maxPriorityFeePerGas": tip}


def bumped_fees(offered: Fees, quote: Fees) -> Fees:
    """Return a replacement's fees, or the same fees once they reach the ceiling.

    Endpoints take a replacement only if it offers 10% more in every field.
    """
    raised = {name: max(offered.get(name, 0) * 5 // 4 + 1, wei) for name, wei in quote.items()}
    return raised if max(raised.values()) <= MAX_QUOTE_MULTIPLE * max(quote.values()) else offered
