"""Learning whether others can dial this node, by having a few of them try.

    → DialBack(ports)   ← DialledBack(ip, port), with no port if none answered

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
from node.net.rate_limits import Allowances, Rate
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
SUBNETS_ASKED = 3
ASK_AGAIN_S = 300
RETRY_S = 5

Port = Annotated[int, Meta(ge=1, le=65_535)]


class DialBack(Record, frozen=True):
    ports: Annotated[tuple[Port, ...], Meta(max_length=MAX_PORTS)]


class DialledBack(Record, frozen=True):
    ip: Annotated[str, Meta(pattern=r"^[0-9a-f.:]{2,45}\Z")]
    port: Port | None = None


class DialBackService:
    def __init__(self, host: IHost) -> None:
        self._upgrader = cast(Swarm, host.get_network()).upgrader
        self._dials = trio.CapacityLimiter(MAX_DIALS)
        self._requests: Allowances[str] = Allowances(REQUESTS_PER_SUBNET)
        host.set_stream_handler(PROTOCOL_ID, self._answer)

    async def _answer(self, stream: INetStream) -> None:
        async with wire.channel_over(stream) as channel:
            with trio.fail_after(ANSWER_TIMEOUT_S):
                asked = await channel.receive_header(DialBack)
            remote = stream.get_remote_address()
            if remote is None:
                raise PeerError(f"peer {channel.peer} came through a relay, from no address")
            ip = remote[0]
            if not (self._dials.available_tokens and self._requests.take(subnet_of(ip))):
                raise PeerError("too many requests to dial back")
            async with self._dials:
                port = await self._port_that_answers(channel.peer, ip, asked.ports)
            await channel.send_frames(DialledBack(ip, port))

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
class _Witness:
    """What the peers of one subnet have found."""

    has_tried: bool = False
    was_silent: bool = False
    dialled_at: Multiaddr | None = None
    ask_at: float = 0


class Dialability:
    """Neighbours can dial a node behind their own NAT, so each subnet has just one voice."""

    def __init__(self, host: IHost, ports: list[int]) -> None:
        self.arrivals = 0  # Inbound sockets. Without one, a peer's yes is not believed.
        self._host = host
        self._ports = tuple(dict.fromkeys(ports))[:MAX_PORTS]
        self._witnesses: dict[str, _Witness] = {}

    def verdict(self) -> bool | None:
        """None until a peer has tried. One failure is enough: a needless relay does no harm."""
        if not self._ports:
            return False
        tried = [each for each in self._witnesses.values() if each.has_tried]
        return all(each.dialled_at for each in tried) if tried else None

    def needs_relays(self) -> bool:
        """Also when peers will not say, or their silence could keep a node out of reach."""
        verdict = self.verdict()
        if verdict is None:
            return any(each.was_silent for each in self._witnesses.values())
        return not verdict

    def dialled_at(self) -> list[Multiaddr]:
        found = (each.dialled_at for each in self._witnesses.values())
        return list(dict.fromkeys(address for address in found if address))

    def tend(self, nursery: trio.Nursery) -> None:
        subnets: dict[str, list[INetConn]] = {}
        for connection in circuit.direct_connections(self._host) if self._ports else ():
            if remote := connection.muxed_conn.get_remote_address():  # type: ignore[attr-defined]
                subnets.setdefault(subnet_of(remote[0]), []).append(connection)
        if not subnets:
            return
        self._witnesses = {
            subnet: self._witnesses.get(subnet, _Witness())
            for subnet in sorted(subnets, key=self._rank)[:SUBNETS_ASKED]
        }
        for subnet, witness in self._witnesses.items():
            if witness.ask_at <= trio.current_time():
                witness.ask_at = trio.current_time() + ASK_AGAIN_S
                nursery.start_soon(self._ask, random.choice(subnets[subnet]), witness)

    def _rank(self, subnet: str) -> tuple[bool, bool, bool]:
        """The furthest away first, and among equals those that were asked before."""
        network = ipaddress.ip_network(subnet)
        return not network.is_global, network.is_loopback, subnet not in self._witnesses

    async def _ask(self, connection: INetConn, witness: _Witness) -> None:
        arrivals = self.arrivals
        try:
            with trio.fail_after(ANSWER_TIMEOUT_S):
                stream = await circuit.open_stream(connection, PROTOCOL_ID)
                async with wire.channel_over(stream) as channel:
                    await channel.send_frames(DialBack(self._ports))
                    answer = await channel.receive_header(DialledBack)
            witness.dialled_at = self._address_in(answer) if self.arrivals > arrivals else None
            witness.has_tried = True
        except Exception:
            logger.debug("Peer %s did not dial back", connection.muxed_conn.peer_id, exc_info=True)
            witness.was_silent = True
            witness.ask_at = trio.current_time() + RETRY_S

    def _address_in(self, answer: DialledBack) -> Multiaddr | None:
        if answer.port is None:
            return None
        if answer.port not in self._ports or ipaddress.ip_address(answer.ip).is_unspecified:
            raise PeerError("the peer claims to have dialled where this node cannot be")
        return dialable_addresses(answer.ip, answer.port)[0]
