"""Finding peers through the DHT, reaching them directly or by a relay, and staying connected."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import trio
from libp2p.abc import IHost
from libp2p.kad_dht.kad_dht import DHTMode
from libp2p.kad_dht.peer_routing import PeerRouting
from libp2p.kad_dht.routing_table import RoutingTable
from libp2p.network.exceptions import SwarmException
from libp2p.peer.id import ID
from libp2p.peer.peerinfo import PeerInfo
from multiaddr import Multiaddr

from node.common.backoff import Backoff
from node.net import circuit
from node.net.addresses import id_of, parse_peer_address, relays_of
from node.net.interface import UnreachableError
from node.net.libp2p_patches import PatchedDHT

logger = logging.getLogger(__name__)

WANTED_PEERS = 24
MAINTENANCE_INTERVAL_S = 1
MAX_REDIAL_WAIT_S = 30
MAX_LOOKUP_WAIT_S = 120
JOIN_LOOKUP_TIMEOUT_S = 5
LOOKUP_TIMEOUT_S = 30
DIRECT_HEAD_START_S = 1.5
RELAY_STAGGER_S = 3
MAX_RELAYS_TRIED = 6
_RECORD_POLL_S = 0.1
_ADDRESS_TTL_S = 7200


class _Schedule:
    """Times at which to try something: at once, and then after each delay of a backoff."""

    def __init__(self, factor: float, max_delay_s: float) -> None:
        self._backoff = Backoff(factor * MAINTENANCE_INTERVAL_S, max_delay_s, factor)
        self._due = 0.0

    def claim_if_due(self) -> bool:
        if trio.current_time() < self._due:
            return False
        self._due = trio.current_time() + self._backoff.next_delay_s()
        return True


class _DialableTable(RoutingTable):
    """A routing table without the peers behind relays, which are no help in lookups."""

    async def add_peer(self, peer_obj: PeerInfo | ID, **options: Any) -> bool:
        peer = peer_obj.peer_id if isinstance(peer_obj, PeerInfo) else peer_obj
        if relays_of(self.host.get_peerstore(), peer):
            self.remove_peer(peer)
            return False
        return await super().add_peer(peer_obj, **options)


class _DialableRouting(PeerRouting):
    async def _query_peer_for_closest(self, peer: ID, target_key: bytes) -> list[ID]:
        """Skip a peer behind NAT, whose silently dropped dial would hold up the whole lookup."""
        is_connected = circuit.open_connections(self.host, peer)
        if not is_connected and relays_of(self.host.get_peerstore(), peer):
            self.routing_table.remove_peer(peer)
            return []
        return await super()._query_peer_for_closest(peer, target_key)


class Discovery:
    """The part of a node that finds peers, dials them, and redials those that it loses."""

    def __init__(self, host: IHost) -> None:
        self.always_redial: set[ID] = set()  # However many other peers there are.
        self._host = host
        # By default a bucket admits two peers of a subnet, which would hide most of a LAN.
        self._dht = PatchedDHT(host, DHTMode.SERVER, max_peers_per_subnet=0)
        self._dht.routing_table = _DialableTable(host.get_id(), host, max_peers_per_subnet=0)
        self._dht.peer_routing = _DialableRouting(host, self._dht.routing_table)
        self._circuit_locks: WeakValueDictionary[tuple[ID, ID], trio.Lock] = WeakValueDictionary()
        self._bootstrap: dict[ID, list[Multiaddr]] = {}
        self._redials: dict[ID, _Schedule] = {}
        self._lookups = _lookup_schedule()

    async def join(self, multiaddrs: list[str]) -> list[bytes]:
        parsed = [parse_peer_address(text) for text in multiaddrs]
        # The first node may find its own address in the network file.
        others = [(key, address) for key, address in parsed if id_of(key) != self._host.get_id()]
        if not others:
            return []
        for key, address in others:
            addresses = self._bootstrap.setdefault(id_of(key), [])
            if address not in addresses:
                addresses.append(address)
        keys = list(dict.fromkeys(key for key, _ in others))
        async with trio.open_nursery() as nursery:
            for key in keys:
                nursery.start_soon(self._dial, id_of(key))
        answered = [key for key in keys if id_of(key) in self._host.get_connected_peers()]
        if not answered:
            raise UnreachableError(
                f"No bootstrap peer answered at {', '.join(multiaddrs)}. "
                "Check the address, and that the peer is running."
            )
        await self._look_up(self._host.get_id(), JOIN_LOOKUP_TIMEOUT_S)
        self._lookups = _lookup_schedule()
        return answered

    async def connect(self, peer: ID) -> None:
        """Make sure of a connection, asking the DHT if no known address answers."""
        if peer == self._host.get_id():
            raise UnreachableError(f"{peer} is this node, which cannot dial itself")
        if not circuit.open_connections(self._host, peer):
            await self._race_routes_to(peer)
        if not circuit.open_connections(self._host, peer):
            raise UnreachableError(f"peer {peer} could not be found or did not answer")

    def announce(self) -> None:
        """Spread our changed addresses, by looking ourselves up soon."""
        self._lookups = _lookup_schedule()

    async def keep_connected(self) -> NoReturn:
        async with trio.open_nursery() as nursery:
            while True:
                await trio.sleep(MAINTENANCE_INTERVAL_S)
                for peer in self._due_redials():
                    nursery.start_soon(self._dial, peer)
                if not self._host.get_connected_peers():
                    self._lookups = _lookup_schedule()
                elif self._lookups.claim_if_due():
                    nursery.start_soon(self._look_up, self._host.get_id(), LOOKUP_TIMEOUT_S)

    def _due_redials(self) -> list[ID]:
        connected = self._host.get_connected_peers()
        known = {*self._bootstrap, *self._host.get_peerstore().peers_with_addrs()}
        self._redials = {
            peer: self._redials.get(peer) or _Schedule(2, MAX_REDIAL_WAIT_S)
            for peer in known - {self._host.get_id(), *connected}
        }
        due: list[ID] = []
        for peer, schedule in self._redials.items():
            is_wanted = len(connected) + len(due) < WANTED_PEERS or peer in self.always_redial
            if is_wanted and schedule.claim_if_due():
                due.append(peer)
        return due

    async def _race_routes_to(self, peer: ID) -> None:
        """Try a peer's known addresses, its known relays, and then whatever a lookup finds.

        None is waited for to the end, since a dial that a NAT drops takes long to fail.
        """
        tried: set[ID] = set()

        async def run(route: Callable[[], Awaitable[bool]], failed: trio.Event) -> None:
            if await route():
                nursery.cancel_scope.cancel()
            failed.set()

        async def start(route: Callable[[], Awaitable[bool]], head_start_s: float) -> trio.Event:
            failed = trio.Event()
            nursery.start_soon(run, route, failed)
            with trio.move_on_after(head_start_s):
                await failed.wait()
            return failed

        async def try_new_relays() -> None:
            for relay in relays_of(self._host.get_peerstore(), peer):
                if relay not in tried and len(tried) < MAX_RELAYS_TRIED:
                    tried.add(relay)
                    await start(partial(self._dial_through, relay, peer), RELAY_STAGGER_S)

        async with trio.open_nursery() as nursery:
            await start(partial(self._dial, peer), DIRECT_HEAD_START_S)
            await try_new_relays()
            search_failed = await start(partial(self._look_up_and_dial, peer), DIRECT_HEAD_START_S)
            while not search_failed.is_set():
                await try_new_relays()
                await trio.sleep(_RECORD_POLL_S)
            await try_new_relays()

    async def _look_up_and_dial(self, peer: ID) -> bool:
        await self._look_up(peer, LOOKUP_TIMEOUT_S)
        return await self._dial(peer)

    async def _dial_through(self, relay: ID, peer: ID) -> bool:
        if relay in (peer, self._host.get_id()):
            return False
        # Requests that set out together share one circuit.
        async with self._circuit_locks.setdefault((relay, peer), trio.Lock()):
            if circuit.open_connections(self._host, peer):
                return True
            if not circuit.direct_connections(self._host, relay) and not await self._dial(relay):
                await self._look_up_and_dial(relay)
            try:
                for connection in circuit.direct_connections(self._host, relay)[-1:]:
                    await circuit.dial_through(self._host, connection, peer)
            except Exception:
                logger.debug("Relay %s did not reach %s", relay, peer, exc_info=True)
        return bool(circuit.open_connections(self._host, peer))

    async def _dial(self, peer: ID) -> bool:
        # A peer's signed record replaces its addresses, but may lack the one that reaches it.
        if addresses := self._bootstrap.get(peer):
            self._host.get_peerstore().add_addrs(peer, addresses, _ADDRESS_TTL_S)
        try:
            await self._host.get_network().dial_peer(peer)
        except SwarmException:
            return False
        return True

    async def _look_up(self, target: ID, timeout_s: float) -> None:
        """Dial the peers near `target`, and leave their addresses in the peer store."""
        with trio.move_on_after(timeout_s):
            try:
                await self._dht.peer_routing.find_closest_peers_network(target.to_bytes())
            except Exception:
                logger.debug("Looking up %s failed", target, exc_info=True)


def _lookup_schedule() -> _Schedule:
    # Early at first, because nodes that join together miss each other.
    return _Schedule(5, MAX_LOOKUP_WAIT_S)
