"""Serving as a relay, within limits. A circuit is slowed, but never cut for its size or age."""

import logging
import time
from dataclasses import dataclass

import trio
from libp2p.abc import IHost, INetConn, INetStream
from libp2p.peer.id import ID
from libp2p.relay.circuit_v2.pb import circuit_pb2 as pb
from libp2p.relay.circuit_v2.pb.circuit_pb2 import HopMessage, StopMessage
from multiaddr import Multiaddr

from node.net import circuit
from node.net.addresses import best_addresses, relays_of, signed_addresses, subnet_of
from node.net.rate_limits import Rate, RateLimiter

logger = logging.getLogger(__name__)

RESERVATION_S = 3600
MAX_RESERVATIONS = 128
MAX_RESERVATIONS_PER_SUBNET = 32
MAX_CIRCUITS = 128
MAX_CIRCUITS_PER_PEER = 32
MAX_CIRCUITS_PER_SUBNET = 48
# Or one stranger could take all of an undialable node's circuits, and cut it off.
MAX_CIRCUITS_PER_PAIR = 2
MAX_SUBNET_TO_ONE_PEER = 12
OPENINGS_PER_SUBNET = Rate(per_s=2, burst=128)  # Each costs the peer that is called a handshake.
MAX_BYTES_PER_S = 25_000_000
IDLE_TIMEOUT_S = 60
_BURST_S = 0.1


@dataclass(frozen=True)
class _Reservation:
    connection: INetConn
    subnet: str
    expires_at: float


@dataclass(frozen=True)
class _CircuitEnds:
    caller: ID
    caller_subnet: str
    called: ID


class Relay:
    """A circuit relay v2 server, which connects callers to peers that cannot be dialled."""

    def __init__(self, host: IHost) -> None:
        self.circuits: list[_CircuitEnds] = []
        self._host = host
        self._reservations: dict[ID, _Reservation] = {}
        self._openings: RateLimiter[str] = RateLimiter(OPENINGS_PER_SUBNET)
        self._busy_until = 0.0
        host.set_stream_handler(circuit.HOP_PROTOCOL, self._handle_stream)

    async def _handle_stream(self, stream: INetStream) -> None:
        request = await circuit.receive(stream, HopMessage)
        direct = circuit.direct_connections(self._host, stream.muxed_conn.peer_id)
        connection = next((each for each in direct if each.muxed_conn is stream.muxed_conn), None)
        remote = stream.get_remote_address()
        if connection is None or remote is None:  # Relays do not chain.
            await _send_status(stream, pb.PERMISSION_DENIED)
        elif request.type == HopMessage.RESERVE:
            await self._reserve(stream, connection, subnet_of(remote[0]))
        elif request.type == HopMessage.CONNECT:
            caller = stream.muxed_conn.peer_id
            await self._connect(
                stream, _CircuitEnds(caller, subnet_of(remote[0]), ID(request.peer.id))
            )
        else:
            await _send_status(stream, pb.UNEXPECTED_MESSAGE)

    def _active_reservations(self) -> dict[ID, _Reservation]:
        self._reservations = {
            peer: each
            for peer, each in self._reservations.items()
            if trio.current_time() < each.expires_at and not each.connection.muxed_conn.is_closed
        }
        return self._reservations

    async def _reserve(self, stream: INetStream, connection: INetConn, subnet: str) -> None:
        peer = stream.muxed_conn.peer_id
        others = [
            each.subnet for holder, each in self._active_reservations().items() if holder != peer
        ]
        if len(others) >= MAX_RESERVATIONS or others.count(subnet) >= MAX_RESERVATIONS_PER_SUBNET:
            await _send_status(stream, pb.RESERVATION_REFUSED)
            return
        expires_at = trio.current_time() + RESERVATION_S
        self._reservations[peer] = _Reservation(connection, subnet, expires_at)
        own = [address.to_bytes() for address in self._host.get_addrs()]
        await _send_status(
            stream, pb.OK, pb.Reservation(expire=int(time.time() + RESERVATION_S), addrs=own)
        )

    async def _connect(self, stream: INetStream, ends: _CircuitEnds) -> None:
        reservation = self._active_reservations().get(ends.called)
        if reservation is None:
            await _send_status(stream, pb.NO_RESERVATION)
            return
        if not (self._has_room(ends) and self._openings.try_acquire(ends.caller_subnet)):
            await _send_status(stream, pb.RESOURCE_LIMIT_EXCEEDED)
            return
        self.circuits.append(ends)
        try:
            async with circuit.stream_on(reservation.connection, circuit.STOP_PROTOCOL) as onward:
                caller = self._peer_info(ends.caller)
                await circuit.request(onward, StopMessage(type=StopMessage.CONNECT, peer=caller))
                await circuit.send(stream, HopMessage(type=HopMessage.STATUS, status=pb.OK))
                await self._bridge(stream, onward)
        except Exception:
            logger.debug("A circuit to %s could not be opened", ends.called, exc_info=True)
            await _send_status(stream, pb.CONNECTION_FAILED)
        else:
            await circuit.reset(stream)
        finally:
            self.circuits.remove(ends)

    def _has_room(self, ends: _CircuitEnds) -> bool:
        peers = [peer for each in self.circuits for peer in (each.caller, each.called)]
        subnets = [each.caller_subnet for each in self.circuits]
        to_same_peer = [each for each in self.circuits if each.called == ends.called]
        return (
            len(self.circuits) < MAX_CIRCUITS
            and to_same_peer.count(ends) < MAX_CIRCUITS_PER_PAIR
            and sum(x.caller_subnet == ends.caller_subnet for x in to_same_peer)
            < MAX_SUBNET_TO_ONE_PEER
            and max(peers.count(ends.caller), peers.count(ends.called)) < MAX_CIRCUITS_PER_PEER
            and subnets.count(ends.caller_subnet) < MAX_CIRCUITS_PER_SUBNET
        )

    def _peer_info(self, caller: ID) -> pb.PeerId:
        """Describe a caller, with addresses if it is dialable, so that no circuit is needed."""
        store = self._host.get_peerstore()
        dialable = [] if relays_of(store, caller) else signed_addresses(store, caller)
        addresses = [Multiaddr(text).to_bytes() for text in best_addresses(caller, dialable)]
        return pb.PeerId(id=caller.to_bytes(), addrs=addresses)

    async def _bridge(self, one: INetStream, other: INetStream) -> None:
        """Copy both ways until an end leaves or both fall silent. Live ends ping each other."""

        async def copy(source: INetStream, sink: INetStream) -> None:
            try:
                while chunk := await source.read(circuit.CHUNK_BYTES):
                    await self._throttle(len(chunk))
                    await sink.write(chunk)
                    scope.deadline = trio.current_time() + IDLE_TIMEOUT_S
            except Exception:
                logger.debug("A circuit ended", exc_info=True)
            scope.cancel()

        with trio.move_on_after(IDLE_TIMEOUT_S) as scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(copy, one, other)
                nursery.start_soon(copy, other, one)

    async def _throttle(self, size_bytes: int) -> None:
        """Wait for the next free share of the bandwidth, so that busy circuits take turns."""
        now = trio.current_time()
        self._busy_until = max(self._busy_until, now - _BURST_S) + size_bytes / MAX_BYTES_PER_S
        if self._busy_until > now:
            await trio.sleep_until(self._busy_until)


async def _send_status(
    stream: INetStream, status: "pb.Status.ValueType", reservation: pb.Reservation | None = None
) -> None:
    answer = HopMessage(type=HopMessage.STATUS, status=status, reservation=reservation)
    await circuit.send(stream, answer)
    await stream.close()
