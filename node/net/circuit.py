"""Circuit relay v2 on the wire, and a connection that runs through a relay.

    reserve:  node → relay    Hop(RESERVE)        ← Hop(STATUS, reservation)
    connect:  caller → relay  Hop(CONNECT, node)
              relay → node    Stop(CONNECT, caller)   ← Stop(STATUS), and then Hop(STATUS)

The relay then copies bytes between the two streams, over which the ends run Noise and Yamux.

Only the messages are py-libp2p's. Its relay remembers one circuit for each peer, so that ending one
ends another, and has no limit on rate; and its client takes circuits from anyone.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TypeVar, cast

import trio
from google.protobuf.message import DecodeError
from libp2p.abc import IHost, IMuxedConn, INetConn, INetStream
from libp2p.connection_types import ConnectionType
from libp2p.custom_types import TProtocol
from libp2p.exceptions import BaseLibp2pError
from libp2p.io.abc import ReadWriteCloser
from libp2p.network.connection.raw_connection import RawConnection
from libp2p.network.swarm import Swarm
from libp2p.peer.id import ID
from libp2p.protocol_muxer.multiselect_client import MultiselectClient
from libp2p.protocol_muxer.multiselect_communicator import MultiselectCommunicator
from libp2p.relay.circuit_v2.pb.circuit_pb2 import OK, HopMessage, PeerId, StopMessage
from libp2p.utils.varint import encode_varint_prefixed, read_varint_prefixed_bytes_limited

from protocol.errors import PeerError

HOP_PROTOCOL = TProtocol("/libp2p/circuit/relay/0.2.0/hop")
STOP_PROTOCOL = TProtocol("/libp2p/circuit/relay/0.2.0/stop")
MAX_MESSAGE_BYTES = 4096
ANSWER_TIMEOUT_S = 15
HANDSHAKE_TIMEOUT_S = 30
CHUNK_BYTES = 64 * 1024

M = TypeVar("M", HopMessage, StopMessage)


class Circuit(ReadWriteCloser):
    """A stream through a relay, behaving as a socket does."""

    def __init__(self, stream: INetStream) -> None:
        self._stream = stream
        self._reading = trio.CancelScope()

    def as_connection(self, *, dialled: bool) -> RawConnection:
        return RawConnection(self, dialled, ConnectionType.RELAYED, [])

    async def read(self, n: int | None = None) -> bytes:
        """Read some bytes, or none once the circuit has ended, for whatever reason."""
        if n == 0 or self._reading.cancel_called:
            return b""
        self._reading = trio.CancelScope()
        with self._reading, suppress(Exception):
            return await self._stream.read(n or CHUNK_BYTES)
        return b""

    async def write(self, data: bytes) -> None:
        await self._stream.write(data)

    async def close(self) -> None:
        self._reading.cancel()  # Resetting a stream does not wake its reader.
        await reset(self._stream)

    def get_remote_address(self) -> None:
        """Return no address, since the relay's is not the peer's."""


async def send(stream: INetStream, message: HopMessage | StopMessage) -> None:
    with trio.fail_after(ANSWER_TIMEOUT_S):
        await stream.write(encode_varint_prefixed(message.SerializeToString()))


async def receive(stream: INetStream, kind: type[M]) -> M:
    with trio.fail_after(ANSWER_TIMEOUT_S):
        try:
            data = await read_varint_prefixed_bytes_limited(stream, MAX_MESSAGE_BYTES)
            return kind.FromString(data)
        except (DecodeError, BaseLibp2pError) as error:
            raise PeerError(f"peer {stream.muxed_conn.peer_id} sent no {kind.__name__}") from error


async def request(stream: INetStream, message: M) -> M:
    """Send a message and return the response. Raises `PeerError` unless its status is OK."""
    await send(stream, message)
    response = await receive(stream, type(message))
    if response.type != response.STATUS or response.status != OK:
        raise PeerError(f"peer {stream.muxed_conn.peer_id} answered with status {response.status}")
    return response


async def reset(stream: INetStream) -> None:
    with trio.CancelScope(shield=True):  # It only queues a frame.
        await stream.reset()


async def open_stream(connection: INetConn, protocol: TProtocol) -> INetStream:
    """Open a stream on this connection. The host would pick any, or dial a new one."""
    with trio.fail_after(ANSWER_TIMEOUT_S):
        stream = await connection.new_stream()
    try:
        communicator = MultiselectCommunicator(stream)
        await MultiselectClient().select_one_of([protocol], communicator, ANSWER_TIMEOUT_S)
    except BaseException:
        await reset(stream)
        raise
    stream.set_protocol(protocol)
    return stream


@asynccontextmanager
async def stream_on(connection: INetConn, protocol: TProtocol) -> AsyncIterator[INetStream]:
    stream = await open_stream(connection, protocol)
    try:
        yield stream
    finally:
        await reset(stream)


def is_relayed(connection: IMuxedConn) -> bool:
    return connection.get_connection_type() == ConnectionType.RELAYED


def open_connections(host: IHost, peer: ID | None = None) -> list[INetConn]:
    every = host.get_network().get_connections(peer)
    return [each for each in every if not each.muxed_conn.is_closed]


def direct_connections(host: IHost, peer: ID | None = None) -> list[INetConn]:
    return [each for each in open_connections(host, peer) if not is_relayed(each.muxed_conn)]


async def dial_through(host: IHost, relay: INetConn, peer: ID) -> None:
    """Connect to `peer`. Noise proves that it is `peer`, whatever the relay says."""
    stream = await open_stream(relay, HOP_PROTOCOL)
    try:
        await request(stream, HopMessage(type=HopMessage.CONNECT, peer=PeerId(id=peer.to_bytes())))
        if not direct_connections(host, peer):  # It dials us first, if it can.
            raw = Circuit(stream).as_connection(dialled=True)
            with trio.fail_after(HANDSHAKE_TIMEOUT_S):
                await cast(Swarm, host.get_network()).upgrade_outbound_raw_conn(raw, peer)
            return
    except BaseException:
        await reset(stream)
        raise
    await reset(stream)
