"""Staying reachable: directly if peers can dial this node, and otherwise through relays."""

from typing import NoReturn

import trio
from libp2p.abc import INetConn
from libp2p.network.swarm import Swarm
from multiaddr import Multiaddr

from node.net import circuit, discovery, wire
from node.net.addresses import circuit_address, key_of
from node.net.autonat import AutoNatClient, AutoNatService
from node.net.discovery import Discovery
from node.net.interface import Reachability
from node.net.libp2p_patches import PatchedHost
from node.net.reservations import RelayClient

UNUSED_CIRCUIT_S = 120


class AdvertisingHost(PatchedHost):
    """A host that also advertises the addresses that it learns from AutoNAT and relays."""

    def __init__(self, swarm: Swarm, addresses: list[Multiaddr]) -> None:
        self.learned: list[Multiaddr] = []
        super().__init__(swarm, addresses)

    def listen_addresses(self) -> list[Multiaddr]:
        return super().get_addrs()

    def get_addrs(self) -> list[Multiaddr]:
        """Return the addresses for the signed record that peers pass around."""
        return super().get_addrs() + self.learned


class ReachabilityManager:
    """The loop that probes whether this node is dialable, and uses relays if it is not."""

    def __init__(
        self, host: AdvertisingHost, peer_discovery: Discovery, ports: list[int], *, is_relay: bool
    ) -> None:
        self.autonat = AutoNatClient(host, ports)
        self.relay_client = RelayClient(host)
        self._host = host
        self._discovery = peer_discovery
        self._is_relay = is_relay
        self._used_at: dict[INetConn, float] = {}
        AutoNatService(host)

    def report(self) -> Reachability:
        peers = {each.muxed_conn.peer_id for each in circuit.open_connections(self._host)}
        peers -= {each.muxed_conn.peer_id for each in circuit.direct_connections(self._host)}
        return Reachability(
            dialable=self.autonat.is_dialable(),
            dialled_at=tuple(map(str, self.autonat.dialled_at())),
            relays=tuple(key for relay in self.relay_client.relays() if (key := key_of(relay))),
            relayed=tuple(key for peer in peers if (key := key_of(peer))),
        )

    async def run(self) -> NoReturn:
        async with trio.open_nursery() as nursery:
            while True:
                await trio.sleep(discovery.MAINTENANCE_INTERVAL_S)
                self.autonat.send_due_probes(nursery)
                self._update_reservations(nursery)
                self._advertise()
                await self._close_unused_circuits()

    def _update_reservations(self, nursery: trio.Nursery) -> None:
        relay_client = self.relay_client
        if self.autonat.is_dialable():
            relay_client.drop_reservations()
        # Relays do not chain, so one that cannot be dialled is for its operator to fix.
        elif not self._is_relay and (self.autonat.needs_relays() or relay_client.relays()):
            relay_client.refresh(nursery)
        self._discovery.always_redial = set(relay_client.latest_relays)

    def _advertise(self) -> None:
        """Announce changes in our addresses.

        Behind a forwarded port, only the peers that dialled back know the address that works.
        """
        own_id, listening = self._host.get_id(), self._host.listen_addresses()
        learned_at = [*self.autonat.dialled_at(), *map(circuit_address, self.relay_client.relays())]
        addresses = (address.encapsulate(f"/p2p/{own_id}") for address in learned_at)
        learned = [address for address in addresses if address not in listening]
        if set(learned) != set(self._host.learned):
            self._host.learned = learned
            self._discovery.announce()

    async def _close_unused_circuits(self) -> None:
        """Close an idle circuit. Gossip alone would hold its slot at the relay for ever."""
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
