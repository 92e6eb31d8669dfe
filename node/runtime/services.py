"""Builds a node's roles and background services, on any network, chain and workers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, cast

import trio

from bootstrap.network_file import NetworkFile
from node.chain.interface import Chain, ChainV1, ChainV2
from node.chain.keeper import Keeper
from node.chain.reconcile import retry_forever
from node.common.config import NodeConfig
from node.jobs.store import JobStore
from node.net.interface import GossipVerdict, Network
from node.peer.announcements import Announcements
from node.peer.blob_store import BlobStore
from node.peer.exact_proof import ExactProof
from node.peer.messenger import Messenger
from node.peer.model_cache import ModelCache
from node.peer.task_inputs import TaskInputs
from node.reputation.exchange import AttestationExchange
from node.roles.requester.job_runner import Requester
from node.roles.trainer import Trainer
from node.roles.v1.trainer import TrainerV1
from node.roles.v1.verifier import Verifier
from node.roles.v2.evidence import AuditTools
from node.roles.v2.trainer import TrainerV2
from node.roles.v2.verifier import VerifierV2
from node.store.database import Database
from node.store.home import Home
from node.wallet.seats import Seats
from node.worker.messages import Worker
from protocol.identity import Keys
from protocol.messages import PoolRequest


class NodeParts:
    """What a node has once it has joined. Only `runtime` holds it all: each role gets its share."""

    def __init__(
        self,
        keys: Keys,
        network_file: NetworkFile,
        network: Network,
        chain: Chain,
        home: Home,
        database: Database,
    ) -> None:
        self.keys = keys
        self.network_file = network_file
        self.network = network
        self.chain = chain
        self.home = home
        self.database = database
        self.messenger = Messenger(keys, network_file.id, network, chain.state)
        self.blob_store = BlobStore(home.blobs, chain, network, keys.address)


class Role(Protocol):
    """A requester, a trainer or a verifier."""

    async def run(self) -> None: ...

    def shutdown_warnings(self) -> list[str]:
        """What the operator should know if the node stops now."""


@dataclass(frozen=True)
class RoleClasses:
    """The classes of the roles, and the module that a worker runs. Tests put in their own."""

    requester: type[Requester] = Requester
    trainer: type[TrainerV1] = TrainerV1
    verifier: type[Verifier] = Verifier
    seats: type[Seats] = Seats
    worker_module: str = "node.worker"
    trainer_v2: type[TrainerV2] = TrainerV2
    verifier_v2: type[VerifierV2] = VerifierV2


class Services:
    """A node's roles, and the services that run beside them."""

    def __init__(
        self,
        parts: NodeParts,
        config: NodeConfig,
        classes: RoleClasses,
        model_cache: ModelCache,
        new_worker: Callable[[], Worker],
    ) -> None:
        """Build the roles, each with its own worker, so that training never makes a vote late."""
        self._parts = parts
        chain, network, database = parts.chain, parts.network, parts.database
        messenger, blob_store, tariff = parts.messenger, parts.blob_store, parts.network_file.tariff
        inputs = TaskInputs(chain, messenger, blob_store)
        self.attestations = AttestationExchange(
            chain, network, messenger, inputs, database, parts.network_file
        )
        self.requester = classes.requester(
            keys=parts.keys,
            network_file=parts.network_file,
            chain=chain,
            messenger=messenger,
            blob_store=blob_store,
            home=parts.home,
            jobs=JobStore(database),
            worker=new_worker(),
            reputation=self.attestations.view,
        )
        self.roles: dict[str, Role] = {"requester": self.requester}
        workers = {role: new_worker() for role in ("trainer", "verifier") if getattr(config, role)}
        # One test speaks for both roles. It leaves that worker started, and its kernels compiled.
        tested = workers.get("verifier") or workers.get("trainer")
        self._exact_proof = ExactProof(tested) if tested and config.exact else None
        on_announcement, is_version_2 = None, parts.network_file.version == 2
        if config.trainer:
            kind: type[Trainer[Any, Any]] = classes.trainer_v2 if is_version_2 else classes.trainer
            self.roles["trainer"] = trainer = kind(
                chain=chain,
                messenger=messenger,
                blob_store=blob_store,
                worker=workers["trainer"],
                model_cache=model_cache,
                tariff=tariff,
                limits=config.trainer_limits,
                devices=config.devices,
                exact_proof=self._exact_proof,
            )
            on_announcement = trainer.on_announcement
        if config.verifier and is_version_2:
            tools = AuditTools(
                cast(ChainV2, chain), messenger, blob_store, workers["verifier"], tariff
            )
            self.roles["verifier"] = classes.verifier_v2(tools, database, model_cache)
        elif config.verifier:
            self.roles["verifier"] = classes.verifier(
                chain=cast(ChainV1, chain),
                messenger=messenger,
                blob_store=blob_store,
                database=database,
                worker=workers["verifier"],
                model_cache=model_cache,
                tariff=tariff,
            )
        self.seats = classes.seats(
            chain,
            database,
            messenger.address,
            model_cache,
            tariff,
            trainer=config.trainer,
            verifier=config.verifier,
            exact_proof=self._exact_proof,
        )
        self._announcements = Announcements(chain, network, messenger, blob_store, on_announcement)

    async def run(self) -> None:
        """Run everything but the taking and leaving of the operator's seats."""
        parts = self._parts
        async with trio.open_nursery() as nursery:
            if self._exact_proof is not None:  # First, or it could queue behind hours of training.
                nursery.start_soon(self._exact_proof.backend)
            nursery.start_soon(Keeper(parts.chain, parts.keys.address).run)
            nursery.start_soon(retry_forever, parts.blob_store.sweep_forever)
            for role in self.roles.values():
                nursery.start_soon(role.run)
            nursery.start_soon(self.attestations.run)
            nursery.start_soon(self._announcements.run)
            nursery.start_soon(self.seats.join_on_demand)
            await parts.messenger.subscribe(PoolRequest, self._on_pool_request)

    async def _on_pool_request(
        self, _sender: str, request: PoolRequest, _sealed: bytes
    ) -> GossipVerdict:
        self.seats.on_pool_request(request.model)
        return GossipVerdict.ACCEPT
