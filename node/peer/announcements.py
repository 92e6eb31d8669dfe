"""How an open task's announcement reaches trainers: by gossip, or else by asking for it."""

import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import trio

from node.chain.interface import Chain, wait_for
from node.chain.reconcile import reconcile
from node.common.backoff import Backoff
from node.net.interface import GossipVerdict, Network, RefusedError
from node.peer.blob_store import BlobStore
from node.peer.messenger import CHAIN_LAG_S, Messenger
from protocol.errors import PeerError
from protocol.ledger import Phase
from protocol.messages import ANNOUNCEMENT_KINDS, Announcement, Item, Want, announcement_kind
from protocol.task import Spec
from protocol.versions import AnyTask

PULL_AFTER_S = 5.0
# Longer than a requester waits to announce again, and shorter than a bid lives.
REMIND_AFTER_S = 25.0
MAX_PULLS_AT_ONCE = 8
_PULL_TIMEOUT_S = 10.0
Listener = Callable[[AnyTask, Spec, bytes], None]


@dataclass(frozen=True)
class _Received:
    spec: Spec
    sealed: bytes
    at: float


class Announcements:
    """Forwards the announcements of open tasks, and gives them to this node's trainer."""

    def __init__(
        self,
        chain: Chain,
        network: Network,
        messenger: Messenger,
        blob_store: BlobStore,
        listener: Listener | None,
    ) -> None:
        """With no `listener`, the node passes announcements on and asks for none."""
        self._chain = chain
        self._network = network
        self._messenger = messenger
        self._blob_store = blob_store
        self._listener = listener
        self._received: dict[
            bytes, _Received
        ] = {}  # Of open tasks only, so each has cost an escrow.
        self._pulls = trio.Semaphore(MAX_PULLS_AT_ONCE)
        for kind in ANNOUNCEMENT_KINDS:
            self._network.serve(kind.TAG, partial(self._serve, kind))

    async def run(self) -> None:
        for kind in ANNOUNCEMENT_KINDS:
            await self._messenger.subscribe(kind, self._validate)
        await reconcile(self._chain, self._wanted, self._track)

    def _wanted(self) -> list[bytes]:
        tasks, own = self._chain.state.open_tasks, self._messenger.address
        self._received = {key: received for key, received in self._received.items() if key in tasks}
        open_tasks = (task for task in tasks.values() if task.phase == Phase.OPEN)
        return [task.id for task in open_tasks if self._listener and task.terms.requester != own]

    async def _validate(self, sender: str, message: Announcement, sealed: bytes) -> GossipVerdict:
        """Forward only those that a funded, open task's own requester signed."""
        tasks = self._chain.state.tasks
        with trio.move_on_after(CHAIN_LAG_S):
            await wait_for(self._chain, lambda: message.task in tasks)
        return self._accept(sender, message, sealed)

    def _accept(self, sender: str | None, message: Announcement, sealed: bytes) -> GossipVerdict:
        task = self._chain.state.open_tasks.get(message.task)
        if task is None:
            return GossipVerdict.IGNORE
        if sender != task.terms.requester or message.spec.hash != task.terms.spec_hash:
            return GossipVerdict.REJECT
        self._record(task, message.spec, sealed)
        return GossipVerdict.ACCEPT

    def _record(self, task: AnyTask, spec: Spec, sealed: bytes) -> None:
        self._received[task.id] = _Received(spec, sealed, trio.current_time())
        if self._listener:
            self._listener(task, spec, sealed)

    async def _track(self, task_id: bytes) -> None:
        """Get an open task's announcement, and remind the trainer of it, whatever gossip does."""
        backoff = Backoff(PULL_AFTER_S, REMIND_AFTER_S, factor=1.5)
        while task_id not in self._received:
            await backoff.sleep()
            await self._pull(task_id)
        while received := self._received.get(task_id):
            await trio.sleep_until(received.at + REMIND_AFTER_S)
            if self._received.get(task_id) is received:
                self._record(self._chain.state.tasks[task_id], received.spec, received.sealed)

    async def _pull(self, task_id: bytes) -> None:
        """Ask a neighbour first, so that a requester is not asked by a whole network at once."""
        state = self._chain.state
        neighbours = sorted(self._network.connected_peers())
        sources = random.sample(neighbours, min(1, len(neighbours)))
        if requester := state.identities.get(state.tasks[task_id].terms.requester):
            sources.append(requester.peer_key)
        async with self._pulls:
            for source in dict.fromkeys(sources):
                if task_id in self._received:
                    return
                with suppress(PeerError):
                    await self._pull_from(source, task_id)

    async def _pull_from(self, source: bytes, task_id: bytes) -> None:
        """Ask for each kind in turn, since the chain does not say which one a task has."""
        for kind in ANNOUNCEMENT_KINDS:
            with suppress(RefusedError):
                sealed = await self._network.request(
                    source, kind.TAG, task_id, timeout_s=_PULL_TIMEOUT_S
                )
                self._accept(*self._messenger.unseal(sealed, kind), sealed)
                return

    async def _serve(self, kind: type[Announcement], _caller: bytes, task_id: bytes) -> bytes:
        sealed = self._held(task_id)
        if announcement_kind(sealed) is not kind:
            raise PeerError("the task has another kind of announcement")
        return sealed

    def _held(self, task_id: bytes) -> bytes:
        if received := self._received.get(task_id):
            return received.sealed
        if task_id in self._chain.state.open_tasks:
            with suppress(OSError):
                return self._blob_store.path(Want(task_id, Item.ANNOUNCEMENT)).read_bytes()
        raise PeerError("this peer has not heard of the task")
