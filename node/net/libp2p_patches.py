"""Patches to py-libp2p 0.8.1's muxer, swarm, host and DHT. Gossip's are in `gossip/`.

Each override names the fault in the original that it fixes. They use private parts of that release,
which is why it is pinned exactly.
"""

import logging
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from typing import Any, cast
from weakref import WeakSet, WeakValueDictionary

import trio
from libp2p.abc import IMuxedStream, INetConn, INetStream, ISecureConn
from libp2p.custom_types import StreamHandlerFn, TProtocol
from libp2p.host import ping
from libp2p.host.basic_host import BasicHost
from libp2p.identity.identify import identify
from libp2p.io.trio import TrioTCPStream
from libp2p.kad_dht.kad_dht import KadDHT
from libp2p.network.auto_connector import AutoConnector
from libp2p.network.connection import swarm_connection
from libp2p.network.connection.raw_connection import RawConnection
from libp2p.network.exceptions import SwarmException
from libp2p.network.swarm import Swarm
from libp2p.peer.id import ID
from libp2p.peer.peerstore import PeerStoreError
from libp2p.stream_muxer.exceptions import MuxedStreamError
from libp2p.stream_muxer.yamux import yamux
from libp2p.tools.anyio_service import TrioManager
from libp2p.transport.upgrader import TransportUpgrader
from multiaddr import Multiaddr

from node.common.backoff import Backoff
from node.net import libp2p_limits
from node.net.addresses import signed_addresses
from node.net.connection_gater import ConnectionGater
from node.net.peer_store import BoundedPeerStore
from node.net.rate_limits import Rate, RateLimiter
from protocol.errors import PeerError

logger = logging.getLogger(__name__)

DIAL_TIMEOUT_S = 15
DIAL_STAGGER_S = 1
MAX_DIALLED_ADDRESSES = 8
PING_INTERVAL_S = 15
MAX_MISSED_PINGS = 3
DHT_STREAM_TIMEOUT_S = 30
MAX_INBOUND_STREAMS_PER_PEER = 64
STREAM_OPENINGS = Rate(per_s=100, burst=800)
MAX_UNFINISHED_STREAMS = 1024
STREAM_WINDOW_BYTES = 2 * 1024 * 1024
MAX_UNREAD_BYTES = 128 * 1024 * 1024
MAX_UNREAD_BYTES_IN_ALL = 256 * 1024 * 1024
MAX_UNSENT_BYTES = 8 * 1024 * 1024
_UNSENT_DATA_BYTES = 512 * 1024
_FEW_UNREAD_BYTES = 256 * 1024
_WINDOW_POLL_S = 0.005
_MAX_WINDOW_POLL_S = 0.25
_FRAME_DATA_BYTES = 65_507  # With Yamux's header and Noise's tag, exactly one Noise message.


def silence_libp2p_logs() -> None:
    """Keep libp2p's warnings off stderr. LIBP2P_DEBUG still shows them."""
    library = logging.getLogger("libp2p")
    if not library.handlers:
        library.addHandler(logging.NullHandler())
    # This module calls `logging.debug`, which gives the root logger a handler on stderr.
    vars(swarm_connection)["logging"] = logging.getLogger(swarm_connection.__name__)


class PatchedStream(yamux.YamuxStream):
    """A Yamux stream that waits for slow readers, and sends few window updates."""

    _writing: trio.Lock
    _consumed_bytes = 0
    _window_bytes = yamux.DEFAULT_WINDOW_SIZE

    @classmethod
    def adopt(cls, stream: IMuxedStream) -> "PatchedStream":
        # Yamux builds its streams by name, in the middle of its read loop.
        stream.__class__ = cls
        patched = cast(PatchedStream, stream)
        patched._writing = trio.Lock()
        return patched

    async def write(self, data: bytes) -> None:
        """Write, with no timeout. The original fails when the reader pauses for 5 s."""
        rest, backoff = memoryview(data), Backoff(_WINDOW_POLL_S, _MAX_WINDOW_POLL_S, 1.1)
        async with self._writing:
            while rest:
                if self.closed or self.send_closed:
                    raise MuxedStreamError("Stream is closed for sending")
                size = min(len(rest), self.send_window, _FRAME_DATA_BYTES)
                if size <= 0:
                    await backoff.sleep()
                    continue
                backoff.reset()
                self.send_window -= size
                header = _frame_header(yamux.TYPE_DATA, 0, self.stream_id, size)
                await self.conn._write_frame(header + rest[:size])
                rest = rest[size:]

    async def _auto_tune_and_send_window_update(self, *, bytes_read: int = 0) -> None:
        """Send an update for each quarter of a window. The original sends one for every read."""
        self._consumed_bytes += bytes_read
        if self._consumed_bytes >= self._window_bytes // 4:
            increment = self._consumed_bytes + STREAM_WINDOW_BYTES - self._window_bytes
            self._consumed_bytes, self._window_bytes = 0, STREAM_WINDOW_BYTES
            self.recv_window += increment  # Or every frame is logged as too much.
            await self.send_window_update(increment)

    async def close(self) -> None:
        """Close even when cancelled.

        In the original a cancelled DHT query leaves its stream open, and the 257th never opens.
        """
        with trio.CancelScope(shield=True):
            await super().close()

    async def reset(self) -> None:
        """Reset, and free the stream at once.

        The original keeps one with unread bytes for over a minute, during which it counts as
        unfinished: a peer whose streams were declined often enough would lose its connection.
        """
        await super().reset()
        self.conn.stream_buffers.get(self.stream_id, bytearray()).clear()
        await self.conn._finalize_stream(self, fully_closed=True)


class PatchedYamux(yamux.Yamux):
    """A Yamux connection with one writing task, bounded buffers and a liveness check."""

    def __init__(self, conn: ISecureConn, peer_id: ID, siblings: "WeakSet[PatchedYamux]") -> None:
        super().__init__(conn, peer_id)
        self._siblings = siblings
        siblings.add(self)
        self._unsent = bytearray()
        self._has_unsent = trio.Event()
        self._has_room = trio.Event()

    async def open_stream(self) -> PatchedStream:
        return PatchedStream.adopt(await super().open_stream())

    async def accept_stream(self) -> PatchedStream:
        """Accept a stream, or hang up if too many are half open. The original keeps them all."""
        if len(self.streams) > MAX_UNFINISHED_STREAMS:
            await self.secured_conn.close()
        return PatchedStream.adopt(await super().accept_stream())

    async def start(self) -> None:
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._send_frames)
                await super().start()
                nursery.cancel_scope.cancel()
        finally:
            self.event_closed.set()
            self._has_room.set()
            # The original leaves the socket open when it is cancelled.
            await self.secured_conn.close()

    async def _write_frame(self, data: bytes) -> None:
        """Queue the frame for the one task that writes.

        The original writes from the caller's task. Cancelled there, it skips a Noise nonce and
        breaks the whole connection; and its read loop can wait on a write, so two peers deadlock.
        """
        if data[1] == yamux.TYPE_DATA:
            while len(self._unsent) >= _UNSENT_DATA_BYTES and not self.is_closed:
                await self._has_room.wait()
        if len(self._unsent) >= MAX_UNSENT_BYTES:
            await self.secured_conn.close()
            return
        self._unsent += data
        self._has_unsent.set()

    async def _send_frames(self) -> None:
        while True:
            await self._has_unsent.wait()
            frames, self._unsent = bytes(self._unsent), bytearray()
            self._has_room.set()
            self._has_unsent, self._has_room = trio.Event(), trio.Event()
            try:
                await self.secured_conn.write(frames)
            except Exception:
                # Closing the socket makes the read loop take the connection down.
                await self.secured_conn.close()
                return

    async def _read_data_body(self, length: int) -> bytes:
        """Read a frame's data, within limits. The original buffers whatever a peer sends."""
        unread_bytes = length + self._unread_bytes()
        if length > STREAM_WINDOW_BYTES or unread_bytes > MAX_UNREAD_BYTES:
            raise trio.TooSlowError  # The one error on which the read loop hangs up.
        if unread_bytes > _FEW_UNREAD_BYTES:
            held = {each: each._unread_bytes() for each in self._siblings}
            if sum(held.values()) > MAX_UNREAD_BYTES_IN_ALL:
                await max(held, key=held.__getitem__)._cleanup_on_error()
        return await super()._read_data_body(length)

    def _unread_bytes(self) -> int:
        return sum(map(len, self.stream_buffers.values()))

    async def _measure_rtt_loop(self) -> None:
        """Ping, and hang up on a frozen peer. The original ignores unanswered pings."""
        # Counting pings, not seconds, spares the peer when it is this process that was paused.
        missed = 0
        while missed < MAX_MISSED_PINGS:
            self._ping_event = trio.Event()
            await self._write_frame(_frame_header(yamux.TYPE_PING, yamux.FLAG_SYN, 0, 0))
            await trio.sleep(PING_INTERVAL_S)
            missed = 0 if self._ping_event.is_set() else missed + 1
        await self.secured_conn.close()


def _frame_header(kind: int, flags: int, stream_id: int, length: int) -> bytes:
    return struct.pack(yamux.YAMUX_HEADER_FORMAT, 0, kind, flags, stream_id, length)


class PatchedUpgrader(TransportUpgrader):
    """A transport upgrader whose connections are `PatchedYamux`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._connections: WeakSet[PatchedYamux] = WeakSet()

    async def upgrade_connection(self, conn: ISecureConn, peer_id: ID) -> PatchedYamux:
        """Negotiate the muxer. The original builds its own, whichever class was registered."""
        await super().upgrade_connection(conn, peer_id)
        return PatchedYamux(conn, peer_id, self._connections)


class DisabledAutoConnector(AutoConnector):
    """An auto-connector that dials nobody, since libp2p's cannot be switched off."""

    async def maybe_connect(self) -> None:
        """Do nothing. The original dials up to 200 stored peers whenever one leaves."""


def _remote_address(self: TrioTCPStream) -> tuple[str, int] | None:
    """Return the peer's IP address and port. The original has none for IPv6."""
    try:
        ip, port, *_ = self.stream.socket.getpeername()
    except OSError:
        return None
    return ip, port


class PatchedSwarm(Swarm):
    """A swarm that gates inbound sockets, and dials several of a peer's addresses at once."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        libp2p_limits.bound_libp2p_reads()
        TrioTCPStream.get_remote_address = _remote_address  # type: ignore[method-assign]
        BoundedPeerStore.adopt(self.peerstore, self)
        self.auto_connector = DisabledAutoConnector(self)
        self._gater = ConnectionGater()
        self._dial_locks: WeakValueDictionary[ID, trio.Lock] = WeakValueDictionary()

    async def accept(self, socket: trio.SocketStream) -> None:
        """Serve one inbound connection, in place of `listen`.

        That shares a taken port through SO_REUSEPORT, outlives cancellation, and turns everybody
        away once 250 connections have come and gone.
        """
        try:
            with self._gater.admitted(socket.socket.getpeername()[0]):
                raw = RawConnection(TrioTCPStream(socket), False)
                connection = await self.upgrade_inbound_raw_conn(raw, Multiaddr(""))
                await cast(PatchedYamux, connection).event_closed.wait()
        except PeerError as error:
            logger.debug("Turned a connection away: %s.", error)
        except Exception:
            logger.debug("An inbound handshake failed", exc_info=True)

    async def dial_peer(self, peer_id: ID) -> list[INetConn]:
        """Connect to a peer.

        The original tries one address, with no timeout, and then will not redial for a minute.
        """
        async with self._dial_locks.setdefault(peer_id, trio.Lock()):
            if not self._open_connections(peer_id):
                await self._race_addresses(peer_id)
        if connections := self._open_connections(peer_id):
            return connections
        raise SwarmException(f"no address of {peer_id} answered")

    def _open_connections(self, peer_id: ID) -> list[INetConn]:
        return [each for each in self.get_connections(peer_id) if not each.muxed_conn.is_closed]

    async def _race_addresses(self, peer_id: ID) -> None:
        async def attempt(address: str, failed: trio.Event) -> None:
            try:
                await self.dial_addr(Multiaddr(address), peer_id)
            except Exception:
                logger.debug("Dialling %s failed", address, exc_info=True)
                failed.set()
            else:
                nursery.cancel_scope.cancel()

        with trio.move_on_after(DIAL_TIMEOUT_S):
            async with trio.open_nursery() as nursery:
                for address in self._addresses_to_dial(peer_id)[:MAX_DIALLED_ADDRESSES]:
                    failed = trio.Event()
                    nursery.start_soon(attempt, address, failed)
                    with trio.move_on_after(DIAL_STAGGER_S):
                        await failed.wait()

    def _addresses_to_dial(self, peer_id: ID) -> list[str]:
        """Alternate stored addresses with signed ones, since anyone can store wrong ones."""
        addresses, signed = [], signed_addresses(self.peerstore, peer_id)
        with suppress(PeerStoreError):
            for pair in zip_longest(reversed(self.peerstore.addrs(peer_id)), signed):
                for address in (each for each in pair if each is not None):
                    with suppress(Exception):
                        addresses.append(str(address).partition("/p2p/")[0])
        return [address for address in dict.fromkeys(addresses) if address]


class PatchedHost(BasicHost):
    """A host that bounds each peer's streams, and survives errors in their handlers."""

    def __init__(self, swarm: Swarm, addresses: list[Multiaddr]) -> None:
        self._addresses = [address.encapsulate(f"/p2p/{swarm.self_id}") for address in addresses]
        self._inbound_streams: Counter[ID] = Counter()
        self._openings: RateLimiter[ID] = RateLimiter(STREAM_OPENINGS)
        self._probes: RateLimiter[ID] = RateLimiter(libp2p_limits.PROBES)
        # Identify's push is left out: it would store whatever a peer says of itself.
        protocols: OrderedDict[TProtocol, StreamHandlerFn] = OrderedDict()
        protocols[identify.ID] = self._answer_identify
        protocols[ping.ID] = partial(libp2p_limits.answer_pings, self._probes)
        super().__init__(
            swarm, default_protocols=protocols, disable_identify_address_discovery=True
        )

    async def _answer_identify(self, stream: INetStream) -> None:
        if not self._probes.try_acquire(stream.muxed_conn.peer_id):
            raise PeerError("too many identify requests")
        with trio.fail_after(libp2p_limits.PROBE_TIMEOUT_S):
            await identify.identify_handler_for(self, use_varint_format=True)(stream)

    def get_addrs(self) -> list[Multiaddr]:
        """Return our addresses. The original knows only its listeners, and reparses them."""
        return list(self._addresses)

    def _schedule_identify(self, peer_id: ID, *, reason: str) -> None:
        """Do nothing: identify's task outlives the host, and signed records carry addresses."""

    async def _swarm_stream_handler(self, net_stream: INetStream) -> None:
        """Serve a stream, within limits. In the original a handler's error ends the process."""
        peer = net_stream.muxed_conn.peer_id
        self._inbound_streams[peer] += 1
        try:
            is_one_too_many = self._inbound_streams[peer] > MAX_INBOUND_STREAMS_PER_PEER
            if is_one_too_many or not self._openings.try_acquire(peer):
                await net_stream.reset()
            else:
                await super()._swarm_stream_handler(net_stream)
        except Exception:
            logger.debug("A stream from %s failed", peer, exc_info=True)
            await net_stream.reset()
        finally:
            self._inbound_streams -= Counter([peer])


class PatchedManager(TrioManager):
    """A runner of libp2p's services that survives errors in their tasks."""

    def run_task(self, async_fn: Callable[..., Any], *args: Any, **options: Any) -> None:
        """Run a task, and log its error. In the original any error ends the process."""

        async def contained() -> None:
            try:
                await async_fn(*args)
            except Exception:
                logger.debug("A libp2p task failed", exc_info=True)

        if options.get("daemon") or options.get("_internal"):
            super().run_task(async_fn, *args, **options)
        else:
            super().run_task(contained, **options)

    async def _task_spawner(self) -> None:
        """Do nothing. The original wakes ten times a second, with no work."""


class PatchedDHT(KadDHT):
    """A Kademlia DHT that serves only lookups and pings, within a rate and a time limit."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._queries: RateLimiter[ID] = RateLimiter(libp2p_limits.DHT_QUERIES)

    async def handle_stream(self, stream: INetStream) -> None:
        # The original waits for ever on a silent stream, and one peer can fill its 12 slots.
        filtered = cast(INetStream, libp2p_limits.FilteredDhtStream(stream, self._queries))
        with trio.move_on_after(DHT_STREAM_TIMEOUT_S) as waiting:
            await self._do_handle_stream(filtered)
        if waiting.cancelled_caught:
            await stream.reset()
        # It also files the caller before reading its address, and so forgets a newcomer.
        await self.add_peer(stream.muxed_conn.peer_id)
