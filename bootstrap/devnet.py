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

from bootstrap.deploy import deploy, deploy_v2
from bootstrap.listen_config import ListenConfig, listen_config_of
from bootstrap.network_file import NetworkFile, read_network_file
from bootstrap.ports import free_port
from bootstrap.processes import ChildProcess, ChildProcesses
from contracts.rpc import chain_errors, connect, is_loopback, take_from_faucet
from contracts.sender import Sender
from protocol.errors import LocalError, UserError
from protocol.money import COIN
from protocol.rules import Tariff
from protocol.v2.rules import RulesV2
from protocol.versions import AnyRules, version_of

START_TIMEOUT_S = 600
TREASURY_WEI = 10**6 * COIN
_DEPLOYER_WEI = 10 * COIN


@dataclass(frozen=True)
class DevnetNode:
    """A node for a devnet to start: its home, its identity and its command-line arguments."""

    home: Path
    address: str
    peer_id: str
    arguments: tuple[str, ...]
    ready_file: Path
    module: str = "node"
    exact_seats: int = 0  # Each takes a stake, which the embedded chain gives on top of its funds.


@dataclass(frozen=True)
class ChainOptions:
    """Which chain a devnet runs on, where it listens, and how its nodes are funded."""

    rpc: str | None = None  # None for the embedded chain.
    funder_key: bytes | None = None  # For a chain with no unlocked account.
    funds_wei: int = 0  # What the funder gives each node.
    embedded_flags: tuple[str, ...] = ()
    listen: ListenConfig | None = None  # None for loopback, or for wherever a used folder listened.
    faucet: bool | None = None  # Of the embedded chain. None for one on loopback only.
    confirmations: int | None = None


@dataclass(frozen=True)
class Devnet:
    """A running devnet: its network file, and the processes of its chain and nodes."""

    network: NetworkFile
    network_path: Path
    nodes: ChildProcesses
    chain: ChildProcesses  # Empty on another chain.

    def start(self, planned: Sequence[DevnetNode]) -> None:
        """Start more nodes, and wait until they are ready."""
        started = []
        for node in planned:
            node.ready_file.unlink(missing_ok=True)
            arguments = ["node", "--home", str(node.home), "--join", str(self.network_path)]
            arguments += node.arguments
            log = node.home / "node.log"
            started.append(self.nodes.start(node.home.name, node.module, arguments, log))
        deadline = time.monotonic() + START_TIMEOUT_S
        while waiting := [node.home for node in planned if not node.ready_file.exists()]:
            for child in started:
                child.require_running()
            if time.monotonic() > deadline:
                raise LocalError(f"A node did not get ready. See {waiting[0] / 'node.log'}.")
            time.sleep(0.1)

    def supervise(self, report: Callable[[str], None]) -> NoReturn:
        """Restart any process that is killed. A node that stops is reported, and the rest go on."""
        stopped: set[ChildProcess] = set()
        while stopped != set(self.nodes.all):
            time.sleep(0.5)
            for children in (self.chain, self.nodes):
                for child in set(children.all) - stopped:
                    try:
                        child.require_running()
                    except LocalError as error:
                        if child.was_killed:
                            report(f"{error} Starting it again.")
                            children.restart(child)
                        elif children is self.chain:
                            raise
                        else:
                            report(str(error))
                            stopped.add(child)
        raise LocalError("Every node has stopped.")


def fitted_rules(rules: AnyRules, verifiers: int) -> AnyRules:
    """Shrink the rules' groups to what this many verifiers can fill. Receipts show the size."""
    if isinstance(rules, RulesV2):
        return replace(rules, min_seats=min(rules.min_seats, verifiers))
    group_size = rules.group_size if verifiers >= rules.group_size else 1
    spare = min(rules.appeal_size, verifiers - group_size)
    # An odd group and an even number more, so that a final count cannot tie.
    return replace(rules, group_size=group_size, appeal_size=spare - spare % 2)


@contextmanager
def run_devnet(
    folder: Path,
    planned: Sequence[DevnetNode],
    rules: AnyRules,
    tariff: Tariff,
    options: ChainOptions,
    report: Callable[[str], None],
) -> Iterator[Devnet]:
    """Run a devnet, or resume the one in `folder`. The first node is the bootstrap peer."""
    path = folder / "network.toml"
    network = read_network_file(path) if path.exists() else None
    embedded = (folder / "chain").exists() if network else options.rpc is None
    if network is None:
        listen = options.listen or ListenConfig()
        listen.require_free_ports(len(planned), for_chain=embedded)
        faucet = options.funder_key is None
        if embedded:
            faucet = listen.is_local if options.faucet is None else options.faucet
        elif options.rpc and is_loopback(options.rpc) and not listen.is_local:
            raise UserError(
                f"Other machines cannot reach {options.rpc}. Give --rpc as they see it."
            )
    else:
        listen, faucet = listen_config_of(next(iter(network.bootstrap), "")), network.faucet
        _require_same_settings(folder, network, listen, options, embedded=embedded)

    with ChildProcesses() as chain, ChildProcesses() as nodes:
        rpc = network.rpc if network else options.rpc
        if embedded or rpc is None:
            port = urlsplit(rpc).port if rpc else listen.port or free_port()
            flags = ["--host", listen.host, "--port", str(port), *options.embedded_flags]
            rpc = _start_chain(chain, folder, [*flags, "--faucet"] if faucet else flags)
        if network is None:
            report("Deploying the contracts.")
            if embedded and not faucet:
                options = dataclasses.replace(options, funder_key=_supply_key(folder))
            network = _deploy_network(rpc, listen, planned, rules, tariff, options)
            path.write_text(network.to_toml())

        report(f"Starting {len(planned)} nodes.")
        multiaddrs = {0: network.bootstrap[0].partition("/p2p/")[0]}
        if options.listen or not listen.is_local:
            multiaddrs |= {index: listen.multiaddr(index) for index in range(1, len(planned))}
        devnet = Devnet(network, path, nodes, chain)
        devnet.start([_listening_at(multiaddrs.get(n), each) for n, each in enumerate(planned)])
        yield devnet


def _listening_at(multiaddr: str | None, node: DevnetNode) -> DevnetNode:
    listen = ("--listen", multiaddr) if multiaddr else ()
    return dataclasses.replace(node, arguments=node.arguments + listen)


def _require_same_settings(
    folder: Path,
    network: NetworkFile,
    listen: ListenConfig,
    options: ChainOptions,
    *,
    embedded: bool,
) -> None:
    """Refuse flags that contradict the network file, of which joined nodes hold copies."""
    if options.rpc and (embedded or options.rpc != network.rpc):
        raise UserError(f"{folder} holds a devnet on another chain. Pass a new --dir.")
    for flags, asked, held in (
        ("--host or --port", options.listen, listen),
        ("--faucet", options.faucet, network.faucet),
        ("--confirmations", options.confirmations, network.confirmations),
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


def funded_deployer(folder: Path, rpc: str, options: ChainOptions) -> Sender:
    """Return an account that can pay for gas on the chain of the devnet in `folder`."""
    is_embedded = (folder / "chain").exists()
    has_faucet = read_network_file(folder / "network.toml").faucet
    return _deployer(
        rpc, _supply_key(folder) if is_embedded and not has_faucet else options.funder_key
    )


def _deployer(rpc: str, funder_key: bytes | None) -> Sender:
    w3 = connect(rpc)
    deployer = Sender(w3, funder_key or secrets.token_bytes(32))
    if funder_key is None:
        with chain_errors(w3):
            if not w3.provider.make_request("eth_accounts", []).get("result"):  # type: ignore[arg-type]
                raise UserError("That chain has no unlocked account. Pass --funder-key-file.")
        take_from_faucet(w3, deployer.address, _DEPLOYER_WEI)
    return deployer


def _deploy_network(
    rpc: str,
    listen: ListenConfig,
    planned: Sequence[DevnetNode],
    rules: AnyRules,
    tariff: Tariff,
    options: ChainOptions,
) -> NetworkFile:
    w3, confirmations = connect(rpc), options.confirmations or 0
    deployer = _deployer(rpc, options.funder_key)
    if isinstance(rules, RulesV2):
        deployment = deploy_v2(deployer, rules, confirmations)
    else:
        deployment = deploy(deployer, rules, confirmations)
    if options.funder_key is not None:
        for node in planned:
            # With no faucet, the embedded chain's newcomers are funded from the first node.
            treasury_wei = TREASURY_WEI if node == planned[0] else 0
            free_wei = treasury_wei + node.exact_seats * rules.stake_wei
            extra_wei = free_wei if options.rpc is None else 0
            deployer.send(node.address, value_wei=options.funds_wei + extra_wei)
    with chain_errors(w3):
        chain_id = w3.eth.chain_id
    return NetworkFile(
        version=version_of(rules),
        rpc=rpc,
        chain_id=chain_id,
        market=deployment.market,
        deploy_block=deployment.block,
        deploy_block_hash=deployment.block_hash,
        faucet=options.funder_key is None,
        bootstrap=(f"{listen.multiaddr(0)}/p2p/{planned[0].peer_id}",),
        tariff=tariff,
        confirmations=confirmations,
    )
