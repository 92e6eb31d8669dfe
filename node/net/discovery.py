"""Finding peers through the DHT, and staying connected to them."""

import logging
from typing import NoReturn

import trio
from libp2p.abc import IHost
from libp2p.kad_dht.kad_dht import DHTMode
from libp2p.network.exceptions import SwarmException
from libp2p.peer.id import ID
from multiaddr import Multiaddr

from node.net.addresses import id_of, parse_peer_address
from node.net.interface import UnreachableError
from node.net.workarounds import MendedDHT

logger = logging.getLogger(__name__)

WANTED_PEERS = 24
UPKEEP_INTERVAL_S = 1
MAX_REDIAL_WAIT_S = 30
MAX_LOOKUP_WAIT_S = 120
JOIN_LOOKUP_TIMEOUT_S = 5
LOOKUP_TIMEOUT_S = 30
_ADDRESS_TTL_S = 7200


class Backoff:
    """A schedule whose waits grow with each use."""

    def __init__(self, factor: float, max_wait_s: float) -> None:
        self._factor = factor
        self._max_wait_s = max_wait_s
        self._wait_s: float = UPKEEP_INTERVAL_S
        self._due = 0.0

    def take_turn(self) -> bool:
        if trio.current_time() < self._due:
            return False
        self._wait_s = min(self._wait_s * self._factor, self._max_wait_s)
        self._due = trio.current_time() + self._wait_s
        return True


class Discovery:
    def __init__(self, host: IHost) -> None:
        self._host = host
        # By default a bucket admits two peers of a subnet, which would hide most of a LAN.
        self._dht = MendedDHT(host, DHTMode.SERVER, max_peers_per_subnet=0)
        self._bootstrap: dict[ID, list[Multiaddr]] = {}
        self._redials: dict[ID, Backoff] = {}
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
        if await self._dial(peer):
            return
        await self._look_up(peer, LOOKUP_TIMEOUT_S)
        if not await self._dial(peer):
            raise UnreachableError(f"peer {peer} could not be found or did not answer")

    async def keep_connected(self) -> NoReturn:
        async with trio.open_nursery() as nursery:
            while True:
                await trio.sleep(UPKEEP_INTERVAL_S)
                for peer in self._due_redials():
                    nursery.start_soon(self._dial, peer)
                if not self._host.get_connected_peers():
                    self._lookups = _lookup_schedule()
                elif self._lookups.take_turn():
                    nursery.start_soon(self._look_up, self._host.get_id(), LOOKUP_TIMEOUT_S)

    def _due_redials(self) -> list[ID]:
        connected = self._host.get_connected_peers()
        known = {*self._bootstrap, *self._host.get_peerstore().peers_with_addrs()}
        self._redials = {
            peer: self._redials.get(peer) or Backoff(2, MAX_REDIAL_WAIT_S)
            for peer in known - {self._host.get_id(), *connected}
        }
        due: list[ID] = []
        for peer, schedule in self._redials.items():
            if len(connected) + len(due) < WANTED_PEERS and schedule.take_turn():
                due.append(peer)
        return due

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
        """Dials the peers near `target`, and leaves their addresses in the peer store."""
        with trio.move_on_after(timeout_s):
            try:
                await self._dht.peer_routing.find_closest_peers_network(target.to_bytes())
            except Exception:
                logger.debug("Looking up %s failed", target, exc_info=True)


def _lookup_schedule() -> Backoff:
    # Early at first, because nodes that join together miss each other.
    return Backoff(5, MAX_LOOKUP_WAIT_S)
