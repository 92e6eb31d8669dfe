"""A `Network` whose messages are lost, late, repeated and reordered, by seed."""

import logging
from collections import Counter
from dataclasses import dataclass

import trio

from node.net.interface import GossipVerdict, RefusedError, UnreachableError
from protocol.codec import decode
from protocol.errors import LocalError, PeerError
from protocol.hashing import content_hash
from protocol.messages import Want

_FETCH_TIMEOUT_S = 10
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LinkFaults:
    """The chances of a message's loss, repetition and delay."""

    loss: float = 0.0  # Of each request, each reply and each copy of a gossiped message.
    repeats: float = 0.0
    late: float = 0.0
    most_delay_s: float = 0.05
    most_late_s: float = 8.0


class Links:
    """The links between every two machines. Gossip goes straight to each, with no mesh."""

    def __init__(self, world, link_faults, nursery):
        self.networks = {}  # By peer key.
        self.counts = Counter()
        self.sent, self.sent_bytes = Counter(), Counter()
        self._world = world
        self._link_faults = link_faults
        self._chance = world.chance("links")
        self._nursery = nursery
        self._latest_arrived = Counter()

    def joins(self, one, other):
        is_up = not one.process.is_dead and not other.process.is_dead
        return is_up and one.process.machine.side == other.process.machine.side

    def carry(self, source, peer_key, what, data, receive):
        """Have the peer, whichever process it runs in by then, `receive` it any number of times."""
        link_faults, chance = self._link_faults, self._chance
        self.counts["messages"] += 1
        serial = self.counts["messages"]

        async def travel(delay_s):
            await trio.sleep(delay_s)
            target = self.networks.get(peer_key)
            if target is None or target.process.is_dead:
                return
            origin, machine = source.process.machine, target.process.machine
            if origin.side == machine.side:
                self.counts["reordered"] += serial < self._latest_arrived[origin.name, peer_key]
                self._latest_arrived[origin.name, peer_key] = serial
                mark = content_hash(data).hex()[:8]
                self._world.note(machine.name, f"gets {what} {mark} from {origin.name}")
                target.process.start(receive, target)

        if chance.random() < link_faults.loss:
            self.counts["lost"] += 1
            return
        is_repeated = chance.random() < link_faults.repeats
        self.counts["repeated"] += is_repeated
        for _ in range(1 + is_repeated):
            is_late = chance.random() < link_faults.late
            self.counts["late"] += is_late
            most_s = link_faults.most_late_s if is_late else link_faults.most_delay_s
            self._nursery.start_soon(travel, chance.uniform(0, most_s))


class SimulatedNetwork:
    """One process's `Network`."""

    def __init__(self, process):
        self.process = process
        self._links = process.machine.world.links
        self._key = process.machine.keys.peer_key
        self._topics, self._services = {}, {}
        self._provider = None
        self._links.networks[self._key] = self

    def addresses(self):
        return []

    def connected_peers(self):
        others = self._links.networks.items()
        return [key for key, x in others if x is not self and self._links.joins(self, x)]

    async def subscribe(self, topic, handler):
        self._topics[topic] = handler
        await trio.lowlevel.checkpoint()

    async def publish(self, topic, data):
        what = topic.rpartition("/")[2]

        async def receive(target):
            try:
                if (
                    topic in target._topics
                    and await target._topics[topic](data) is GossipVerdict.REJECT
                ):
                    logger.error("A peer's valid %s was rejected.", what)
            except Exception:
                logger.exception("The handler of %s failed.", what)

        with self._sending(f"gossip {what}", data):
            for key in self.connected_peers():
                self._links.carry(self, key, what, data, receive)
        await trio.lowlevel.checkpoint()

    def serve(self, service, handler):
        self._services[service] = handler

    async def request(self, peer, service, data, *, timeout_s=20):
        async def answer(target):
            if service not in target._services:
                raise PeerError(f"the peer does not serve {service}")
            return await target._services[service](self._key, data)

        return await self._round_trip(peer, service, data, answer, timeout_s)

    def serve_blobs(self, provider):
        self._provider = provider

    async def fetch(self, peer, name, destination, *, max_bytes, expected_hash=None):
        async def answer(target):
            if target._provider is None:
                raise PeerError("the peer serves no blobs")
            return (await target._provider(self._key, name)).read_bytes()

        what = f"fetch {decode(name, Want).item}"
        data = await self._round_trip(peer, what, name, answer, _FETCH_TIMEOUT_S)
        if len(data) > max_bytes or expected_hash not in (None, content_hash(data)):
            raise PeerError("the blob is not the one that was asked for")
        try:
            destination.parent.mkdir(parents=True, exist_ok=True)
            partial = destination.with_name(f"{destination.name}.part")
            partial.write_bytes(data)
            partial.replace(destination)
        except OSError as error:
            raise LocalError(f"Cannot write {destination.name}: {error.strerror}.") from error

    async def _round_trip(self, peer, what, data, answer, timeout_s):
        replies, replied = [], trio.Event()

        async def receive(target):
            try:
                reply = await answer(target)
            except PeerError as error:
                reply = RefusedError(str(error))
            except Exception:
                logger.exception("Serving %s failed.", what)
                reply = RefusedError("the peer had an internal error")

            async def take(_caller):
                replies.append(reply)
                replied.set()

            body = reply if isinstance(reply, bytes) else b""
            kind = f"{'reply to' if isinstance(reply, bytes) else 'refusal of'} {what}"
            with target._sending(kind, body):
                self._links.carry(target, self._key, kind, body, take)

        await trio.lowlevel.checkpoint()
        if peer not in self.connected_peers():
            raise UnreachableError("the peer cannot be dialled")
        with self._sending(what, data):
            self._links.carry(self, peer, what, data, receive)
        with trio.move_on_after(timeout_s):
            await replied.wait()
        if not replies:
            raise UnreachableError(f"the peer did not answer {what} in {timeout_s:g} s")
        if isinstance(replies[0], RefusedError):
            raise replies[0]
        return replies[0]

    def _sending(self, what, data):
        self._links.sent[what] += 1
        self._links.sent_bytes[what] += len(data)
        return self.process.effect("message", what)
