"""A node and its chain on a small file system of their own, which really fills up."""

import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from bootstrap.deploy import deploy
from bootstrap.network_file import NetworkFile
from bootstrap.ports import free_port
from contracts.rpc import connect, take_from_faucet
from contracts.sender import Sender
from node.chain.follower import reader_for
from protocol.money import COIN
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF
from tests.chains import chain_command, wait_until
from tests.protocol.samples import keys_of

pytestmark = pytest.mark.full
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


class Disk:
    def __init__(self, pid, path):
        self.path = path
        self.from_outside = Path(f"/proc/{pid}/root{path}")
        self._enter = ["nsenter", "--target", pid, "--user", "--mount", "--preserve-credentials"]

    @contextmanager
    def running(self, *command):
        """It ends by `kill -9`."""
        with subprocess.Popen(
            list(map(str, [*self._enter, *command])), text=True, **PIPES
        ) as child:
            try:
                yield child
            finally:
                child.kill()

    @contextmanager
    def full(self):
        with suppress(OSError), (self.from_outside / "filler").open("wb", buffering=0) as file:
            for _ in range(10_000):
                file.write(bytes(4096))
        yield
        (self.from_outside / "filler").unlink()


@pytest.fixture
def disk(tmp_path):
    (path := tmp_path / "disk").mkdir()
    script = f"mount -t tmpfs -o size=16m none {path} && echo ready && exec cat"
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script]
    with subprocess.Popen(command, **PIPES) as holder:
        if not holder.stdout.readline():
            pytest.skip("this user may not make mount namespaces")
        yield Disk(holder.pid, path)


def deployed(url):
    w3 = connect(url)
    deployer = Sender(w3, b"\x01" * 32)
    take_from_faucet(w3, deployer.address, COIN)
    at = deploy(deployer, DEVNET_RULES)
    where = (url, w3.eth.chain_id, at.market, at.block, at.block_hash)
    return NetworkFile(1, *where, True, (), DEVNET_TARIFF)


def register_a_stranger(network):
    reader, stranger = reader_for(network), keys_of("stranger")
    take_from_faucet(reader.w3, stranger.address, COIN)
    call = reader.contracts.register(stranger.identity(network.id))
    return Sender(reader.w3, stranger.chain_secret).send(call.to, call.data)["blockNumber"]


def says(process, words):
    return any(words in line for line in process.stderr)


def test_a_node_outlasts_a_full_disk_a_kill_on_one_and_a_chain_that_is_down(disk, tmp_path):
    peertune, home = Path(sys.executable).with_name("peertune"), ["--home", disk.path / "home"]
    node = [peertune, "node", "--join", tmp_path / "network.toml", "--trainer", *home]
    chain = chain_command(tmp_path / "chain", "--faucet", "--port", free_port())

    def ask(command):
        with disk.running(peertune, command, "--json", *home) as asking:
            return json.loads(asking.stdout.read())

    with ExitStack() as stack:
        first_chain = stack.enter_context(disk.running(*chain))
        network = deployed(json.loads(first_chain.stdout.readline())["url"])
        (tmp_path / "network.toml").write_text(network.to_toml())
        first_node = stack.enter_context(disk.running(*node))
        assert says(first_node, "Ready as")
        before = ask("wallet")

        with disk.full():
            block = register_a_stranger(network)
            assert says(first_node, "disk is full")
            assert ask("status")["block"] < block
        wait_until(lambda: ask("status")["block"] >= block)

        with disk.full():
            for process in (first_node, first_chain):
                process.kill()
                process.wait()
        second_node = stack.enter_context(disk.running(*node))
        assert says(second_node, "Waiting for it")
        stack.enter_context(disk.running(*chain))
        assert says(second_node, "Ready as")
        assert ask("wallet") == before


def test_the_chain_stops_on_a_full_disk_and_has_every_block_that_it_showed(disk):
    chain = chain_command(disk.path / "chain", "--faucet", "--port", free_port())
    with disk.running(*chain) as first:
        network = deployed(json.loads(first.stdout.readline())["url"])
        reader, number = reader_for(network), register_a_stranger(network)
        shown = reader.block(number), list(reader.logs(0, number))
        with disk.full():
            assert says(first, "disk is full")
            assert first.wait() == 1

    with disk.running(*chain) as second:
        second.stdout.readline()
        assert (reader.block(number), list(reader.logs(0, number))) == shown
        take_from_faucet(reader.w3, "0x" + "12" * 20, 5)
        assert reader.balance_wei("0x" + "12" * 20) == 5
