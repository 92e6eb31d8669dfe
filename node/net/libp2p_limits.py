"""Limits on libp2p's own protocols: negotiation, the DHT, identify and ping."""

from typing import Any

import trio
from libp2p.abc import INetStream
from libp2p.host.ping import PING_LENGTH
from libp2p.io.utils import read_exactly
from libp2p.kad_dht import peer_routing
from libp2p.kad_dht.pb.kademlia_pb2 import Message
from libp2p.peer.id import ID
from libp2p.protocol_muxer.exceptions import MultiselectCommunicatorError
from libp2p.protocol_muxer.multiselect_communicator import MultiselectCommunicator
from libp2p.utils.varint import encode_varint_prefixed, read_varint_prefixed_bytes_limited

from node.net.rate_limits import Rate, RateLimiter
from protocol.errors import PeerError

MAX_NEGOTIATION_LINES = 16
MAX_NEGOTIATION_LINE_BYTES = 1024
DHT_QUERIES = Rate(per_s=10, burst=100)
MAX_DHT_QUERY_BYTES = 16 * 1024
MAX_DHT_REPLY_BYTES = 128 * 1024
PROBES = Rate(per_s=1, burst=16)  # Pings and identify requests together.
PROBE_TIMEOUT_S = 10


def bound_libp2p_reads() -> None:
    """Limit negotiation and DHT replies, by patching: libp2p has no setting for either."""
    MultiselectCommunicator.read = _read_line  # type: ignore[method-assign, assignment]
    vars(peer_routing)["MAX_DHT_MESSAGE_SIZE"] = MAX_DHT_REPLY_BYTES


async def _read_line(communicator: MultiselectCommunicator) -> str:
    """Read a negotiation line. The original has no limit, even before the handshake."""
    lines = vars(communicator)["lines"] = vars(communicator).get("lines", 0) + 1
    if lines > MAX_NEGOTIATION_LINES:
        raise MultiselectCommunicatorError("too many proposals")
    try:
        source = communicator.read_writer
        line = await read_varint_prefixed_bytes_limited(source, MAX_NEGOTIATION_LINE_BYTES)
        text = line.decode()
    except Exception as error:
        raise MultiselectCommunicatorError("no readable line arrived") from error
    if not text.endswith("\n"):
        raise MultiselectCommunicatorError("a line has no end")
    return text[:-1]


class FilteredDhtStream:
    """An inbound DHT stream that yields only lookups and pings, within the caller's rate.

    The DHT would also store 50,000 values of 1 MiB for anyone, and this network needs none.
    """

    def __init__(self, stream: INetStream, limiter: RateLimiter[ID]) -> None:
        self._stream = stream
        self._limiter = limiter
        self._buffer = b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    async def read(self, size: int) -> bytes:
        if not self._buffer:
            query = await read_varint_prefixed_bytes_limited(self._stream, MAX_DHT_QUERY_BYTES)
            if not self._limiter.try_acquire(self._stream.muxed_conn.peer_id):
                raise PeerError("too many DHT queries")
            if Message.FromString(query).type not in (Message.FIND_NODE, Message.PING):
                raise PeerError("this DHT stores nothing")
            self._buffer = encode_varint_prefixed(query)
        data, self._buffer = self._buffer[:size], self._buffer[size:]
        return data


async def answer_pings(limiter: RateLimiter[ID], stream: INetStream) -> None:
    """Echo pings within the rate. It ends with an error, on which the host resets the stream."""
    while True:
        with trio.fail_after(PROBE_TIMEOUT_S):
            payload = await read_exactly(stream, PING_LENGTH)
            if not limiter.try_acquire(stream.muxed_conn.peer_id):
                raise PeerError("too many pings")
            await stream.write(payload)
