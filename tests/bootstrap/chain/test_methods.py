import json

import pytest

from bootstrap.chain import evm, jsonrpc, store
from bootstrap.chain.errors import ExecutionRevertedError
from bootstrap.chain.methods import method_table
from tests.bootstrap.chain.probe import calldata


def call(probe, *arguments):
    return {"to": "0x" + probe.hex(), "data": "0x" + calldata(*arguments).hex()}


def word(number):
    return f"0x{number:064x}"


def test_a_call_runs_as_the_next_block_unless_one_is_named(local, probe):
    assert local.ask("eth_call", call(probe, "height"), "latest") == word(2)
    assert local.ask("eth_call", call(probe, "height"), "0x1") == word(1)
    assert local.refusal("eth_call", call(probe, "height"), "0x2") == "header not found"


def test_a_call_changes_nothing_and_old_state_stays_readable(local, probe):
    local.transact(to=probe, data=calldata("note", 1, 5))
    local.transact(to=probe, data=calldata("note", 1, 6))
    local.ask("eth_call", call(probe, "note", 1, 7))
    read = [local.ask("eth_call", call(probe, "notes", 1), b) for b in ("0x1", "0x2", "latest")]
    assert read == [word(0), word(5), word(6)]


@pytest.mark.parametrize("method", ["eth_call", "eth_estimateGas"])
def test_a_revert_carries_its_reason_and_data(local, probe, method):
    error = local.reply(method, call(probe, "refuse"))["error"]
    assert (error["code"], error["message"]) == (3, "execution reverted: not today")
    assert error["data"].startswith("0x08c379a0")


def test_a_call_cannot_ask_for_more_gas_than_the_cap(local, probe):
    greedy = call(probe, "need_gas", evm.MAX_CALL_GAS) | {"gas": hex(2**60)}
    assert local.refusal("eth_call", greedy) == "execution reverted"


@pytest.mark.parametrize(
    "arguments",
    [("note", 2, 1), ("note", 1, 0), ("note", 1, 1), ("need_gas", 300_000)],
    ids=["store", "refund", "no change", "gas that is needed but not spent"],
)
def test_an_estimate_is_enough(local, probe, arguments):
    local.transact(to=probe, data=calldata("note", 1, 1))
    gas = int(local.ask("eth_estimateGas", call(probe, *arguments)), 16)
    assert gas < 700_000
    assert local.transact(to=probe, data=calldata(*arguments), gas=gas)["status"] == "0x1"


def test_logs_are_filtered_by_block_address_and_topic(monkeypatch, local, probe):
    for keys in ([1, 2], [], [3, 1]):
        for key in keys:
            local.send(to=probe, data=calldata("note", key, 0))
        last = local.mine()

    def keys(**log_filter):
        logs = local.ask("eth_getLogs", {"fromBlock": "earliest", **log_filter})
        return [int(log["topics"][1], 16) for log in logs]

    address, nobody = "0x" + probe.hex().upper(), "0x" + "00" * 20
    assert keys() == keys(address=address) == keys(address=[nobody, address]) == [1, 2, 3, 1]
    assert keys(address=nobody) == keys(topics=[word(1)]) == keys(topics=[None] * 3) == []
    assert keys(topics=[None, word(1)]) == [1, 1]
    assert keys(topics=[[], [word(2), word(3)]]) == [2, 3]
    assert keys(toBlock="0x3") == [1, 2]
    assert keys(fromBlock="0x3", toBlock=hex(2**200)) == keys(blockHash=last["hash"]) == [3, 1]
    assert keys(fromBlock="0x99", toBlock="latest") == []
    assert [log["logIndex"] for log in local.ask("eth_getLogs", {})] == ["0x0", "0x1"]
    monkeypatch.setattr(store, "MAX_LOGS", 3)
    assert "more than 3 results" in local.refusal("eth_getLogs", {"fromBlock": "0x0"})


def test_blocks_and_transactions_are_found_by_hash(local):
    sent = local.send()
    block = local.mine()
    local.mine()
    assert local.ask("eth_getBlockByHash", block["hash"], False) == block
    full = local.ask("eth_getBlockByNumber", block["number"], True)
    assert full["transactions"] == [local.ask("eth_getTransactionByHash", sent)]
    assert local.ask("eth_getBlockByHash", word(1), False) is None
    assert local.ask("eth_getBlockByNumber", hex(2**200), False) is None


def test_the_faucet_and_time_travel_are_off_unless_asked_for(local):
    methods = method_table(local.chain, None, time_travel=False)
    assert methods["eth_accounts"]() == []
    assert not methods.keys() & {"eth_sendTransaction", "evm_mine", "evm_increaseTime"}


def test_the_faucet_signs_only_for_its_own_account(local):
    assert local.refusal("eth_sendTransaction", {"from": "0x" + "12" * 20}) == "unknown account"


def test_no_parameter_causes_an_internal_error(local):
    address = local.rich.address
    odd = [None, True, -1, 1.5, "", "0x", "0xzz", "\ud800", hex(2**255), "0x" + "f" * 65, [], [[]]]
    odd += [address, {}, {"from": address, "gas": hex(2**255)}]
    for name in ("to", "gas", "value", "data", "topics", "address", "fromBlock", "blockHash"):
        odd += [{name: value} for value in (1, "0x1", [1], [{}], hex(2**255))]
    for method in local.dispatcher._methods:
        for value in odd:
            for params in ([value], [address, value], [{}, value], [address, "0x0", value]):
                assert local.reply(method, *params).get("error", {}).get("code") != -32603


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"", -32700),
        (b"\xff", -32700),
        (b"[" * 500_000, -32700),
        (b'["]]]]\\"]]]]\\\\",' * 50_000, -32700),
        (b"[]", -32600),
        (b'{"id": 1}', -32600),
        (json.dumps([{}] * (jsonrpc.MAX_BATCH + 1)).encode(), -32600),
        (b'{"id": "[[[[[[[[[[[[[[[[[[[[", "method": "nope"}', -32601),
        (b'{"id": 1, "method": "eth_chainId", "params": [1]}', -32602),
    ],
    ids=range(9),
)
def test_a_bad_request_gets_the_standard_error(local, body, code):
    assert json.loads(local.dispatcher.answer(body))["error"]["code"] == code


def test_a_batch_is_answered_until_the_reply_is_too_large(monkeypatch, local):
    monkeypatch.setattr(jsonrpc, "MAX_BATCH_REPLY_BYTES", 10)
    notification = {"method": "eth_blockNumber"}
    batch = [notification, notification | {"id": 1}, notification | {"id": 2}]
    first, second = json.loads(local.dispatcher.answer(json.dumps(batch).encode()))
    assert (first["id"], first["result"]) == (1, "0x0")
    assert second["error"]["message"] == "response too large"


def test_a_refusal_quotes_little_and_nothing_unprintable(local):
    assert local.refusal("eth_\x1b").startswith("the method eth_? does not exist")
    output = bytes.fromhex("08c379a0") + (32).to_bytes(32) + (999).to_bytes(32) + b"\x1b" * 999
    assert str(ExecutionRevertedError(output)) == "execution reverted: " + "?" * 200
