"""`doctor` finds each fault, and says what fixes it."""

import json
import socket
import time
from itertools import count
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from bootstrap.deploy import deploy
from bootstrap.network_file import NetworkFile
from contracts.rpc import connect, take_from_faucet
from contracts.sender import Sender
from node.cli import diagnostics
from node.cli.main import peertune
from node.store.home import Home
from node.worker import blocking_client, dispatch
from node.worker.messages import BackendTest
from protocol.errors import LocalError
from protocol.ledger import Head
from protocol.money import COIN
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF
from tests.chains import embedded_chain
from tests.node.results.samples import in_process


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    with embedded_chain(tmp_path_factory.mktemp("chain"), "--faucet") as url:
        w3 = connect(url)
        sender = Sender(w3, b"\x01" * 32)
        take_from_faucet(w3, sender.address, 100 * COIN)
        at = deploy(sender, DEVNET_RULES)
        yield NetworkFile(
            1, url, w3.eth.chain_id, at.market, at.block, at.block_hash, False, (), DEVNET_TARIFF
        )


@pytest.fixture
def home(tmp_path, deployed, monkeypatch):
    monkeypatch.setattr(blocking_client, "blocking_worker", in_process)
    home = Home(tmp_path / "home")
    home.seed()
    home.network_file.write_text(deployed.to_toml())
    return home


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def examined(path, *flags):
    arguments = ["doctor", "--home", str(path), "--json", *flags]
    result = CliRunner().invoke(peertune, arguments, standalone_mode=False, catch_exceptions=False)
    found = json.loads(result.stdout)
    checks = {each["check"]: each for each in found["checks"]}
    assert found["healthy"] == (result.return_value == 0) == (not failed(checks))
    return checks


def failed(checks):
    return {name for name, each in checks.items() if each["health"] == "failed"}


def test_funds_must_cover_the_roles_of_the_config(home, deployed):
    address = home.key().address
    assert examined(home.path)["funds"]["fix"] == f"Send funds to {address}."
    take_from_faucet(connect(deployed.rpc), address, DEVNET_RULES.stake_wei + COIN // 2)
    checks = examined(home.path, "--verifier")
    assert list(checks) == ["key", "peers", "chain", "clock", "funds", "disk", "device", "exact"]
    assert not failed(checks)
    (home.path / "config.toml").write_text("trainer = true")  # It also owes the entry fee.
    assert failed(examined(home.path)) == {"funds"}


def test_a_mistyped_home_is_not_created(home):
    assert failed(examined(home.path / "typo")) == {"key", "network"}
    assert not (home.path / "typo").exists()


def test_an_exposed_key_a_dead_chain_dead_peers_and_a_full_disk(
    home, deployed, closed_port, monkeypatch
):
    peer = f"/ip4/127.0.0.1/tcp/{closed_port}/p2p/x"
    dead = replace(deployed, rpc=f"http://127.0.0.1:{closed_port}", bootstrap=(peer,))
    home.network_file.write_text(dead.to_toml())
    home.seed_file.chmod(0o644)
    monkeypatch.setattr(diagnostics.shutil, "disk_usage", lambda _: SimpleNamespace(free=10**8))
    checks = examined(home.path)
    assert failed(checks) == {"key", "peers", "chain", "disk"}
    assert checks["key"]["fix"] == f"Run `chmod 600 {home.seed_file}`."

    with socket.create_server(("127.0.0.1", 0)) as server:
        live = f"/ip4/127.0.0.1/tcp/{server.getsockname()[1]}/p2p/x"
        assert "answer: 1 of 2" in examined(home.path, "--bootstrap", live)["peers"]["detail"]


def test_a_missing_gpu(home, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    found = examined(home.path, "--device", "cuda")["device"]
    assert found["health"] == "failed" and "no CUDA device" in found["detail"]


@pytest.mark.parametrize(
    ("age_s", "blocks_come", "expected"),
    [
        (0, False, [("ok", "block"), ("ok", "within")]),
        (-600, True, [("ok", "block"), ("warning", "behind")]),
        (600, True, [("ok", "block"), ("warning", "ahead of")]),
        (600, False, [("failed", "s old")]),
    ],
)
def test_a_wrong_clock_is_told_from_a_stalled_chain(age_s, blocks_come, expected, monkeypatch):
    monkeypatch.setattr(diagnostics, "BLOCK_TIMEOUT_S", -1)
    numbers, mined_at = count(1, blocks_come), int(time.time()) - age_s
    reader = SimpleNamespace(head=lambda: Head(next(numbers), mined_at))
    for finding, (health, words) in zip(
        diagnostics._chain_and_clock(reader), expected, strict=True
    ):
        assert finding.health == health and words in finding.detail


@pytest.mark.parametrize(
    ("dialable", "places", "relays", "health", "words"),
    [
        (True, ["/ip4/192.0.2.7/tcp/1"], [], "ok", "directly, at /ip4/192.0.2.7/tcp/1"),
        (None, [], [], "warning", "yet"),
        (False, [], ["a", "b"], "ok", "could connect to the node. It is reached through 2 relays"),
        (False, ["/ip4/10.0.0.1/tcp/1"], [], "failed", "Only some peers"),
        (False, [], [], "failed", "no relay"),
    ],
)
def test_reachability_is_what_peers_found(dialable, places, relays, health, words):
    found = diagnostics._reachability(
        {"dialable": dialable, "dialled_at": places, "relays": relays}
    )
    assert found.health == health and words in found.detail


@pytest.mark.parametrize(
    ("faults", "flags", "health", "words"),
    [
        ([None], [], "ok", 'is proved on the back end "first"'),
        (["it is wrong", None], [], "warning", '"second". "first" is not used: it is wrong.'),
        (["it is wrong", "it is slow"], [], "warning", "not proved, so this node does no exact"),
        (["it is wrong"], ["--no-exact"], "ok", "With --no-exact it takes no exact task"),
    ],
)
def test_exact_arithmetic_is_reported_for_each_back_end(
    home, monkeypatch, faults, flags, health, words
):
    tests = tuple(map(BackendTest, ("first", "second"), faults))
    monkeypatch.setattr(dispatch, "backend_tests", lambda *_: tests)
    found = examined(home.path, *flags)["exact"]

    assert found["health"] == health and words in found["detail"]
    assert (found["fix"] is not None) == (health == "warning")


def test_a_crash_in_the_exact_test_is_no_fault_of_the_device(home, monkeypatch):
    def crash(*_):
        raise LocalError("The worker crashed.")

    monkeypatch.setattr(dispatch, "backend_tests", crash)
    checks = examined(home.path)

    assert (checks["device"]["health"], checks["exact"]["health"]) == ("ok", "warning")
    assert "no exact work. The worker crashed." in checks["exact"]["detail"]
