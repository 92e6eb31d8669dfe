"""Starting a network: a chain, the contracts, and its first nodes, in processes of their own."""

import dataclasses
import json
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

from msgspec.structs import replace

from bootstrap.deploy import deploy
from bootstrap.listen_config import ListenConfig, listen_config_of
from bootstrap.network_file import VERSION, NetworkFile, read_network_file
from bootstrap.ports import free_port
from bootstrap.processes import ChildProcess, ChildProcesses
from contracts.rpc import chain_errors, connect, is_loopback, take_from_faucet
from contracts.sender import Sender
from protocol.errors import LocalError, UserError
from protocol.money import COIN
from protocol.rules import Rules, Tariff

START_TIMEOUT_S = 600
TREASURY_WEI = 10**6 * COIN
_DEPLOYER_WEI = 10 * COIN


@dataclass(frozen=True)
class DevnetNode:
    home: Path
    address: str
    peer_id: str
    arguments: tuple[str, ...]
    ready_file: Path
    module: str = "node"


@dataclass(frozen=True)
class ChainOptions:
    rpc: str | None = None  # None for the embedded chain.
    funder_key: bytes | None = None  # For a chain with no unlocked account.
    funds_wei: int = 0  # What the funder gives each node.
    embedded_flags: tuple[str, ...] = ()
    listen: ListenConfig | None = None  # None for loopback, or for wherever a used folder listened.
    faucet: bool | None = None  # Of the embedded chain. None for one on loopback only.
    confirmations: int | None = None


@dataclass(frozen=True)
class Devnet:
    network: NetworkFile
    network_path: Path
    nodes: ChildProcesses
    chain: ChildProcesses  # Empty on another chain.

    def start(self, members: Sequence[DevnetNode]) -> None:
        """Start more nodes, and wait until they are ready."""
        started = []
        for member in members:
            member.ready_file.unlink(missing_ok=True)
            arguments = ["node", "--home", str(member.home), "--join", str(self.network_path)]
            arguments += member.arguments
            log = member.home / "node.log"
            started.append(self.nodes.start(member.home.name, member.module, arguments, log))
        deadline = time.monotonic() + START_TIMEOUT_S
        while waiting := [member.home for member in members if not member.ready_file.exists()]:
            for child in started:
                child.require_running()
            if time.monotonic() > deadline:
                raise LocalError(f"A node did not get ready. See {waiting[0] / 'node.log'}.")
            time.sleep(0.1)

    def supervise(self, say: Callable[[str], None]) -> NoReturn:
        """Start again whatever is killed. A node that stops is reported, and the rest carry on."""
        stopped: set[ChildProcess] = set()
        while stopped != set(self.nodes.all):
            time.sleep(0.5)
            for children in (self.chain, self.nodes):
                for child in set(children.all) - stopped:
                    try:
                        child.require_running()
                    except LocalError as error:
                        if child.was_killed:
                            say(f"{error} Starting it again.")
                            children.restart(child)
                        elif children is self.chain:
                            raise
                        else:
                            say(str(error))
                            stopped.add(child)
        raise LocalError("Every node has stopped.")


def fitted_rules(rules: Rules, verifiers: int) -> Rules:
    """A network too small for whole groups gets smaller ones, and its receipts say so."""
    group_size = rules.group_size if verifiers >= rules.group_size else 1
    spare = min(rules.appeal_size, verifiers - group_size)
    # An odd group and an even number more, so that a final count cannot tie.
    return replace(rules, group_size=group_size, appeal_size=spare - spare % 2)


@contextmanager
def run_devnet(
    folder: Path,
    members: Sequence[DevnetNode],
    rules: Rules,
    tariff: Tariff,
    choice: ChainOptions,
    say: Callable[[str], None],
) -> Iterator[Devnet]:
    """The first member is the bootstrap peer. A folder that was used before resumes."""
    path = folder / "network.toml"
    network = read_network_file(path) if path.exists() else None
    embedded = (folder / "chain").exists() if network else choice.rpc is None
    if network is None:
        listen = choice.listen or ListenConfig()
        listen.require_free_ports(len(members), for_chain=embedded)
        faucet = choice.funder_key is None
        if embedded:
            faucet = listen.is_local if choice.faucet is None else choice.faucet
        elif choice.rpc and is_loopback(choice.rpc) and not listen.is_local:
            raise UserError(f"Other machines cannot reach {choice.rpc}. Give --rpc as they see it.")
    else:
        listen, faucet = listen_config_of(next(iter(network.bootstrap), "")), network.faucet
        _require_the_same(folder, network, listen, choice, embedded=embedded)

    with ChildProcesses() as chain, ChildProcesses() as nodes:
        rpc = network.rpc if network else choice.rpc
        if embedded or rpc is None:
            port = urlsplit(rpc).port if rpc else listen.port or free_port()
            flags = ["--host", listen.host, "--port", str(port), *choice.embedded_flags]
            rpc = _start_chain(chain, folder, [*flags, "--faucet"] if faucet else flags)
        if network is None:
            say("Deploying the contracts.")
            if embedded and not faucet:
                choice = dataclasses.replace(choice, funder_key=_supply_key(folder))
            network = _create(rpc, listen, members, rules, tariff, choice)
            path.write_text(network.to_toml())

        say(f"Starting {len(members)} nodes.")
        locations = {0: network.bootstrap[0].partition("/p2p/")[0]}
        if choice.listen or not listen.is_local:
            locations |= {index: listen.multiaddr(index) for index in range(1, len(members))}
        devnet = Devnet(network, path, nodes, chain)
        devnet.start([_at(locations.get(index), each) for index, each in enumerate(members)])
        yield devnet


def _at(location: str | None, member: DevnetNode) -> DevnetNode:
    listen = ("--listen", location) if location else ()
    return dataclasses.replace(member, arguments=member.arguments + listen)


def _require_the_same(
    folder: Path,
    network: NetworkFile,
    listen: ListenConfig,
    choice: ChainOptions,
    *,
    embedded: bool,
) -> None:
    """Nodes that have joined hold a copy of the network file, so its facts cannot change."""
    if choice.rpc and (embedded or choice.rpc != network.rpc):
        raise UserError(f"{folder} holds a devnet on another chain. Pass a new --dir.")
    for flags, asked, held in (
        ("--host or --port", choice.listen, listen),
        ("--faucet", choice.faucet, network.faucet),
        ("--confirmations", choice.confirmations, network.confirmations),
    ):
        if asked not in (None, held):
            raise UserError(
                f"The network in {folder} was started with another {flags}. Leave that out to "
                "resume it, or pass a new --dir."
            )


def _start_chain(children: ChildProcesses, folder: Path, flags: Sequence[str]) -> str:
    arguments = ["--dir", str(folder / "chain"), *flags]
    child = children.start("The chain", "bootstrap.chain", arguments, folder / "chain.log")
    assert child.process.stdout
    line = child.process.stdout.readline()
    if not line:
        child.process.wait()
        child.require_running()
    return str(json.loads(line)["url"])


def _supply_key(folder: Path) -> bytes:
    from bootstrap.chain.folder import read_faucet_key  # Importing py-evm takes a second.

    return read_faucet_key(folder / "chain").to_bytes()


def _create(
    rpc: str,
    listen: ListenConfig,
    members: Sequence[DevnetNode],
    rules: Rules,
    tariff: Tariff,
    choice: ChainOptions,
) -> NetworkFile:
    w3, confirmations = connect(rpc), choice.confirmations or 0
    deployer = Sender(w3, choice.funder_key or secrets.token_bytes(32))
    if choice.funder_key is None:
        with chain_errors(w3):
            if not w3.provider.make_request("eth_accounts", []).get("result"):  # type: ignore[arg-type]
                raise UserError("That chain has no unlocked account. Pass --funder-key-file.")
        take_from_faucet(w3, deployer.address, _DEPLOYER_WEI)
    deployment = deploy(deployer, rules, confirmations)
    if choice.funder_key is not None:
        for member in members:
            # With no faucet, the embedded chain's newcomers are funded from the first node.
            is_treasurer = choice.rpc is None and member == members[0]
            deployer.send(member.address, value_wei=choice.funds_wei + is_treasurer * TREASURY_WEI)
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
        bootstrap=(f"{listen.multiaddr(0)}/p2p/{members[0].peer_id}",),
        tariff=tariff,
        confirmations=confirmations,
    )
