"""Being reached through relays: keeping reservations, and accepting the circuits they bring."""

import logging
import math
import random
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

import trio
from libp2p.abc import IHost, INetConn, INetStream
from libp2p.network.swarm import Swarm
from libp2p.peer.id import ID
from libp2p.relay.circuit_v2.pb import circuit_pb2 as pb
from libp2p.relay.circuit_v2.pb.circuit_pb2 import HopMessage, StopMessage
from multiaddr import Multiaddr

from node.net import circuit
from node.net.addresses import best_addresses

logger = logging.getLogger(__name__)

WANTED_RELAYS = 2
MAX_ASKED_AT_ONCE = 4
ASK_AGAIN_S = 60
MIN_RENEWAL_S = 10
MAX_RENEWAL_S = 600
REVERSAL_TIMEOUT_S = 2


@dataclass(frozen=True)
class _Reservation:
    connection: INetConn
    renew_at: float


class RelayClient:
    """This node's reservations at relays, and the handler of circuits that come through them."""

    def __init__(self, host: IHost) -> None:
        self.latest_relays: deque[ID] = deque(maxlen=2 * WANTED_RELAYS)
        self._host = host
        self._swarm = cast(Swarm, host.get_network())
        self._held: dict[ID, _Reservation] = {}
        self._asking: set[ID] = set()
        # By connection, so that a peer that restarts as a relay is asked at once.
        self._refused_at: dict[INetConn, float] = {}
        host.set_stream_handler(circuit.STOP_PROTOCOL, self._accept_circuit)

    def relays(self) -> list[ID]:
        held = self._held.items()
        return [relay for relay, each in held if not each.connection.muxed_conn.is_closed]

    def drop_reservations(self) -> None:
        self._held.clear()
        self.latest_relays.clear()

    def refresh(self, nursery: trio.Nursery) -> None:
        """Renew what is due, and ask more peers while too few relay for us."""
        now, direct = trio.current_time(), circuit.direct_connections(self._host)
        self._held = {relay: self._held[relay] for relay in self.relays()}
        self._refused_at = {
            each: at
            for each in direct
            if now < (at := self._refused_at.get(each, -math.inf)) + ASK_AGAIN_S
        }
        due = [each.connection for each in self._held.values() if each.renew_at <= now]
        if len(self._held) < WANTED_RELAYS:
            untried = [
                each
                for each in direct
                if each not in self._refused_at
                and each.muxed_conn.peer_id not in {*self._held, *self._asking}
            ]
            due += random.sample(untried, min(len(untried), MAX_ASKED_AT_ONCE))
        for connection in due:
            if connection.muxed_conn.peer_id not in self._asking:
                self._asking.add(connection.muxed_conn.peer_id)
                nursery.start_soon(self._reserve, connection)

    async def _reserve(self, connection: INetConn) -> None:
        relay = connection.muxed_conn.peer_id
        try:
            async with circuit.stream_on(connection, circuit.HOP_PROTOCOL) as stream:
                # Only a relay gets this far. It is not asked for a slot that we would not use.
                if self._is_wanted(relay):
                    answer = await circuit.request(stream, HopMessage(type=HopMessage.RESERVE))
                    self._store(connection, answer.reservation.expire - time.time())
        except Exception:
            logger.debug("Peer %s gave no reservation", relay, exc_info=True)
            self._held.pop(relay, None)
            self._refused_at[connection] = trio.current_time()
        finally:
            self._asking.remove(relay)

    def _is_wanted(self, relay: ID) -> bool:
        return relay in self._held or len(self._held) < WANTED_RELAYS

    def _store(self, connection: INetConn, lasts_s: float) -> None:
        relay = connection.muxed_conn.peer_id
        # Bounded both ways, since the relay's clock is not ours.
        wait_s = min(max(lasts_s / 2, MIN_RENEWAL_S), MAX_RENEWAL_S)
        if self._is_wanted(relay):
            self._held[relay] = _Reservation(connection, trio.current_time() + wait_s)
            if relay not in self.latest_relays:
                self.latest_relays.append(relay)

    async def _accept_circuit(self, stream: INetStream) -> None:
        request = await circuit.receive(stream, StopMessage)
        if stream.muxed_conn.peer_id not in self._held or circuit.is_relayed(stream.muxed_conn):
            status = pb.PERMISSION_DENIED
        else:
            status = pb.OK if request.type == StopMessage.CONNECT else pb.UNEXPECTED_MESSAGE
        if status == pb.OK:
            await self._dial_caller(request.peer)
        await circuit.send(stream, StopMessage(type=StopMessage.STATUS, status=status))
        if status != pb.OK:
            await stream.close()
            return
        raw = circuit.Circuit(stream).as_connection(dialled=False)
        # Who is calling is settled by Noise, and not by the relay's word.
        connection = await self._swarm.upgrade_inbound_raw_conn(raw, Multiaddr(""))
        await connection.event_closed.wait()  # type: ignore[attr-defined]

    async def _dial_caller(self, caller: pb.PeerId) -> None:
        """Try to dial the caller. If that works, it drops the circuit for the direct connection."""
        peer = ID(caller.id)

        async def attempt(address: str) -> None:
            with suppress(Exception):
                await self._swarm.dial_addr(Multiaddr(address), peer)
                nursery.cancel_scope.cancel()

        with trio.move_on_after(REVERSAL_TIMEOUT_S):
            async with trio.open_nursery() as nursery:
                for address in best_addresses(peer, list(map(Multiaddr, caller.addrs))):
                    nursery.start_soon(attempt, address)
