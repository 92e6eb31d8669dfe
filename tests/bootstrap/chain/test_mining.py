import sqlite3

import pytest
from eth.vm.forks.prague.state import PragueState

from tests.bootstrap.chain.probe import calldata


def test_blocks_follow_the_interval_and_never_pass_the_clock(local):
    store, start = local.chain.store, local.now_s
    for quarter in range(20):
        local.now_s = start + quarter / 4
        assert 0 < local.chain.mine_if_due() <= 1
        assert store.head.timestamp == int(local.now_s)
    assert store.head.block_number == 5
    assert len({store.header(number).mix_hash for number in range(6)}) == 6


def test_no_block_is_mined_while_the_clock_is_set_back(local):
    local.mine()
    local.now_s -= 100
    local.chain.mine_if_due()
    assert local.ask("eth_blockNumber") == "0x1"


def test_mining_carries_on_after_time_travel(local):
    start = int(local.mine()["timestamp"], 16)
    local.ask("evm_increaseTime", 1000)
    local.ask("evm_mine")
    local.ask("evm_mine")
    local.now_s += 1
    local.chain.mine_if_due()
    assert local.chain.store.head.timestamp == start + 1002
    local.ask("evm_mine", hex(start + 5000))
    assert local.chain.store.head.timestamp == start + 5000
    assert "not after" in local.refusal("evm_mine", start)


def test_blockhash_reaches_back_256_blocks(local, probe):
    blocks = {int(block["number"], 16): block for block in (local.mine() for _ in range(257))}

    def hash_of(number):
        call = {"to": "0x" + probe.hex(), "data": "0x" + calldata("hash_of", number).hex()}
        return local.reply("eth_call", call, "latest").get("result")

    head = max(blocks)
    assert hash_of(head) == blocks[head]["hash"]
    assert hash_of(head - 255) == blocks[head - 255]["hash"]
    assert hash_of(head - 256) is hash_of(head + 1) is None


@pytest.mark.parametrize(("size", "status"), [(24_576, "0x1"), (24_577, "0x0")])
def test_contract_size_is_limited_as_on_mainnet(local, size, status):
    return_zeros = b"\x61" + size.to_bytes(2) + b"\x5f\xf3"
    assert local.transact(to=None, data=return_zeros, gas=6_000_000)["status"] == status


def test_what_does_not_fit_waits_for_the_next_block(local):
    first, second = local.send(), local.send(gas=30_000_000)
    assert local.mine()["transactions"] == [first]
    assert local.mine()["transactions"] == [second]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"gasPrice": 10**9},
        {"gasPrice": 10**9, "accessList": [{"address": "0x" + "56" * 20, "storageKeys": ["0x01"]}]},
        {"data": b"\x01" * 1000},
    ],
    ids=["dynamic fee", "legacy", "access list", "calldata floor"],
)
def test_the_receipt_states_what_the_sender_paid(local, fields):
    receipt = local.transact(value=7, **fields)
    before, after = (
        int(local.ask("eth_getBalance", local.rich.address, block), 16)
        for block in ("earliest", "latest")
    )
    assert before - after == 7 + int(receipt["gasUsed"], 16) * int(receipt["effectiveGasPrice"], 16)


def test_a_fault_in_the_evm_drops_only_that_transaction(monkeypatch, local):
    apply_transaction = PragueState.apply_transaction

    def fail_on_second(state, transaction):
        computation = apply_transaction(state, transaction)
        if transaction.nonce == 1:
            raise RecursionError
        return computation

    monkeypatch.setattr(PragueState, "apply_transaction", fail_on_second)
    first, _ = local.send(value=1), local.send(value=10)
    assert local.mine()["transactions"] == [first]
    assert local.ask("eth_getBalance", "0x" + "12" * 20) == "0x1"
    assert local.ask("eth_getTransactionCount", local.rich.address, "pending") == "0x1"


def test_a_block_that_cannot_be_written_leaves_nothing_behind(monkeypatch, local):
    def disk_full(_):
        raise sqlite3.OperationalError("database or disk is full")

    sent = local.send()
    with monkeypatch.context() as patch, pytest.raises(sqlite3.OperationalError):
        patch.setattr(local.chain.store, "_delete_pending", disk_full)
        local.mine()
    assert local.ask("eth_getTransactionReceipt", sent) is None
    assert local.mine()["transactions"] == [sent]
