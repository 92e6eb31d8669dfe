"""The wallet, with its node running and stopped."""

import pytest

from protocol.money import COIN
from tests.driver import call, call_json

pytestmark = pytest.mark.full


def test_an_operator_stakes_unstakes_and_takes_its_money_away(network, gpt2, tmp_path):
    home, stake_wei = network.folder / "operator", network.rules.stake_wei
    elsewhere = call_json("wallet", "address", "--home", tmp_path)["address"]

    def wallet(*arguments, status=0):
        return call_json("wallet", *arguments, "--home", home, status=status)

    def seated(summary):
        return [stake["seated"] for stake in summary["stakes"]]

    with network.another_node("operator", "--trainer") as node:
        assert wallet("address")["address"] == node["address"]
        assert (wallet()["staked_wei"], seated(wallet())) == (stake_wei, [True])
        assert "does not run with --verifier" in wallet("stake", "--model", gpt2, status=1)["error"]
        assert seated(wallet("unstake", "--trainer")) == [False]
        assert seated(wallet("stake", "--trainer")) == [True]
        assert "Pass -y" in wallet("send", elsewhere, 1, status=1)["error"]
        assert (
            "must keep" in wallet("send", elsewhere, wallet()["balance"], "-y", status=1)["error"]
        )
        assert "does not accept" in wallet("send", network.file.market, 1, "-y", status=1)["error"]
        wallet("send", elsewhere, "1.5", "-y")

    assert "Only a running node" in wallet("stake", "--trainer", status=1)["error"]
    before = wallet("withdraw")
    assert (before["staked_wei"], seated(before)) == (stake_wei, [False])
    network.pass_time(network.reader.head().time + network.rules.unbond_s)
    after = wallet("withdraw")
    assert after["stakes"] == []
    assert after["balance_wei"] - before["balance_wei"] == pytest.approx(stake_wei, rel=1e-3)
    assert call("wallet", "--home", home, "send", elsewhere.lower(), 2, "-y").returncode == 0
    assert network.reader.balance_wei(elsewhere) == 35 * COIN // 10
    wallet("send", elsewhere, "all", "-y")
    assert wallet()["balance_wei"] < COIN // 1000
    kinds = [move["kind"] for move in call_json("ledger", "--home", home)["movements"]]
    assert kinds == ["stake", "entry fee", "stake returned"]


def test_a_running_verifier_can_stake_for_another_model(network, gpt2):
    """Exact arithmetic covers the network's model, which so has two seats, and not this one."""

    def wallet(action):
        return call_json("wallet", action, "--model", gpt2, "--home", network.folder / "verifier-1")

    assert [stake["seated"] for stake in wallet("stake")["stakes"]] == [True, True, True]
    assert [stake["seated"] for stake in wallet("unstake")["stakes"]] == [True, True, False]
    network.pass_time(network.reader.head().time + network.rules.unbond_s)
    network.wait_until(
        lambda: len(call_json("wallet", "--home", network.folder / "verifier-1")["stakes"]) == 2
    )
