"""Decoding a signed transaction, and the checks on it that need no state."""

from eth.abc import SignedTransactionAPI
from eth.vm.forks.prague.transactions import PragueTransactionBuilder

from bootstrap.chain.errors import RpcError

BLOCK_GAS_LIMIT = 30_000_000
TRANSFER_GAS = 21_000
MAX_TRANSACTION_BYTES = 128 * 1024
MAX_INITCODE_BYTES = 49_152
# The transaction, its access list, an entry of that, and the entry's storage keys.
_MAX_RLP_DEPTH = 4
_RLP_LIST = 0xC0
_OUT_OF_RANGE = "invalid transaction: a field or the signature is out of range"


def decode_transaction(raw: bytes, chain_id: int) -> SignedTransactionAPI:
    """Accept a legacy, access-list or EIP-1559 transaction that is signed for this chain."""
    if not raw:
        raise RpcError("typed transaction too short")
    if len(raw) > MAX_TRANSACTION_BYTES:
        raise RpcError(f"oversized data: size {len(raw)}, limit {MAX_TRANSACTION_BYTES}")
    if raw[0] < _RLP_LIST and raw[0] not in (1, 2):
        raise RpcError("transaction type not supported")
    _check_nesting(raw)
    try:
        transaction = PragueTransactionBuilder.decode(raw)
        signed_for = transaction.chain_id
        transaction.check_signature_validity()
    except Exception as error:  # rlp, eth-keys and py-evm share no base class for bad input.
        raise RpcError("invalid transaction: malformed encoding or signature") from error

    if signed_for is None:
        raise RpcError("only replay-protected (EIP-155) transactions allowed over RPC")
    if signed_for >= 2**256:  # RLP has no limit, and Python refuses to print a huge number.
        raise RpcError(_OUT_OF_RANGE)
    if signed_for != chain_id:
        raise RpcError(f"invalid chain id for signer: have {signed_for} want {chain_id}")
    if transaction.gas > BLOCK_GAS_LIMIT:
        raise RpcError("exceeds block gas limit")
    if transaction.max_priority_fee_per_gas > transaction.max_fee_per_gas:
        raise RpcError("max priority fee per gas higher than max fee per gas")
    if not transaction.to and len(transaction.data) > MAX_INITCODE_BYTES:
        raise RpcError("max initcode size exceeded")
    needed = max(transaction.intrinsic_gas, calldata_floor_gas(transaction.data))
    if transaction.gas < needed:
        raise RpcError(f"intrinsic gas too low: gas {transaction.gas}, minimum needed {needed}")
    try:
        transaction.validate()
    except Exception as error:
        raise RpcError(_OUT_OF_RANGE) from error
    return transaction


def calldata_floor_gas(data: bytes) -> int:
    """Return the least gas that a transaction carrying `data` is charged (EIP-7623)."""
    zeros = data.count(0)
    return TRANSFER_GAS + 10 * zeros + 40 * (len(data) - zeros)


def max_cost_wei(transaction: SignedTransactionAPI) -> int:
    return transaction.value + transaction.gas * transaction.max_fee_per_gas


def gas_price_wei(transaction: SignedTransactionAPI, base_fee_wei: int) -> int:
    return min(transaction.max_fee_per_gas, base_fee_wei + transaction.max_priority_fee_per_gas)


def _check_nesting(raw: bytes) -> None:
    """Refuse deep nesting, which costs the RLP decoder quadratic memory."""
    open_list_ends: list[int] = []
    position = 0
    while position < len(raw):
        while open_list_ends and position >= open_list_ends[-1]:
            open_list_ends.pop()
        prefix = raw[position]
        position += 1
        if prefix < 0x80:
            continue
        length = prefix & 0x3F
        if length > 55:
            width = length - 55
            length = int.from_bytes(raw[position : position + width])
            position += width
        if prefix < _RLP_LIST:
            position += length
            continue
        open_list_ends.append(position + length)
        if len(open_list_ends) > _MAX_RLP_DEPTH:
            raise RpcError("invalid transaction: nested too deeply")
