"""AutoNAT: learning whether others can dial this node, by having a few of them try.

    → DialRequest(ports)   ← DialResponse(ip, port), with no port if none answered

py-libp2p's AutoNAT calls a closed port reachable. Here a dial counts only if Noise proves the key
of the peer that asked. It goes only to the IP address that the request came from, so a request
cannot aim a node at anyone else.
"""

import ipaddress
import logging
import random
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, cast

import trio
from libp2p.abc import IHost, INetConn, INetStream
from libp2p.custom_types import TProtocol
from libp2p.io.trio import TrioTCPStream
from libp2p.network.connection.raw_connection import RawConnection
from libp2p.network.swarm import Swarm
from libp2p.peer.id import ID
from msgspec import Meta
from multiaddr import Multiaddr

from node.net import circuit, wire
from node.net.addresses import dialable_addresses, subnet_of
from node.net.rate_limits import Rate, RateLimiter
from protocol.codec import Record
from protocol.errors import PeerError

logger = logging.getLogger(__name__)

PROTOCOL_ID = TProtocol("/peertune/dial-back/1.0.0")
MAX_PORTS = 4
MAX_DIALS = 16
REQUESTS_PER_SUBNET = Rate(per_s=0.5, burst=8)
CONNECT_TIMEOUT_S = 3
HANDSHAKE_TIMEOUT_S = 15
ANSWER_TIMEOUT_S = 30
SUBNETS_PROBED = 3
PROBE_INTERVAL_S = 300
RETRY_S = 5

Port = Annotated[int, Meta(ge=1, le=65_535)]


class DialRequest(Record, frozen=True):
    """A request to dial the sender back, at any of these ports."""

    ports: Annotated[tuple[Port, ...], Meta(max_length=MAX_PORTS)]


class DialResponse(Record, frozen=True):
    """The IP address that was dialled, and the port that answered, if one did."""

    ip: Annotated[str, Meta(pattern=r"^[0-9a-f.:]{2,45}\Z")]
    port: Port | None = None


class AutoNatService:
    """The server side: it dials back the peers that ask, within limits."""

    def __init__(self, host: IHost) -> None:
        self._upgrader = cast(Swarm, host.get_network()).upgrader
        self._dials = trio.CapacityLimiter(MAX_DIALS)
        self._requests: RateLimiter[str] = RateLimiter(REQUESTS_PER_SUBNET)
        host.set_stream_handler(PROTOCOL_ID, self._handle_stream)

    async def _handle_stream(self, stream: INetStream) -> None:
        async with wire.channel_over(stream) as channel:
            with trio.fail_after(ANSWER_TIMEOUT_S):
                request = await channel.receive_header(DialRequest)
            remote = stream.get_remote_address()
            if remote is None:
                raise PeerError(f"peer {channel.peer} came through a relay, from no address")
            ip = remote[0]
            if not (self._dials.available_tokens and self._requests.try_acquire(subnet_of(ip))):
                raise PeerError("too many requests to dial back")
            async with self._dials:
                port = await self._port_that_answers(channel.peer, ip, request.ports)
            await channel.send_frames(DialResponse(ip, port))

    async def _port_that_answers(self, peer: ID, ip: str, ports: tuple[int, ...]) -> int | None:
        for port in ports:
            with suppress(Exception):
                with trio.fail_after(CONNECT_TIMEOUT_S):
                    socket = await trio.open_tcp_stream(ip, port)
                async with socket:
                    with trio.fail_after(HANDSHAKE_TIMEOUT_S):
                        raw = RawConnection(TrioTCPStream(socket), True)
                        await self._upgrader.upgrade_security(raw, True, peer)
                return port
        return None


@dataclass
class _SubnetResult:
    """What the peers of one subnet have found."""

    has_tried: bool = False
    was_silent: bool = False
    dialled_at: Multiaddr | None = None
    probe_at: float = 0


class AutoNatClient:
    """The client side: it asks peers in a few subnets to dial this node.

    Neighbours can dial a node behind their own NAT, so each subnet counts once.
    """

    def __init__(self, host: IHost, ports: list[int]) -> None:
        self.inbound_sockets = 0  # A dial that a peer reports is believed only if this grew.
        self._host = host
        self._ports = tuple(dict.fromkeys(ports))[:MAX_PORTS]
        self._results: dict[str, _SubnetResult] = {}

    def is_dialable(self) -> bool | None:
        """Return whether every probe succeeded, or None until a peer has tried.

        One failure is enough, since a needless relay does no harm.
        """
        if not self._ports:
            return False
        tried = [each for each in self._results.values() if each.has_tried]
        return all(each.dialled_at for each in tried) if tried else None

    def needs_relays(self) -> bool:
        """Return whether a probe failed, or no peer answers: silence must not hide a node."""
        is_dialable = self.is_dialable()
        if is_dialable is None:
            return any(each.was_silent for each in self._results.values())
        return not is_dialable

    def dialled_at(self) -> list[Multiaddr]:
        found = (each.dialled_at for each in self._results.values())
        return list(dict.fromkeys(address for address in found if address))

    def send_due_probes(self, nursery: trio.Nursery) -> None:
        subnets: dict[str, list[INetConn]] = {}
        for connection in circuit.direct_connections(self._host) if self._ports else ():
            if remote := connection.muxed_conn.get_remote_address():  # type: ignore[attr-defined]
                subnets.setdefault(subnet_of(remote[0]), []).append(connection)
        if not subnets:
            return
        self._results = {
            subnet: self._results.get(subnet, _SubnetResult())
            for subnet in sorted(subnets, key=self._rank)[:SUBNETS_PROBED]
        }
        for subnet, result in self._results.items():
            if result.probe_at <= trio.current_time():
                result.probe_at = trio.current_time() + PROBE_INTERVAL_S
                nursery.start_soon(self._probe, random.choice(subnets[subnet]), result)

    def _rank(self, subnet: str) -> tuple[bool, bool, bool]:
        """Order subnets with the furthest first, and among equals those that were asked before."""
        network = ipaddress.ip_network(subnet)
        return not network.is_global, network.is_loopback, subnet not in self._results

    async def _probe(self, connection: INetConn, result: _SubnetResult) -> None:
        inbound_sockets = self.inbound_sockets
        try:
            with trio.fail_after(ANSWER_TIMEOUT_S):
                stream = await circuit.open_stream(connection, PROTOCOL_ID)
                async with wire.channel_over(stream) as channel:
                    await channel.send_frames(DialRequest(self._ports))
                    response = await channel.receive_header(DialResponse)
            result.dialled_at = (
                self._address_in(response) if self.inbound_sockets > inbound_sockets else None
            )
            result.has_tried = True
        except Exception:
            logger.debug("Peer %s did not dial back", connection.muxed_conn.peer_id, exc_info=True)
            result.was_silent = True
            result.probe_at = trio.current_time() + RETRY_S

    def _address_in(self, response: DialResponse) -> Multiaddr | None:
        if response.port is None:
            return None
        if response.port not in self._ports or ipaddress.ip_address(response.ip).is_unspecified:
            raise PeerError("the peer claims to have dialled where this node cannot be")
        return dialable_addresses(response.ip, response.port)[0]
