"""How word of an open task reaches trainers: by gossip, and by asking when gossip brings none."""

import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import trio

from node.chain.interface import wait_for
from node.chain.reconcile import reconcile
from node.net.interface import GossipVerdict
from node.peer.context import CHAIN_LAG_S, Peer
from protocol.errors import PeerError
from protocol.ledger import Phase, Task
from protocol.messages import Announcement, Item, Want
from protocol.task import Spec

SERVICE = "Announcement"
PULL_AFTER_S = 5.0
# Longer than a requester waits to announce again, and shorter than a bid lives.
REMIND_AFTER_S = 25.0
MAX_PULLS_AT_ONCE = 8
_PULL_TIMEOUT_S = 10.0
Listener = Callable[[Task, Spec, bytes], None]


@dataclass(frozen=True)
class _Heard:
    spec: Spec
    sealed: bytes
    at: float


class Announcements:
    def __init__(self, peer: Peer, listener: Listener | None) -> None:
        """With no `listener`, the node passes announcements on and asks for none."""
        self._peer = peer
        self._listener = listener
        self._heard: dict[bytes, _Heard] = {}  # Of open tasks only, so each has cost an escrow.
        self._pulls = trio.Semaphore(MAX_PULLS_AT_ONCE)
        peer.network.serve(SERVICE, self._hand_over)

    async def run(self) -> None:
        await self._peer.relay(Announcement, self._judge)
        await reconcile(self._peer.chain, self._wanted, self._keep_fresh)

    def _wanted(self) -> list[bytes]:
        tasks, own = self._peer.chain.state.open_tasks, self._peer.address
        self._heard = {key: heard for key, heard in self._heard.items() if key in tasks}
        hiring = (task for task in tasks.values() if task.phase == Phase.OPEN)
        return [task.id for task in hiring if self._listener and task.terms.requester != own]

    async def _judge(self, sender: str, message: Announcement, sealed: bytes) -> GossipVerdict:
        """Forward only those that a funded, open task's own requester signed."""
        tasks = self._peer.chain.state.tasks
        with trio.move_on_after(CHAIN_LAG_S):
            await wait_for(self._peer.chain, lambda: message.task in tasks)
        return self._take(sender, message, sealed)

    def _take(self, sender: str | None, message: Announcement, sealed: bytes) -> GossipVerdict:
        task = self._peer.chain.state.open_tasks.get(message.task)
        if task is None:
            return GossipVerdict.IGNORE
        if sender != task.terms.requester or message.spec.hash != task.terms.spec_hash:
            return GossipVerdict.REJECT
        self._note(task, message.spec, sealed)
        return GossipVerdict.ACCEPT

    def _note(self, task: Task, spec: Spec, sealed: bytes) -> None:
        self._heard[task.id] = _Heard(spec, sealed, trio.current_time())
        if self._listener:
            self._listener(task, spec, sealed)

    async def _keep_fresh(self, task_id: bytes) -> None:
        """The chain says that the task is hiring, whatever gossip does."""
        delay_s = PULL_AFTER_S
        while task_id not in self._heard:
            await trio.sleep(delay_s)
            delay_s = min(1.5 * delay_s, REMIND_AFTER_S)
            await self._pull(task_id)
        while heard := self._heard.get(task_id):
            await trio.sleep_until(heard.at + REMIND_AFTER_S)
            if self._heard.get(task_id) is heard:
                self._note(self._peer.chain.state.tasks[task_id], heard.spec, heard.sealed)

    async def _pull(self, task_id: bytes) -> None:
        """From a neighbour first, so that a requester is not asked by a whole network at once."""
        peer, state = self._peer, self._peer.chain.state
        neighbours = sorted(peer.network.connected_peers())
        sources = random.sample(neighbours, min(1, len(neighbours)))
        if requester := state.identities.get(state.tasks[task_id].terms.requester):
            sources.append(requester.peer_key)
        async with self._pulls:
            for source in dict.fromkeys(sources):
                if task_id in self._heard:
                    return
                with suppress(PeerError):
                    sealed = await peer.network.request(
                        source, SERVICE, task_id, timeout_s=_PULL_TIMEOUT_S
                    )
                    self._take(*peer.unseal(sealed, Announcement), sealed)

    async def _hand_over(self, _caller: bytes, task_id: bytes) -> bytes:
        if heard := self._heard.get(task_id):
            return heard.sealed
        if task_id in self._peer.chain.state.open_tasks:
            with suppress(OSError):
                return self._peer.blob_store.path(Want(task_id, Item.ANNOUNCEMENT)).read_bytes()
        raise PeerError("this peer has not heard of the task")
