"""Targets in the embedded chain. Each case has a chain of its own, so that it replays alone."""

import json
from contextlib import closing
from functools import partial

import rlp
from eth_account import Account
from eth_keys.datatypes import PrivateKey
from eth_utils.crypto import keccak

from bootstrap.chain.chain import EmbeddedChain
from bootstrap.chain.errors import InternalError, RpcError
from bootstrap.chain.evm import genesis_block
from bootstrap.chain.faucet import Faucet
from bootstrap.chain.folder import SUPPLY_WEI
from bootstrap.chain.jsonrpc import RpcDispatcher
from bootstrap.chain.methods import method_table
from bootstrap.chain.store import ChainStore
from bootstrap.chain.transactions import decode_transaction
from tests.fuzz.cases import Case, Target, require_showable
from tests.fuzz.damage import damage_bytes, damage_json, damage_value
from tests.protocol.samples import keys_of

_CHAIN_ID = 2**32
_NOW_S = 1_800_000_000
_KEY = PrivateKey(keys_of("faucet").chain_secret)
_OTHER = keys_of("someone").address
_ODD_IN_RLP = (b"", b"\0", b"\1", b"\xff" * 8, b"\xff" * 32, b"\xff" * 33, b"\xff" * 3000, [], [[]])


def _transaction(kind, nonce=0):
    fees = {"maxFeePerGas": 10**10, "maxPriorityFeePerGas": 1}
    access = {"accessList": [{"address": _OTHER, "storageKeys": ["0x" + "01" * 32]}]}
    fields = {"chainId": _CHAIN_ID, "nonce": nonce, "to": _OTHER, "gas": 10**5, "value": 5}
    extras = ({"gasPrice": 10**10}, {"gasPrice": 10**10} | access, fees | access)[kind]
    return bytes(Account.sign_transaction(fields | extras, _KEY.to_bytes()).raw_transaction)


def _damage_transaction(chance, raw):
    """A typed transaction is often signed again, so that the damage reaches the later checks."""
    if chance.random() < 0.2:
        return damage_bytes(chance, raw)
    kind = raw[:1] if raw[0] < 0xC0 else b""
    fields = rlp.decode(raw.removeprefix(kind))
    if not kind or chance.random() < 0.3:
        return kind + rlp.encode(damage_value(chance, fields, _ODD_IN_RLP))
    unsigned = damage_value(chance, fields[:-3], _ODD_IN_RLP)
    signature = _KEY.sign_msg_hash(keccak(kind + rlp.encode(unsigned)))
    return kind + rlp.encode([*unsigned, *signature.vrs])


def raw_transaction(chance, folder):
    read = partial(decode_transaction, chain_id=_CHAIN_ID)
    raw = _transaction(chance.randrange(3))
    yield Case(raw, _damage_transaction, read, RpcError, lambda raw, value: value.encode() == raw)


def _calls(chain, mined):
    me, block = _KEY.public_key.to_checksum_address(), "0x" + chain.store.head.hash.hex()
    call = {"from": me, "to": _OTHER, "value": "0x1", "data": "0x00", "gas": "0x10000"}
    topics = [block, None, [block]]
    return [
        ("eth_getBlockByNumber", "0x1", True),
        ("eth_getBlockByHash", block, False),
        ("eth_getBalance", me, block),
        ("eth_getCode", me, "0x0"),
        ("eth_getStorageAt", me, "0x0", "earliest"),
        ("eth_getTransactionCount", me, "pending"),
        ("eth_call", call, "latest"),
        ("eth_estimateGas", call, "0x1"),
        ("eth_getTransactionByHash", mined),
        ("eth_getTransactionReceipt", mined),
        ("eth_getLogs", {"fromBlock": "0x0", "toBlock": "0x1", "address": [me], "topics": topics}),
        ("eth_getLogs", {"blockHash": block}),
        ("eth_sendRawTransaction", "0x" + _transaction(2, nonce=1).hex()),
        ("eth_sendTransaction", call),
        ("evm_increaseTime", 5),
        ("evm_mine", hex(_NOW_S + 100)),
    ]


def json_rpc(chance, folder):
    with closing(ChainStore(folder / "chain.sqlite")) as store:
        store.save_setting("chain_id", _CHAIN_ID)
        holder = _KEY.public_key.to_canonical_address()
        store.append(genesis_block(store, _NOW_S, holder, SUPPLY_WEI))
        chain = EmbeddedChain(store, 1, lambda: _NOW_S)
        mined = "0x" + chain.submit(_transaction(2)).hex()
        chain.mine()
        dispatcher = RpcDispatcher(method_table(chain, Faucet(chain, _KEY), time_travel=True))
        batch = [
            {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
            for number, (method, *params) in enumerate(_calls(chain, mined))
        ]

        def damage(chance, body):
            request = chance.choice(batch)
            if chance.random() < 0.3:
                whole = chance.choice((request, [request, batch[0]]))
                return damage_json(chance, json.dumps(whole).encode())
            if request["method"] == "eth_sendRawTransaction":
                params = ["0x" + _damage_transaction(chance, _transaction(2, nonce=2)).hex()]
            else:
                params = damage_value(chance, request["params"])
            return json.dumps(request | {"params": params}).encode()

        def read(body):
            replies = json.loads(dispatcher.answer(body) or b"[]")
            replies = replies if isinstance(replies, list) else [replies]
            errors = [reply["error"] for reply in replies if "result" not in reply]
            for error in errors:
                assert error["code"] != InternalError.code, "the dispatcher caught a crash"
                require_showable(error["message"])
            if errors:
                raise RpcError(errors[0]["message"])

        yield Case(json.dumps(batch).encode(), damage, read, RpcError)
        chain.mine()  # Nothing that was admitted may stop the chain.


TARGETS = [Target("raw-transaction", raw_transaction, 4), Target("json-rpc", json_rpc, 4)]
