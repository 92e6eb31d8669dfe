import socket

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from bootstrap.listen_config import ListenConfig, listen_config_from_flags, listen_config_of
from node.cli.main import peertune
from protocol.errors import UserError
from tests.bootstrap.test_network_file import NETWORK


@pytest.mark.parametrize(
    ("host", "port", "second_node"),
    [
        ("192.0.2.7", None, "/ip4/192.0.2.7/tcp/4002"),
        ("2001:DB8::7", 5000, "/ip6/2001:db8::7/tcp/5002"),
        (None, 5000, "/ip4/127.0.0.1/tcp/5002"),
    ],
)
def test_nodes_take_the_ports_after_the_chains_and_a_used_folder_finds_them(
    host, port, second_node
):
    listen = listen_config_from_flags(host, port)
    assert listen.multiaddr(1) == second_node
    assert listen_config_of(listen.multiaddr(0) + "/p2p/12D3KooWExample") == listen
    assert listen.is_local == (host is None)


@pytest.mark.parametrize("host", ["", "0.0.0.0", "::", "224.0.0.1", "fe80::1%eth0", "box", "1.2.3"])
def test_a_host_that_others_cannot_dial_is_refused(host):
    with pytest.raises(UserError, match="IP address"):
        listen_config_from_flags(host, None)


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(UserError, match=f"port {port}: Address already in use"):
            ListenConfig("127.0.0.1", port - 1).require_free_ports(3, for_chain=False)


def refusal(folder, model, *flags):
    arguments = ["devnet", "--dir", folder, "--model", model, "--nodes", 3, *flags]
    result = CliRunner().invoke(peertune, list(map(str, arguments)), standalone_mode=False)
    assert isinstance(result.exception, UserError)
    return str(result.exception)


@pytest.mark.parametrize(
    "flags", [["--host", "192.0.2.7"], ["--port", 9], ["--no-faucet"], ["--confirmations", 2]]
)
def test_a_used_folder_keeps_what_its_peers_were_told(flags, gpt2, tmp_path):
    (tmp_path / "chain").mkdir()
    (tmp_path / "network.toml").write_text(NETWORK.to_toml())
    assert flags[0].replace("no-", "") in refusal(tmp_path, gpt2, *flags)


def test_a_used_folder_with_no_bootstrap_address_is_explained(gpt2, tmp_path):
    (tmp_path / "network.toml").write_text(replace(NETWORK, bootstrap=()).to_toml())
    assert "first bootstrap address" in refusal(tmp_path, gpt2)


def test_another_chain_has_no_faucet_to_switch(gpt2, tmp_path):
    assert "not for --rpc" in refusal(tmp_path, gpt2, "--rpc", NETWORK.rpc, "--faucet")
