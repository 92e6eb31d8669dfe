"""A whole network on one machine: a chain, the contracts, and nodes in processes of their own."""

import dataclasses
import json
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import replace

from bootstrap.deploy import deploy
from bootstrap.network_file import VERSION, NetworkFile, read_network_file
from bootstrap.ports import free_port
from bootstrap.processes import Children
from contracts.rpc import Sender, chain_errors, connect, take_from_faucet
from protocol.errors import LocalError, UserError
from protocol.money import COIN
from protocol.rules import Rules, Tariff

START_PATIENCE_S = 600
_DEPLOYER_WEI = 10 * COIN


@dataclass(frozen=True)
class Member:
    home: Path
    address: str
    peer_id: str
    arguments: tuple[str, ...]
    ready_file: Path
    module: str = "node"


@dataclass(frozen=True)
class ChainChoice:
    rpc: str | None = None  # None for the embedded chain.
    funder_key: bytes | None = None  # For a chain with no unlocked account.
    funds_wei: int = 0  # What the funder gives each node.
    embedded_flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Devnet:
    network: NetworkFile
    network_path: Path
    nodes: Children

    def start(self, members: Sequence[Member]) -> None:
        """Start more nodes, and wait until they are ready."""
        started = []
        for member in members:
            member.ready_file.unlink(missing_ok=True)
            arguments = ["node", "--home", str(member.home), "--join", str(self.network_path)]
            arguments += member.arguments
            log = member.home / "node.log"
            started.append(self.nodes.start(member.home.name, member.module, arguments, log))
        deadline = time.monotonic() + START_PATIENCE_S
        while waiting := [member.home for member in members if not member.ready_file.exists()]:
            for child in started:
                child.require_running()
            if time.monotonic() > deadline:
                raise LocalError(f"A node did not get ready. See {waiting[0] / 'node.log'}.")
            time.sleep(0.1)


def fitted_rules(rules: Rules, verifiers: int) -> Rules:
    """A network too small for whole groups gets smaller ones, and its receipts say so."""
    group_size = rules.group_size if verifiers >= rules.group_size else 1
    spare = min(rules.appeal_size, verifiers - group_size)
    # An odd group and an even number more, so that a final count cannot tie.
    return replace(rules, group_size=group_size, appeal_size=spare - spare % 2)


@contextmanager
def run_devnet(
    folder: Path,
    members: Sequence[Member],
    rules: Rules,
    tariff: Tariff,
    choice: ChainChoice,
    say: Callable[[str], None],
) -> Iterator[Devnet]:
    """The first member is the bootstrap peer. A folder that was used before resumes."""
    path = folder / "network.toml"
    network = read_network_file(path) if path.exists() else None
    embedded = (folder / "chain").exists() if network else choice.rpc is None
    if network and choice.rpc and (embedded or choice.rpc != network.rpc):
        raise UserError(f"{folder} holds a devnet on another chain. Pass a new --dir.")

    with Children() as chain, Children() as nodes:
        rpc = network.rpc if network else choice.rpc
        if embedded or rpc is None:
            rpc = _start_chain(chain, folder, rpc, choice.embedded_flags)
        if network is None:
            say("Deploying the contracts.")
            network = _create(rpc, members, rules, tariff, choice)
            path.write_text(network.to_toml())

        say(f"Starting {len(members)} nodes.")
        listen = ("--listen", network.bootstrap[0].partition("/p2p/")[0])
        first = dataclasses.replace(members[0], arguments=members[0].arguments + listen)
        devnet = Devnet(network, path, nodes)
        devnet.start([first, *members[1:]])
        yield devnet


def _start_chain(children: Children, folder: Path, url: str | None, flags: Sequence[str]) -> str:
    port = urlsplit(url).port if url else 0
    arguments = ["--dir", str(folder / "chain"), "--port", str(port), "--faucet", *flags]
    child = children.start("The chain", "bootstrap.chain", arguments, folder / "chain.log")
    assert child.process.stdout
    line = child.process.stdout.readline()
    if not line:
        child.process.wait()
        child.require_running()
    return str(json.loads(line)["url"])


def _create(
    rpc: str, members: Sequence[Member], rules: Rules, tariff: Tariff, choice: ChainChoice
) -> NetworkFile:
    w3 = connect(rpc)
    deployer = Sender(w3, choice.funder_key or secrets.token_bytes(32))
    if choice.funder_key is None:
        with chain_errors(w3):
            if not w3.provider.make_request("eth_accounts", []).get("result"):  # type: ignore[arg-type]
                raise UserError("That chain has no unlocked account. Pass --funder-key-file.")
        take_from_faucet(w3, deployer.address, _DEPLOYER_WEI)
    deployment = deploy(deployer, rules)
    if choice.funder_key is not None:
        for member in members:
            deployer.send(member.address, value_wei=choice.funds_wei)
    with chain_errors(w3):
        chain_id = w3.eth.chain_id
    return NetworkFile(
        version=VERSION,
        rpc=rpc,
        chain_id=chain_id,
        market=deployment.market,
        deploy_block=deployment.block,
        deploy_block_hash=deployment.block_hash,
        faucet=choice.funder_key is None,
        bootstrap=(f"/ip4/127.0.0.1/tcp/{free_port()}/p2p/{members[0].peer_id}",),
        tariff=tariff,
    )
