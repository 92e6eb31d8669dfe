"""An operator's own node on the network: restarts, seats and stakes."""

import json

import httpx
import pytest
import tomli_w

from node.models.resolve import resolve_model
from protocol.ledger import Phase
from tests.chains import wait_until
from tests.driver import call_json
from tests.end_to_end.network import TIMEOUT_S, run, run_json, started, status_when_ready

pytestmark = pytest.mark.full


def test_a_killed_trainer_comes_back_on_its_port_and_finishes(network, tmp_path):
    node = ["node", "--home", tmp_path, "--trainer", "--model", network.model]
    with started(*node, "--bootstrap", network.file.bootstrap[0]) as first:
        before = status_when_ready(tmp_path)
        job = network.submit("--steps", 300, "--allow-trainer", before["address"])
        network.task_when(job, lambda task: task.phase == Phase.TRAINING)
        wait_until(lambda: list(tmp_path.glob("blobs/*/log-0/steps-1")), TIMEOUT_S)
        first.kill()
    with started(*node):
        job = network.outcome(job)
        after = status_when_ready(tmp_path)

    assert after["multiaddrs"] == before["multiaddrs"]
    assert (job["verdict"], job["trainer"], job["attempts"]) == ("accepted", after["address"], [])


def test_a_verifier_that_stops_leaves_the_draw_and_can_get_its_stake_back(network, gpt2, tmp_path):
    def seats():
        return network.state().pool(resolve_model(str(gpt2)).pin.id)

    flags = ["--verifier", "--model", gpt2, "--bootstrap", network.file.bootstrap[0]]
    with started("node", "--home", tmp_path, *flags):
        address = status_when_ready(tmp_path)["address"]
        assert seats() == {address}
    network.wait_until(lambda: not seats())

    network.pass_time(network.reader.head().time + network.rules.unbond_s)
    with started("node", "--home", tmp_path):
        network.wait_until(lambda: not network.state().stakes(address))
        movements = call_json("ledger", "--home", tmp_path)["movements"]

    stake_wei = network.rules.stake_wei
    assert [move["amount_wei"] for move in movements] == [-stake_wei, stake_wei]


def test_a_node_runs_from_its_config_and_a_locked_key_and_can_be_watched(
    network, gpt2, tmp_path, monkeypatch
):
    home, log = tmp_path / "home", tmp_path / "log"
    (tmp_path / "phrase").write_text("open sesame\n")
    address = call_json("wallet", "address", "--home", home)
    run_json("key", "passphrase", "--from-file", tmp_path / "phrase", "--home", home)
    settings = {"bootstrap": network.file.bootstrap, "verifier": True, "model": str(gpt2)}
    (home / "config.toml").write_text(tomli_w.dumps(settings))
    assert "has a passphrase" in run("node", "--home", home).stderr

    monkeypatch.setenv("PEERTUNE_PASSPHRASE_FILE", str(tmp_path / "phrase"))
    monkeypatch.setenv("PEERTUNE_LOG_FORMAT", "json")
    with log.open("w") as errors, started("node", "--home", home, stderr=errors):
        status = status_when_ready(home)
        metrics = httpx.get(f"{status['api_url']}/metrics", trust_env=False).text
        examined, peers = (run_json(command, "--home", home) for command in ("doctor", "peers"))

    assert (status["address"], status["roles"]) == (address["address"], ["requester", "verifier"])
    assert "\npeertune_seats 1.0\n" in metrics and "\npeertune_chain_up 1.0\n" in metrics
    health = {each["check"]: each["health"] for each in examined["checks"]}
    assert {health[name] for name in ("key", "peers", "reachability", "chain", "funds")} == {"ok"}
    assert network.ask("status")["address"] in {peer["address"] for peer in peers["peers"]}
    entries = [json.loads(line) for line in log.read_text().splitlines()]
    assert any(entry["message"].startswith("Ready as") for entry in entries)
