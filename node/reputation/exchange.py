"""Attests to this node's own attempts, relays others' attestations, and pulls those it missed."""

import logging
import random
from contextlib import suppress
from functools import partial
from itertools import islice

import trio

from node.chain.interface import wait_for
from node.chain.reconcile import retry_forever
from node.common.concurrency import background_tasks
from node.net.interface import GossipVerdict
from node.net.peer_id import peer_key_of
from node.peer.context import CHAIN_LAG_S, Peer
from node.reputation.archive import AttestationStore, UnknownAuthorError
from protocol import pay
from protocol.attestations import (
    Attestation,
    AttestationPage,
    AttestationQuery,
    ChainBehindError,
    Conduct,
    attestations_due,
)
from protocol.codec import Count, PeerKey, TaggedRecord, decode, encode
from protocol.errors import LocalError, PeerError
from protocol.ledger import Task
from protocol.reputation import Reputation

SERVICE = "Attestations"
PULL_EVERY_S = 60
PULLED_PEERS = 3
MAX_PAGES = 256  # From one peer in one round: more than a full archive.
MAX_CURSORS = 64
_NO_PEERS_RETRY_S = 1
logger = logging.getLogger(__name__)


class SyncCursor(TaggedRecord, frozen=True):
    """How far this node has read in a peer's archive."""

    TAG = "Bookmark"

    peer_key: PeerKey
    after: Count
    time: Count


class AttestationExchange:
    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        reputation = Reputation(peer.address, self._anchors())
        reputation.advance_to(peer.chain.state.head.time)
        self._archive = AttestationStore(
            peer.database, peer.chain.state, peer.network_file.id, reputation
        )
        peer.network.serve(SERVICE, self._hand_over)

    def view(self) -> Reputation:
        self._archive.reputation.advance_to(self._peer.chain.state.head.time, self._anchors())
        return self._archive.reputation

    async def run(self) -> None:
        await self._peer.network.subscribe(self._peer.topic(Attestation), self._judge)
        async with background_tasks(partial(retry_forever, self._keep_pulling)):
            await retry_forever(self._keep_attesting)

    def _anchors(self) -> list[str]:
        file, addresses = self._peer.network_file, self._peer.chain.state.addresses
        keys = map(peer_key_of, file.bootstrap)
        return [*file.trusted, *(addresses[key] for key in keys if key in addresses)]

    async def _keep_attesting(self) -> None:
        """Starts from the first task, so what ended while this node was down is attested too."""
        tasks, seen = self._peer.chain.state.tasks, 0
        watched: list[bytes] = []
        while True:
            if len(tasks) > seen:
                watched += islice(tasks, seen, None)
                seen = len(tasks)
            current = [tasks[task_id] for task_id in watched]
            watched = [task.id for task in current if task.outcome is None]
            for task in current:
                if task.attempts or task.outcome:
                    await self._attest(task)
                    await trio.lowlevel.checkpoint()
            await self._peer.chain.changed()

    async def _attest(self, task: Task) -> None:
        peer = self._peer
        for attestation in attestations_due(task, peer.address, 0):
            if self._archive.has(task.id, attestation.attempt, peer.address):
                continue
            if attestation.conduct == Conduct.DELIVERED and peer.address == task.terms.requester:
                assert task.commitment
                try:
                    spec = await peer.spec_of(task, [], 0)
                except PeerError:
                    continue  # A guess at the work could contradict what a lost home once said.
                work = pay.training_work(spec, task.commitment.steps_done)
                *_, attestation = attestations_due(task, peer.address, work)
            if self._archive.take(peer.seal(attestation)):
                await peer.gossip(attestation)

    async def _judge(self, sealed: bytes) -> GossipVerdict:
        with trio.move_on_after(CHAIN_LAG_S):
            while True:
                try:
                    return (
                        GossipVerdict.ACCEPT if self._archive.take(sealed) else GossipVerdict.IGNORE
                    )
                except ChainBehindError:
                    await self._peer.chain.changed()
                except (UnknownAuthorError, LocalError):  # A pull brings what a full disk lost.
                    break
                except PeerError:
                    return GossipVerdict.REJECT
        return GossipVerdict.IGNORE

    async def _hand_over(self, _caller: bytes, request: bytes) -> bytes:
        return encode(self._archive.page(decode(request, AttestationQuery).after))

    async def _keep_pulling(self) -> None:
        while True:
            peers = self._peer.network.connected_peers()
            async with trio.open_nursery() as nursery:
                for peer_key in self._pick(peers):
                    nursery.start_soon(self._pull_quietly, peer_key)
            await trio.sleep(PULL_EVERY_S if peers else _NO_PEERS_RETRY_S)

    def _pick(self, peers: list[bytes]) -> list[bytes]:
        """Mostly those read before, who have only their news to send, and one other by lot."""
        known = {bookmark.peer_key for bookmark in self._peer.database.all(SyncCursor)}
        shuffled = random.sample(peers, len(peers))
        rest = sorted(shuffled[1:], key=lambda peer_key: peer_key not in known)
        return (shuffled[:1] + rest)[:PULLED_PEERS]

    async def _pull_quietly(self, peer_key: bytes) -> None:
        with trio.move_on_after(PULL_EVERY_S):
            try:
                await self.pull(peer_key)
            except PeerError as error:
                logger.debug("Could not pull attestations: %s", error)

    async def pull(self, peer_key: bytes) -> None:
        """Cancelling loses at most the page in hand, which the next pull asks for again."""
        peer = self._peer
        bookmark = peer.database.get(SyncCursor, peer_key.hex())
        after = bookmark.after if bookmark else 0
        for _ in range(MAX_PAGES):
            page = decode(
                await peer.network.request(peer_key, SERVICE, encode(AttestationQuery(after))),
                AttestationPage,
            )
            await wait_for(peer.chain, partial(self._has_block, page.block))
            for sealed in page.sealed:
                with suppress(PeerError):
                    self._archive.take(sealed)
                await trio.lowlevel.checkpoint()
            if page.last != after:
                after = page.last
                self._mark(SyncCursor(peer_key, after, peer.chain.state.head.time))
            if not page.sealed:
                return

    def _has_block(self, block: int) -> bool:
        return self._peer.chain.state.head.block >= block

    def _mark(self, bookmark: SyncCursor) -> None:
        database = self._peer.database
        database.put(bookmark.peer_key.hex(), bookmark)
        stale = sorted(database.all(SyncCursor), key=lambda each: each.time)[:-MAX_CURSORS]
        database.delete(SyncCursor, [each.peer_key.hex() for each in stale])
