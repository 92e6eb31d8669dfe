"""Puts a node together from its parts, and runs it until it is cancelled."""

import json
import logging
import os
import shutil
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import trio

from bootstrap.network_file import NetworkFile
from node.api.metrics import MetricsRoute
from node.api.openai.job_manager import JobManager
from node.api.openai.routes import OpenAiRoutes
from node.api.routes import NodeRoutes
from node.api.server import choose_api_port, remember_api_port, start_api
from node.chain.follower import ChainFollower, ReorganisedError, open_chain
from node.chain.reconcile import RETRY_S, retry_forever
from node.common.concurrency import background_tasks, in_thread
from node.common.config import NodeConfig
from node.common.files import write_atomically
from node.net.host import open_network
from node.peer.model_cache import ModelCache
from node.runtime.cleanup import clean_home
from node.runtime.joining import (
    dial_first_peers,
    find_network,
    fund_and_register,
    listen_addresses,
    remember_network,
    remember_port,
    save_known_peers,
)
from node.runtime.services import NodeParts, RoleClasses, Services
from node.store.database import Database
from node.store.home import Home
from node.wallet.account import Wallet
from node.wallet.seats import Seats
from node.worker.client import WorkerProcess
from node.worker.messages import Device, FindDevice
from protocol.errors import LocalError, UserError
from protocol.identity import Keys
from protocol.v1.risks import VERSION_1_WARNING

_FIRST_PEER_TIMEOUT_S = 30
_LEAVE_TIMEOUT_S = 10
logger = logging.getLogger(__name__)


@dataclass
class _RestartState:
    """What outlives the roles when a reorg makes them start again."""

    seats: Seats | None = None
    is_resuming: bool = False


async def run_node(config: NodeConfig, keys: Keys, classes: RoleClasses) -> None:
    home = Home(config.home)
    with home.locked(), closing(Database(home.database_file)) as database:
        home.runtime_file.unlink(missing_ok=True)
        clean_home(home, database)
        choose_api_port(config.api_port, database)  # A taken port is refused before any staking.
        gpu = await _find_gpu(config, classes, home)
        model_cache = await in_thread(lambda: ModelCache(config, gpu))
        kept = _RestartState()
        try:
            while True:
                try:
                    return await _join_and_run(
                        config, keys, classes, home, database, model_cache, kept
                    )
                except ReorganisedError as error:
                    # Every role can resume from the chain and the home, and none can step back.
                    logger.warning("%s Starting again from what the chain now says.", error)
                    kept.is_resuming = True
        finally:
            if kept.is_resuming and config.verifier:
                logger.warning("This node may still hold seats. `wallet unstake` gives them up.")


async def _open_chain(found: NetworkFile, keys: Keys, database: Database) -> ChainFollower:
    """Connect to the chain. A new home reports a wrong endpoint; one with duties waits for it."""
    has_warned = False
    while True:
        try:
            return await open_chain(found, keys, database)
        except LocalError as error:
            if not database.sync_points():
                raise
            if not has_warned:
                logger.warning("%s Waiting for it.", error)
            has_warned = True
        await trio.sleep(RETRY_S)


async def _join_and_run(
    config: NodeConfig,
    keys: Keys,
    classes: RoleClasses,
    home: Home,
    database: Database,
    model_cache: ModelCache,
    kept: _RestartState,
) -> None:
    async with (
        open_network(
            keys.peer_seed, listen_addresses(config, database), relay=config.relay
        ) as network,
        background_tasks() as nursery,
    ):
        remember_port(network, database)
        found = await find_network(config, home, network)
        chain = await _open_chain(found, keys, database)
        remember_network(home, found, network)
        if found.version == 1:
            logger.warning("%s", VERSION_1_WARNING)
        nursery.start_soon(chain.follow)
        parts = NodeParts(keys, found, network, chain, home, database)
        has_peer = trio.Event()

        async def dial() -> None:
            await dial_first_peers(network, found, keys)
            has_peer.set()

        nursery.start_soon(dial)
        nursery.start_soon(save_known_peers, network, database, has_peer)
        await retry_forever(chain.wait_for_sent)
        await retry_forever(lambda: fund_and_register(chain, found, keys))
        await _run_roles(
            parts, config, classes, model_cache, has_peer, kept, lambda: chain.is_reorganised
        )


async def _run_roles(
    parts: NodeParts,
    config: NodeConfig,
    classes: RoleClasses,
    model_cache: ModelCache,
    has_peer: trio.Event,
    kept: _RestartState,
    will_resume: Callable[[], bool],
) -> None:
    async with background_tasks() as nursery:

        def worker() -> WorkerProcess:
            log = parts.home.worker_log
            process = WorkerProcess(classes.worker_module, config.device, config.threads, log)
            nursery.start_soon(process.supervise)
            return process

        services = Services(parts, config, classes, model_cache, worker)
        requester, roles, seats = services.requester, services.roles, services.seats
        if kept.seats is not None:
            seats.resume_from(kept.seats)
        kept.seats = seats
        nursery.start_soon(services.run)
        wallet = Wallet(parts.chain, parts.database, parts.keys.address, seats)
        routes = NodeRoutes(
            keys=parts.keys,
            network_file=parts.network_file,
            network=parts.network,
            chain=parts.chain,
            home=parts.home,
            requester=requester,
            wallet=wallet,
            view=services.attestations.view,
            roles=list(roles),
        )
        job_manager = JobManager(
            requester, parts.chain, parts.home, parts.database, config.api_caps
        )
        nursery.start_soon(job_manager.run)
        others = (
            OpenAiRoutes(job_manager),
            MetricsRoute(
                parts.keys.address, parts.network, parts.chain, parts.home, parts.database
            ),
        )
        port = choose_api_port(config.api_port, parts.database)
        api_url = await start_api(routes, parts.home, nursery, *others, port=port)
        remember_api_port(api_url, parts.database)

        async def take_seats() -> None:
            try:
                await seats.take()
            except UserError:  # Short of funds. The node serves as it can while it waits for more.
                nursery.start_soon(retry_forever, seats.take)

        kept.is_resuming = False
        try:
            with trio.move_on_after(_FIRST_PEER_TIMEOUT_S):
                await has_peer.wait()
            if not has_peer.is_set():
                logger.warning("No bootstrap peer has answered yet. Still trying.")
            await retry_forever(take_seats)
            running = {"pid": os.getpid(), "api_url": api_url}
            write_atomically(parts.home.runtime_file, json.dumps(running).encode())
            logger.info(
                "Ready as %s, with the address %s.", " and ".join(roles), parts.keys.address
            )
            addresses = " or ".join(parts.network.addresses())
            logger.info("Those who can reach it can join with --bootstrap %s", addresses)
            await retry_forever(seats.maintain_forever)
        finally:
            parts.home.runtime_file.unlink(missing_ok=True)
            if not will_resume():
                for role in roles.values():
                    for warning in role.shutdown_warnings():
                        logger.warning("%s", warning)
                await seats.leave(_LEAVE_TIMEOUT_S)


async def _find_gpu(config: NodeConfig, classes: RoleClasses, home: Home) -> Device | None:
    """Try the GPU before anything is staked or bid on it. With no driver, start no worker."""
    has_driver = Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi")
    may_work_on_one = config.device == "auto" and has_driver and (config.trainer or config.verifier)
    if not (may_work_on_one or config.device.startswith("cuda")):
        return None
    worker = WorkerProcess(classes.worker_module, config.device, 1, home.worker_log)
    async with background_tasks(worker.supervise):
        device = await worker.run(FindDevice(), Device)
    if not device.memory_bytes:
        return None
    if device.count < config.local_devices:
        wanted = config.local_devices
        raise UserError(f"Training is to use {wanted} GPUs here, but torch finds {device.count}.")
    if not device.folds_exactly:
        logger.warning("The optimiser's bits differ on %s, so it runs on the CPU.", device.name)
    return device
