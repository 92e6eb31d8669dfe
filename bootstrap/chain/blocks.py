"""A block as it is stored, and the JSON-RPC form of everything in it."""

from dataclasses import dataclass, field
from typing import Any

import rlp
from eth.abc import ReceiptAPI, SignedTransactionAPI
from eth.vm.forks.prague.blocks import PragueBlockHeader
from eth_typing import Address

from bootstrap.chain.transactions import gas_price_wei

Json = dict[str, Any]


@dataclass(frozen=True)
class TransactionResult:
    """A transaction that has been executed, with its receipt and the gas that it used."""

    transaction: SignedTransactionAPI
    receipt: ReceiptAPI
    succeeded: bool
    gas_used: int
    contract_address: Address | None


@dataclass(frozen=True)
class ExecutedBlock:
    """A block that is ready to store: its header, its transactions and the state they wrote."""

    header: PragueBlockHeader
    results: list[TransactionResult] = field(default_factory=list)
    new_state: dict[bytes, bytes] = field(default_factory=dict)

    @property
    def size_bytes(self) -> int:
        transactions = [result.transaction.encode() for result in self.results]
        return len(rlp.encode([self.header, transactions, [], []]))


def to_hex(data: bytes) -> str:
    return "0x" + data.hex()


def header_json(header: PragueBlockHeader, size_bytes: int) -> Json:
    """Return a block's JSON-RPC form, without its transactions."""
    return {
        "number": hex(header.block_number),
        "hash": to_hex(header.hash),
        "parentHash": to_hex(header.parent_hash),
        "timestamp": hex(header.timestamp),
        "mixHash": to_hex(header.mix_hash),
        "gasLimit": hex(header.gas_limit),
        "gasUsed": hex(header.gas_used),
        "baseFeePerGas": hex(header.base_fee_per_gas or 0),
        "stateRoot": to_hex(header.state_root),
        "transactionsRoot": to_hex(header.transaction_root),
        "receiptsRoot": to_hex(header.receipt_root),
        "logsBloom": to_hex(header.bloom.to_bytes(256)),
        "miner": to_hex(header.coinbase),
        "difficulty": hex(header.difficulty),
        "extraData": to_hex(header.extra_data),
        "nonce": to_hex(header.nonce),
        "sha3Uncles": to_hex(header.uncles_hash),
        "withdrawalsRoot": to_hex(header.withdrawals_root or b""),
        "blobGasUsed": hex(header.blob_gas_used),
        "excessBlobGas": hex(header.excess_blob_gas),
        "parentBeaconBlockRoot": to_hex(header.parent_beacon_block_root or b""),
        "requestsHash": to_hex(header.requests_hash or b""),
        "size": hex(size_bytes),
        "uncles": [],
        "withdrawals": [],
    }


def transaction_json(transaction: SignedTransactionAPI) -> Json:
    """Return the JSON-RPC form of a transaction that is in no block yet."""
    chain_id = transaction.chain_id or 0
    view: Json = {
        "hash": to_hex(transaction.hash),
        "type": hex(transaction.type_id or 0),
        "chainId": hex(chain_id),
        "from": to_hex(transaction.sender),
        "to": to_hex(transaction.to) if transaction.to else None,
        "nonce": hex(transaction.nonce),
        "value": hex(transaction.value),
        "input": to_hex(transaction.data),
        "gas": hex(transaction.gas),
        "gasPrice": hex(transaction.max_fee_per_gas),
        "v": hex(transaction.y_parity + (0 if transaction.type_id else 35 + 2 * chain_id)),
        "r": hex(transaction.r),
        "s": hex(transaction.s),
        "blockHash": None,
        "blockNumber": None,
        "transactionIndex": None,
    }
    if transaction.type_id:
        view["yParity"] = hex(transaction.y_parity)
        view["accessList"] = [
            {"address": to_hex(address), "storageKeys": [to_hex(key.to_bytes(32)) for key in keys]}
            for address, keys in transaction.access_list
        ]
    if transaction.type_id == 2:
        view["maxFeePerGas"] = hex(transaction.max_fee_per_gas)
        view["maxPriorityFeePerGas"] = hex(transaction.max_priority_fee_per_gas)
    return view


def mined_json(block: ExecutedBlock) -> list[tuple[Json, Json]]:
    """Return the JSON-RPC form of each transaction in a block, with its receipt."""
    header = block.header
    views = []
    log_count = 0
    for index, result in enumerate(block.results):
        price = hex(gas_price_wei(result.transaction, header.base_fee_per_gas or 0))
        position = {
            "blockHash": to_hex(header.hash),
            "blockNumber": hex(header.block_number),
            "transactionIndex": hex(index),
        }
        transaction = transaction_json(result.transaction) | position | {"gasPrice": price}
        origin = position | {"transactionHash": transaction["hash"]}
        logs = [
            {
                **origin,
                "logIndex": hex(log_index),
                "address": to_hex(log.address),
                "topics": [to_hex(topic.to_bytes(32)) for topic in log.topics],
                "data": to_hex(log.data),
                "blockTimestamp": hex(header.timestamp),
                "removed": False,
            }
            for log_index, log in enumerate(result.receipt.logs, log_count)
        ]
        log_count += len(logs)
        created = result.contract_address
        receipt = {
            **origin,
            **{key: transaction[key] for key in ("type", "from", "to")},
            "status": hex(result.succeeded),
            "gasUsed": hex(result.gas_used),
            "cumulativeGasUsed": hex(result.receipt.gas_used),
            "effectiveGasPrice": price,
            "contractAddress": to_hex(created) if created else None,
            "logs": logs,
            "logsBloom": to_hex(result.receipt.bloom.to_bytes(256)),
        }
        views.append((transaction, receipt))
    return views
