"""The unlocked account that holds all of a new chain's money."""

import threading
from dataclasses import replace

from eth.vm.forks.prague.transactions import PragueTransactionBuilder
from eth_keys.datatypes import PrivateKey
from eth_typing import Address

from bootstrap.chain.chain import SUGGESTED_TIP_WEI, EmbeddedChain
from bootstrap.chain.errors import RpcError
from bootstrap.chain.evm import UnsignedCall


class Faucet:
    """An account whose key the chain holds, so that any caller can spend from it."""

    def __init__(self, chain: EmbeddedChain, key: PrivateKey) -> None:
        self._chain = chain
        self._key = key
        self.address = Address(key.public_key.to_canonical_address())
        self._nonce_lock = threading.Lock()

    def send(self, call: UnsignedCall, *, estimate_gas: bool) -> bytes:
        """Sign and submit a call, choosing its nonce and fees. Return its hash."""
        if call.sender != self.address:
            raise RpcError("unknown account")
        chain = self._chain
        if estimate_gas:
            call = replace(call, gas=chain.evm.estimate_gas(call, chain.next_header()))
        with self._nonce_lock:
            unsigned = PragueTransactionBuilder.new_unsigned_dynamic_fee_transaction(
                chain_id=chain.chain_id,
                nonce=chain.pending_nonce(self.address),
                max_priority_fee_per_gas=SUGGESTED_TIP_WEI,
                max_fee_per_gas=2 * chain.next_base_fee_wei() + SUGGESTED_TIP_WEI,
                gas=call.gas,
                to=call.to,
                value=call.value_wei,
                data=call.data,
                access_list=[],
            )
            return chain.submit(unsigned.as_signed_transaction(self._key).encode())
