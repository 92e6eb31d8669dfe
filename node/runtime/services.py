"""A node's roles and the chores around them, on whatever network, chain and workers it is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import trio

from node.chain.keeper import Keeper
from node.chain.reconcile import retry_forever
from node.common.config import NodeConfig
from node.peer.announcements import Announcements
from node.peer.context import Peer
from node.peer.model_cache import ModelCache
from node.reputation.exchange import AttestationExchange
from node.roles.requester.job_runner import Requester
from node.roles.trainer import Trainer
from node.roles.verifier import Verifier
from node.wallet.seats import Seats
from node.worker.messages import Worker


class Role(Protocol):
    async def run(self) -> None: ...

    def shutdown_warnings(self) -> list[str]:
        """What the operator should know if the node stops now."""


@dataclass(frozen=True)
class RoleClasses:
    """The classes that play the roles, and the module that a worker runs."""

    requester: type[Requester] = Requester
    trainer: type[Trainer] = Trainer
    verifier: type[Verifier] = Verifier
    seats: type[Seats] = Seats
    worker_module: str = "node.worker"


class Services:
    def __init__(
        self,
        peer: Peer,
        config: NodeConfig,
        classes: RoleClasses,
        model_cache: ModelCache,
        worker: Callable[[], Worker],
    ) -> None:
        """Each role gets a `worker` of its own, so that a long training never makes a vote late."""
        self._peer = peer
        self.attestations = AttestationExchange(peer)
        self.requester = classes.requester(peer, worker(), self.attestations.view)
        self.roles: dict[str, Role] = {"requester": self.requester}
        trainer = None
        if config.trainer:
            trainer = classes.trainer(
                peer, worker(), model_cache, config.trainer_limits, config.devices
            )
            self.roles["trainer"] = trainer
        if config.verifier:
            self.roles["verifier"] = classes.verifier(peer, worker(), model_cache)
        self.seats = classes.seats(
            peer, model_cache, trainer=config.trainer, verifier=config.verifier
        )
        self._announcements = Announcements(peer, trainer.hear if trainer else None)

    async def run(self) -> None:
        """Everything but taking and leaving the operator's seats."""
        peer = self._peer
        async with trio.open_nursery() as nursery:
            nursery.start_soon(Keeper(peer.chain, peer.address).run)
            nursery.start_soon(retry_forever, peer.blob_store.sweep_forever)
            for role in self.roles.values():
                nursery.start_soon(role.run)
            nursery.start_soon(self.attestations.run)
            nursery.start_soon(self._announcements.run)
            nursery.start_soon(self.seats.join_on_demand)
            await peer.relay_pool_requests(lambda request: self.seats.ask(request.model))
