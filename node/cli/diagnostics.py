"""The health checks of `doctor`, each with its fix. They change nothing, and spend nothing."""

import os
import shutil
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import StrEnum
from functools import partial

import psutil

from bootstrap.network_file import NetworkFile, read_network_file
from node.chain.follower import empty_state, reader_for
from node.chain.reader import ChainReader
from node.cli.wording import coins, counted
from node.client.http import NodeClient
from node.common.config import NodeConfig
from node.common.summaries import Json
from node.peer.exact_proof import describe_tests, proved_backend
from node.store.home import Home
from node.wallet.stakes import DUTY_GAS
from node.worker import blocking_client
from node.worker.blocking_client import BlockingWorker
from node.worker.messages import BackendTests, Device, FindDevice, ProveExact
from protocol.errors import PeertuneError, UserError
from protocol.exact import ARITHMETIC
from protocol.model import pool_id
from protocol.rules import TRAINERS

DIAL_TIMEOUT_S = 5
BLOCK_TIMEOUT_S = 30
MAX_SKEW_S = 60
_GB = 10**9
_LEAST_DISK_BYTES = _GB
_TRAINER_DISK_BYTES = 20 * _GB


class Health(StrEnum):
    """The grade of one check. Only a failure changes the exit status."""

    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"


@dataclass(frozen=True)
class HealthCheck:
    """The result of one check: what was found, and how to fix it."""

    check: str
    health: Health
    detail: str
    fix: str | None = None


def run_checks(config: NodeConfig) -> Iterator[HealthCheck]:
    """Run each check, but for those that need what an earlier one found missing."""
    home = Home(config.home)
    address = None
    try:
        address = home.existing_key().address
        yield _key(home, address)
    except UserError as error:
        yield HealthCheck("key", Health.FAILED, str(error))
    try:
        network = _network_of(config, home)
    except UserError as error:
        yield HealthCheck("network", Health.FAILED, str(error))
    else:
        node = _running_node(home)
        yield _peers(node, (*config.bootstrap, *network.bootstrap))
        if node is not None:
            yield _reachability(node)
        try:
            reader = reader_for(network)
            yield from _chain_and_clock(reader)
            if address is not None:
                yield _funds(reader, network, address, config)
        except PeertuneError as error:
            fix = f"The chain's URL is `rpc` in {config.network_file or home.network_file}."
            yield HealthCheck("chain", Health.FAILED, str(error), fix)
    yield _disk(home, config)
    with blocking_client.blocking_worker(config.device) as worker:
        try:
            device = worker.run(FindDevice(), Device)
        except PeertuneError as error:
            fix = "Check the driver with `nvidia-smi`, or pass --device cpu."
            yield HealthCheck("device", Health.FAILED, str(error), fix)
        else:
            yield _device(config, device)
            yield _exact(config, device, worker)


def _key(home: Home, address: str) -> HealthCheck:
    secrets = (path for path in (home.seed_file, home.api_token_file) if path.exists())
    if exposed := [str(path) for path in secrets if path.stat().st_mode & 0o077]:
        detail = "Other users of this machine can read a secret that spends this node's funds."
        return HealthCheck("key", Health.FAILED, detail, f"Run `chmod 600 {' '.join(exposed)}`.")
    return HealthCheck("key", Health.OK, f"The node's address is {address}.")


def _network_of(config: NodeConfig, home: Home) -> NetworkFile:
    if config.network_file is None and not os.path.exists(home.network_file):  # noqa: PTH110
        raise UserError(
            "This home has not joined a network. Run `peertune node --bootstrap MULTIADDR` once."
        )
    return read_network_file(config.network_file or home.network_file)


def _running_node(home: Home) -> Json | None:
    try:
        node: Json = NodeClient(home).get("/peers", DIAL_TIMEOUT_S)
    except PeertuneError:
        return None
    return node


def _peers(node: Json | None, bootstrap: tuple[str, ...]) -> HealthCheck:
    if node is not None and node["peers"]:
        return HealthCheck("peers", Health.OK, f"The node is running. Peers: {len(node['peers'])}.")
    others = set(bootstrap) - set(node["multiaddrs"] if node else ())
    with ThreadPoolExecutor(max(1, len(others))) as pool:
        answering = sum(pool.map(_accepts_connections, others))
    state = "No node answers in this home" if node is None else "The node has no peers"
    detail = f"{state}. Addresses to join through that answer: {answering} of {len(others)}."
    if others and not answering:
        fix = "Check that outgoing TCP is allowed, or pass a live peer's address as --bootstrap."
        return HealthCheck("peers", Health.FAILED, detail, fix)
    fix = (
        "Start `peertune node`, or read its log." if node is None else "Have another node join it."
    )
    return HealthCheck("peers", Health.WARNING, detail, fix)


def _accepts_connections(multiaddr: str) -> bool:
    try:
        _, _, host, _, port, *_ = multiaddr.split("/")
        socket.create_connection((host, int(port)), DIAL_TIMEOUT_S).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True


def _reachability(node: Json) -> HealthCheck:
    """Report what the running node's peers found when it asked them to connect to it."""
    found = partial(HealthCheck, "reachability")
    places = " and ".join(node["dialled_at"])
    if node["dialable"]:
        return found(Health.OK, f"Peers reach the node directly, at {places}.")
    if node["dialable"] is None and not node["relays"]:
        fix = "Ask again a few seconds after it has a peer."
        return found(Health.WARNING, "No peer has tried to connect to the node yet.", fix)
    failure = "No peer could connect to the node"
    if places:
        failure = f"Only some peers can connect to the node, at {places}"
    if count := len(node["relays"]):
        relays = counted(count, "relay")
        return found(
            Health.OK,
            f"{failure}. It is reached through {relays}: other peers forward its traffic.",
        )
    fix = (
        "Pass --listen /ip4/0.0.0.0/tcp/4001, and open or forward that port. "
        "Or have a peer that can be reached pass --relay, and do not pass it here."
    )
    return found(Health.FAILED, f"{failure}, and no relay forwards its traffic.", fix)


def _chain_and_clock(reader: ChainReader) -> Iterator[HealthCheck]:
    head = first = reader.head()
    # An old block means a stalled chain or a fast clock. Only the next block tells which.
    if time.time() - head.time > MAX_SKEW_S:
        deadline = time.monotonic() + BLOCK_TIMEOUT_S
        while (head := reader.head()) == first:
            if time.monotonic() > deadline:
                age_s = time.time() - head.time
                detail = f"The chain's newest block, {head.block:,}, is {age_s:,.0f} s old."
                fix = "The chain has stalled, or the server at its URL is behind. Try another."
                yield HealthCheck("chain", Health.FAILED, detail, fix)
                return
            time.sleep(0.5)
    yield HealthCheck(
        "chain", Health.OK, f"The chain answers, and its newest block is {head.block:,}."
    )
    skew_s = time.time() - head.time
    if abs(skew_s) <= MAX_SKEW_S:
        yield HealthCheck(
            "clock", Health.OK, f"This machine's clock is within {MAX_SKEW_S} s of the chain's."
        )
    else:
        side = "ahead of" if skew_s > 0 else "behind"
        detail = (
            f"This machine's clock is {abs(skew_s):,.0f} s {side} the chain's, by which "
            "deadlines are judged."
        )
        yield HealthCheck("clock", Health.WARNING, detail, "Run `timedatectl set-ntp true`.")


def _funds(
    reader: ChainReader, network: NetworkFile, address: str, config: NodeConfig
) -> HealthCheck:
    state, rules = empty_state(network), reader.contracts.rules
    for log in reader.logs(network.first_block, reader.head().block):
        state.apply_log(log)
    staked = set(state.stakes(address))
    staked -= {pool_id(pool, ARITHMETIC) for pool in staked}  # A node needs no exact seat.
    pools = max(1, len(config.models)) if config.verifier else 0
    stakes = (config.trainer and TRAINERS not in staked) + max(0, pools - len(staked - {TRAINERS}))
    entry_wei = rules.entry_wei if config.trainer and address not in state.entered else 0
    needed_wei = stakes * rules.stake_wei + entry_wei + 2 * DUTY_GAS * reader.gas_price_wei()
    balance_wei = reader.balance_wei(address)
    detail = f"The balance is {coins(balance_wei)}."
    if balance_wei >= needed_wei:
        return HealthCheck("funds", Health.OK, detail)
    if network.faucet and not balance_wei:
        return HealthCheck(
            "funds",
            Health.OK,
            f"{detail} This test network gives a node free coins when it starts.",
        )
    detail += f" Its roles need {coins(needed_wei)}, for deposits and transaction fees."
    return HealthCheck("funds", Health.FAILED, detail, f"Send funds to {address}.")


def _disk(home: Home, config: NodeConfig) -> HealthCheck:
    nearest = next(path for path in (home.path, *home.path.parents) if os.path.exists(path))  # noqa: PTH110
    free_bytes = shutil.disk_usage(nearest).free
    detail = f"{free_bytes / _GB:,.1f} GB are free for {home.path}."
    fix = "Free some space, or move the home. Finished jobs stay in its jobs/ until deleted."
    if free_bytes < _LEAST_DISK_BYTES:
        return HealthCheck("disk", Health.FAILED, detail, fix)
    if config.trainer and free_bytes < _TRAINER_DISK_BYTES:
        return HealthCheck(
            "disk", Health.WARNING, f"{detail} The node will not bid on long tasks.", fix
        )
    return HealthCheck("disk", Health.OK, detail)


def _device(config: NodeConfig, device: Device) -> HealthCheck:
    memory_bytes = device.memory_bytes or psutil.virtual_memory().total
    detail = f"Workers run on {device.name}, with {memory_bytes / _GB:,.1f} GB of memory."
    if config.device == "auto" and device.memory_bytes is None and shutil.which("nvidia-smi"):
        fix = "Check the driver with `nvidia-smi`, and that torch is a CUDA build."
        return HealthCheck("device", Health.WARNING, f"{detail} torch finds no GPU.", fix)
    return HealthCheck("device", Health.OK, detail)


def _exact(config: NodeConfig, device: Device, worker: BlockingWorker) -> HealthCheck:
    """Report the start-up test. It only ever warns, as a node without it still works in float32."""
    try:
        tests = worker.run(ProveExact(), BackendTests).tests
        detail = describe_tests(tests)
    except PeertuneError as error:  # A faulty kernel can end the process.
        tests, detail = (), f"{describe_tests(())} {error}"
    if not config.exact:
        return HealthCheck("exact", Health.OK, f"{detail} With --no-exact it takes no exact task.")
    if tests and not any(test.fault for test in tests):
        return HealthCheck("exact", Health.OK, detail)
    fix = "Check that torch and the other packages are the versions in requirements.lock"
    if device.memory_bytes is not None:
        fix += ", and the driver with `nvidia-smi`, or pass --device cpu"
    if os.environ.get("PEERTUNE_EXACT_BACKEND"):
        fix = "Unset PEERTUNE_EXACT_BACKEND, so that every back end is tried"
    if proved_backend(tests):
        fix = f"The results are the same, but may come more slowly. {fix}."
    else:
        fix = f"It still takes float32 and bfloat16 tasks. {fix}. Then start the node again."
    return HealthCheck("exact", Health.WARNING, detail, fix)
