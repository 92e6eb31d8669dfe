"""A node's settings come from flags, variables and a file, in that order."""

import re

import click
import pytest

from bootstrap.processes import ChildProcesses
from node.cli.node import node
from node.cli.node_options import read_config
from protocol.errors import UserError
from protocol.money import COIN
from tests.chains import ROOT


@pytest.fixture
def config_for(tmp_path):
    def config_for(text, *flags):
        if text is not None:
            (tmp_path / "config.toml").write_text(text)
        context = node.make_context("node", ["--home", str(tmp_path), *map(str, flags)])
        return read_config(context, context.params)

    return config_for


def test_a_flag_beats_a_variable_which_beats_the_file(config_for, monkeypatch):
    text = "threads = 1\napi_port = 1\ndevice = 'cpu'\ntrainer = true\nverifier = true\nprice = 0.5"
    for name, value in {
        "THREADS": "2",
        "API_PORT": "2",
        "VERIFIER": "0",
        "MODEL": "a/b c/d",
    }.items():
        monkeypatch.setenv(f"PEERTUNE_{name}", value)
    config = config_for(text, "--threads", 3, "--no-trainer")
    assert (config.threads, config.api_port, config.device) == (3, 2, "cpu")
    assert (config.trainer, config.verifier, config.models) == (False, False, ("a/b", "c/d"))
    assert config.trainer_limits.price_wei == COIN // 2


def test_the_manuals_example_gives_what_its_flags_would(config_for):
    text = re.search(r"```toml\n(.*?)```", (ROOT / "docs/operating.md").read_text(), re.DOTALL)[1]
    flags = "--listen /ip4/0.0.0.0/tcp/4001 --trainer --verifier --api-port 7070 --log-format json"
    flags += " --model HuggingFaceTB/SmolLM2-135M-Instruct"
    flags += " --bootstrap /ip4/192.0.2.7/tcp/4001/p2p/12D3Koo…"
    assert config_for(None, *flags.split()) == config_for(text) != config_for("")


def test_paths_are_relative_to_the_file(config_for, tmp_path):
    (tmp_path / "local").mkdir()
    config = config_for("join = 'net.toml'\nmodel = ['local', 'some/name']")
    assert config.network_file == tmp_path / "net.toml"
    assert config.models == (str(tmp_path / "local"), "some/name")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("traner = true", "Did you mean trainer"),
        ("trainer = 'yes'", "trainer: expected true or false"),
        ("device = 'gpu'", "device: expected auto"),
        ("max_model_gb = nan", "not a finite number"),
        ("home = 'elsewhere'", "not a setting"),
        ("version = 2", "has version 2"),
        ("threads = ", "not a usable TOML file"),
    ],
)
def test_a_bad_setting_is_named(config_for, text, cause):
    with pytest.raises(UserError, match=f"config.toml.*{cause}"):
        config_for(text)


def test_a_bad_flag_is_not_blamed_on_the_file_and_a_bad_file_does_not_hide_the_help(config_for):
    with pytest.raises(click.BadParameter, match="0 is not in the range"):
        config_for("threads = 1", "--threads", 0)
    with pytest.raises(click.exceptions.Exit):
        config_for("threads = ", "--help")


def test_a_named_file_must_exist_and_a_typed_price_needs_a_trainer(config_for, tmp_path):
    with pytest.raises(UserError, match="Cannot read"):
        config_for(None, "--config", tmp_path / "absent.toml")
    with pytest.raises(click.UsageError, match="go with --trainer"):
        config_for(None, "--price", 1)


def test_a_devnets_nodes_do_not_inherit_the_operators_settings(tmp_path, monkeypatch):
    (tmp_path / "shown.py").write_text("import os; print(*os.environ)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PEERTUNE_TRAINER", "1")
    with ChildProcesses() as children:
        names = children.start("it", "shown", [], tmp_path / "log").process.stdout.read().split()
    assert b"PYTHONPATH" in names and b"PEERTUNE_TRAINER" not in names


def test_devices_are_a_trainers(config_for):
    assert config_for("devices = 3", "--trainer").local_devices == 3
    assert config_for("devices = 3", "--verifier").local_devices == 1
    with pytest.raises(click.UsageError, match="--devices goes with --trainer"):
        config_for(None, "--devices", 2)


def test_torchrun_gives_the_team_its_size_and_needs_the_models_named(config_for, monkeypatch):
    launch = {"RANK": 0, "WORLD_SIZE": 4, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 2}
    launch |= {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_USE_AGENT_STORE": True}
    for name, value in launch.items():
        monkeypatch.setenv(name, str(value))
    enough = ["--trainer", "--model", "a/b"]

    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    with pytest.raises(click.UsageError, match="interface of a private network"):
        config_for(None, *enough)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    config = config_for(None, *enough)
    assert (config.devices, config.local_devices) == (4, 2)
    for flags in (enough[:1], enough[1:], [*enough, "--any-model"], [*enough, "--devices", 2]):
        with pytest.raises(click.UsageError, match="Under torchrun"):
            config_for(None, *flags)
