import sqlite3

import pytest
import rlp
from eth_account import Account
from eth_utils import keccak

from bootstrap.chain import mempool

SEND = "eth_sendRawTransaction"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"chainId": 1}, "invalid chain id"),
        ({"chainId": 1, "gasPrice": 10**9}, "invalid chain id"),
        ({"chainId": None, "gasPrice": 10**9}, "replay-protected"),
        ({"nonce": mempool.MAX_NONCES_AHEAD}, "nonce too high"),
        ({"value": 10**30}, "insufficient funds"),
        ({"gas": 20_999}, "intrinsic gas too low"),
        ({"gas": 24_999, "data": b"\x01" * 100}, "intrinsic gas too low"),
        ({"gas": 30_000_001}, "exceeds block gas limit"),
        ({"maxFeePerGas": 1, "maxPriorityFeePerGas": 1}, "less than block base fee"),
        ({"maxPriorityFeePerGas": 10**10}, "higher than max fee"),
        ({"to": None, "data": bytes(49_153)}, "max initcode size"),
        ({"data": bytes(2**17)}, "oversized data"),
    ],
)
def test_an_invalid_transaction_is_refused(local, fields, message):
    assert message in local.refusal(SEND, local.sign(**fields))
    assert local.mine()["transactions"] == []


def test_malformed_bytes_are_refused(local):
    nested = []
    for _ in range(50):
        nested = [nested]
    assert "nested too deeply" in local.refusal(SEND, "0x02" + rlp.encode(nested).hex())
    assert "not supported" in local.refusal(SEND, "0x03c0")
    whole = local.sign()
    for end in range(2, len(whole), 2):
        assert local.reply(SEND, whole[:end])["error"]["code"] == -32000


def test_a_transaction_is_accepted_once(local):
    raw = local.sign()
    local.ask(SEND, raw)
    assert local.refusal(SEND, raw) == "already known"
    local.mine()
    assert "nonce too low" in local.refusal(SEND, raw)


def test_a_transaction_waits_for_the_nonce_before_it(local):
    second = local.send(nonce=1, maxPriorityFeePerGas=10**8)
    assert local.mine()["transactions"] == []
    assert local.ask("eth_getTransactionByHash", second)["blockNumber"] is None
    assert local.ask("eth_getTransactionCount", local.rich.address, "pending") == "0x0"
    first = local.send(nonce=0)
    assert local.ask("eth_getTransactionCount", local.rich.address, "pending") == "0x2"
    assert local.ask("eth_getTransactionCount", local.rich.address, "latest") == "0x0"
    assert local.mine()["transactions"] == [first, second]


def test_a_replacement_raises_both_fees_by_a_tenth(local):
    def offer(fee, tip):
        return local.sign(nonce=0, maxFeePerGas=fee, maxPriorityFeePerGas=tip)

    old = local.ask(SEND, offer(10_000_000, 1000))
    assert "underpriced" in local.refusal(SEND, offer(10_999_999, 1100))
    assert "underpriced" in local.refusal(SEND, offer(11_000_000, 1099))
    new = local.ask(SEND, offer(11_000_000, 1100))
    assert local.mine()["transactions"] == [new]
    assert local.ask("eth_getTransactionByHash", old) is None


def test_queued_transactions_cannot_overdraw_together(local):
    local.send(value=6 * 10**29)
    assert "insufficient funds" in local.refusal(SEND, local.sign(value=6 * 10**29))


def test_the_better_tip_goes_first(local):
    other = Account.from_key(keccak(b"other"))
    local.transact(to=other.address, value=10**18)
    cheap, dear = local.send(), local.send(other, maxPriorityFeePerGas=10**7)
    assert local.mine()["transactions"] == [dear, cheap]


@pytest.mark.parametrize(("limit", "value"), [("MAX_TRANSACTIONS", 2), ("MAX_BYTES", 300)])
def test_a_full_pool_takes_only_replacements(monkeypatch, local, limit, value):
    monkeypatch.setattr(mempool, limit, value)
    local.send()
    local.send()
    assert local.refusal(SEND, local.sign()) == "txpool is full"
    local.send(nonce=1, maxFeePerGas=2 * 10**9, maxPriorityFeePerGas=2 * 10**6)
    local.mine()
    local.send()


def test_a_stuck_transaction_expires(local):
    stuck = local.send(nonce=1)
    local.now_s += mempool.LIFETIME_S
    local.mine()
    assert local.ask("eth_getTransactionByHash", stuck) is None
    assert local.chain.store.pending() == []


def test_a_chain_id_too_long_to_print_is_refused(local):
    fields = rlp.decode(bytes.fromhex(local.sign()[4:]))
    unsigned = [b"\xff" * 3000, *fields[1:-3]]
    signature = local.rich.unsafe_sign_hash(keccak(b"\2" + rlp.encode(unsigned)))
    raw = b"\2" + rlp.encode([*unsigned, signature.v - 27, signature.r, signature.s])
    assert "out of range" in local.refusal(SEND, "0x" + raw.hex())


def test_a_transaction_that_cannot_be_stored_is_not_mined_either(local, monkeypatch):
    def fail(_transaction):
        raise sqlite3.OperationalError("database or disk is full")

    monkeypatch.setattr(local.chain.store, "save_pending", fail)
    assert local.refusal(SEND, local.sign())
    assert local.mine()["transactions"] == []
