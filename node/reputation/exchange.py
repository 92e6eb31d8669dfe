"""Attests to this node's own attempts, relays others' attestations, and pulls those it missed."""

import logging
import random
from contextlib import suppress
from functools import partial
from itertools import islice

import trio

from bootstrap.network_file import NetworkFile
from node.chain.interface import Chain, wait_for
from node.chain.reconcile import retry_forever
from node.common.concurrency import background_tasks
from node.net.interface import GossipVerdict, Network
from node.net.peer_id import peer_key_of
from node.peer.messenger import CHAIN_LAG_S, Messenger
from node.peer.task_inputs import TaskInputs
from node.reputation.archive import AttestationStore, UnknownAuthorError
from node.store.database import Database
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
from protocol.messages import LaterVersionError
from protocol.reputation import Reputation
from protocol.versions import AnyTask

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
    """Trades signed attestations with other peers, and keeps this node's view of reputation."""

    def __init__(
        self,
        chain: Chain,
        network: Network,
        messenger: Messenger,
        inputs: TaskInputs,
        database: Database,
        network_file: NetworkFile,
    ) -> None:
        self._chain = chain
        self._network = network
        self._messenger = messenger
        self._inputs = inputs
        self._database = database
        self._network_file = network_file
        reputation = Reputation(messenger.address, self._trusted_peers())
        reputation.advance_to(chain.state.head.time)
        self._archive = AttestationStore(database, chain.state, network_file.id, reputation)
        network.serve(SERVICE, self._serve)

    def view(self) -> Reputation:
        self._archive.reputation.advance_to(self._chain.state.head.time, self._trusted_peers())
        return self._archive.reputation

    async def run(self) -> None:
        await self._network.subscribe(self._messenger.topic(Attestation), self._validate)
        async with background_tasks(partial(retry_forever, self._pull_forever)):
            await retry_forever(self._attest_forever)

    def _trusted_peers(self) -> list[str]:
        file, addresses = self._network_file, self._chain.state.addresses
        keys = map(peer_key_of, file.bootstrap)
        return [*file.trusted, *(addresses[key] for key in keys if key in addresses)]

    async def _attest_forever(self) -> None:
        """Attest to each attempt that ends, and to those that ended while this node was down."""
        tasks, seen = self._chain.state.tasks, 0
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
            await self._chain.changed()

    async def _attest(self, task: AnyTask) -> None:
        address = self._messenger.address
        for attestation in attestations_due(task, address, 0):
            if self._archive.has(task.id, attestation.attempt, address):
                continue
            if attestation.conduct == Conduct.DELIVERED and address == task.terms.requester:
                assert task.commitment
                try:
                    spec = await self._inputs.spec(task, [], 0)
                except PeerError:
                    continue  # A guess at the work could contradict what a lost home once said.
                work = pay.training_work(spec, task.commitment.steps_done)
                *_, attestation = attestations_due(task, address, work)
            if self._archive.take(self._messenger.seal(attestation)):
                await self._messenger.publish(attestation)

    async def _validate(self, sealed: bytes) -> GossipVerdict:
        with trio.move_on_after(CHAIN_LAG_S):
            while True:
                try:
                    return (
                        GossipVerdict.ACCEPT if self._archive.take(sealed) else GossipVerdict.IGNORE
                    )
                except ChainBehindError:
                    await self._chain.changed()
                except (LaterVersionError, UnknownAuthorError, LocalError):
                    break  # No fault of the forwarder's. A pull brings what a full disk lost.
                except PeerError:
                    return GossipVerdict.REJECT
        return GossipVerdict.IGNORE

    async def _serve(self, _caller: bytes, request: bytes) -> bytes:
        return encode(self._archive.page(decode(request, AttestationQuery).after))

    async def _pull_forever(self) -> None:
        while True:
            peers = self._network.connected_peers()
            async with trio.open_nursery() as nursery:
                for peer_key in self._pick(peers):
                    nursery.start_soon(self._try_pull, peer_key)
            await trio.sleep(PULL_EVERY_S if peers else _NO_PEERS_RETRY_S)

    def _pick(self, peers: list[bytes]) -> list[bytes]:
        """Pick peers read before, who have only their news to send, and one other at random."""
        known = {cursor.peer_key for cursor in self._database.all(SyncCursor)}
        shuffled = random.sample(peers, len(peers))
        rest = sorted(shuffled[1:], key=lambda peer_key: peer_key not in known)
        return (shuffled[:1] + rest)[:PULLED_PEERS]

    async def _try_pull(self, peer_key: bytes) -> None:
        with trio.move_on_after(PULL_EVERY_S):
            try:
                await self.pull(peer_key)
            except PeerError as error:
                logger.debug("Could not pull attestations: %s", error)

    async def pull(self, peer_key: bytes) -> None:
        """Read a peer's new attestations. Cancelling loses only the page in hand."""
        cursor = self._database.get(SyncCursor, peer_key.hex())
        after = cursor.after if cursor else 0
        for _ in range(MAX_PAGES):
            page = decode(
                await self._network.request(peer_key, SERVICE, encode(AttestationQuery(after))),
                AttestationPage,
            )
            await wait_for(self._chain, partial(self._has_block, page.block))
            for sealed in page.sealed:
                with suppress(PeerError):
                    self._archive.take(sealed)
                await trio.lowlevel.checkpoint()
            if page.last != after:
                after = page.last
                self._save_cursor(SyncCursor(peer_key, after, self._chain.state.head.time))
            if not page.sealed:
                return

    def _has_block(self, block: int) -> bool:
        return self._chain.state.head.block >= block

    def _save_cursor(self, cursor: SyncCursor) -> None:
        database = self._database
        database.put(cursor.peer_key.hex(), cursor)
        stale = sorted(database.all(SyncCursor), key=lambda each: each.time)[:-MAX_CURSORS]
        database.delete(SyncCursor, [each.peer_key.hex() for each in stale])
