"""Staying reachable: directly if peers can dial this node, and otherwise through relays."""

from typing import NoReturn

import trio
from libp2p.abc import INetConn
from libp2p.network.swarm import Swarm
from multiaddr import Multiaddr

from node.net import circuit, discovery, wire
from node.net.addresses import circuit_address, key_of
from node.net.autonat import Dialability, DialBackService
from node.net.discovery import Discovery
from node.net.interface import Reachability
from node.net.libp2p_patches import PatchedHost
from node.net.reservations import Reservations

UNUSED_CIRCUIT_S = 120


class AdvertisingHost(PatchedHost):
    def __init__(self, swarm: Swarm, addresses: list[Multiaddr]) -> None:
        self.learned: list[Multiaddr] = []
        super().__init__(swarm, addresses)

    def listen_addresses(self) -> list[Multiaddr]:
        return super().get_addrs()

    def get_addrs(self) -> list[Multiaddr]:
        """What goes into the signed record that peers pass around."""
        return super().get_addrs() + self.learned


class Reach:
    def __init__(
        self, host: AdvertisingHost, finder: Discovery, ports: list[int], *, is_relay: bool
    ) -> None:
        self.dialability = Dialability(host, ports)
        self.reservations = Reservations(host)
        self._host = host
        self._finder = finder
        self._is_relay = is_relay
        self._used_at: dict[INetConn, float] = {}
        DialBackService(host)

    def report(self) -> Reachability:
        peers = {each.muxed_conn.peer_id for each in circuit.open_connections(self._host)}
        peers -= {each.muxed_conn.peer_id for each in circuit.direct_connections(self._host)}
        return Reachability(
            dialable=self.dialability.verdict(),
            dialled_at=tuple(map(str, self.dialability.dialled_at())),
            relays=tuple(key for relay in self.reservations.relays() if (key := key_of(relay))),
            relayed=tuple(key for peer in peers if (key := key_of(peer))),
        )

    async def keep(self) -> NoReturn:
        async with trio.open_nursery() as nursery:
            while True:
                await trio.sleep(discovery.UPKEEP_INTERVAL_S)
                self.dialability.tend(nursery)
                self._tend_relays(nursery)
                self._advertise()
                await self._close_unused_circuits()

    def _tend_relays(self, nursery: trio.Nursery) -> None:
        reservations = self.reservations
        if self.dialability.verdict():
            reservations.give_up()
        # Relays do not chain, so one that cannot be dialled is its operator's to mend.
        elif not self._is_relay and (self.dialability.needs_relays() or reservations.relays()):
            reservations.tend(nursery)
        self._finder.always_redial = set(reservations.latest_relays)

    def _advertise(self) -> None:
        """Behind a forwarded port, only those that dialled back know the address that works."""
        own_id, listening = self._host.get_id(), self._host.listen_addresses()
        places = [*self.dialability.dialled_at(), *map(circuit_address, self.reservations.relays())]
        addresses = (place.encapsulate(f"/p2p/{own_id}") for place in places)
        learned = [address for address in addresses if address not in listening]
        if set(learned) != set(self._host.learned):
            self._host.learned = learned
            self._finder.announce()

    async def _close_unused_circuits(self) -> None:
        """Gossip alone would keep each one, and its place at the relay, for ever."""
        now, every = trio.current_time(), circuit.open_connections(self._host)
        self._used_at = {
            each: now if _is_in_use(each) else self._used_at.get(each, now)
            for each in every
            if circuit.is_relayed(each.muxed_conn)
        }
        for connection, used_at in self._used_at.items():
            if now - used_at > UNUSED_CIRCUIT_S:
                await connection.close()
                return  # Closing takes a moment, in which another may have come into use.


def _is_in_use(connection: INetConn) -> bool:
    # A stream has no protocol while it is being opened.
    return any(each.get_protocol() in (None, wire.PROTOCOL_ID) for each in connection.get_streams())
