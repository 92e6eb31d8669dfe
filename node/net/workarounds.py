"""Every departure from py-libp2p 0.8.1. Each override names the fault that it mends.

They lean on private parts of that release, which is why it is pinned exactly.
"""

import logging
import struct
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, cast
from weakref import WeakValueDictionary

import trio
from libp2p.abc import IMuxedStream, INetConn, INetStream, ISecureConn
from libp2p.host.basic_host import BasicHost
from libp2p.host.exceptions import StreamFailure
from libp2p.io.trio import TrioTCPStream
from libp2p.kad_dht.kad_dht import KadDHT
from libp2p.network.auto_connector import AutoConnector
from libp2p.network.connection import swarm_connection
from libp2p.network.connection.raw_connection import RawConnection
from libp2p.network.exceptions import SwarmException
from libp2p.network.swarm import Swarm
from libp2p.peer.id import ID
from libp2p.peer.peerstore import PeerStoreError
from libp2p.pubsub.gossipsub import GossipSub
from libp2p.pubsub.pb import rpc_pb2
from libp2p.pubsub.pubsub import Pubsub
from libp2p.pubsub.rpc_queue import RpcQueue
from libp2p.stream_muxer.exceptions import MuxedStreamError
from libp2p.stream_muxer.yamux import yamux
from libp2p.tools.anyio_service import TrioManager
from libp2p.transport.upgrader import TransportUpgrader
from multiaddr import Multiaddr

logger = logging.getLogger(__name__)

DIAL_TIMEOUT_S = 15
DIAL_STAGGER_S = 1
MAX_DIALLED_ADDRESSES = 8
PING_INTERVAL_S = 15
MAX_MISSED_PINGS = 3
DHT_STREAM_TIMEOUT_S = 30
MAX_INBOUND_STREAMS_PER_PEER = 64
MAX_GOSSIP_BACKLOG = 512
STREAM_WINDOW_BYTES = 2 * 1024 * 1024
MAX_UNREAD_BYTES = 128 * 1024 * 1024
MAX_UNSENT_BYTES = 8 * 1024 * 1024
_UNSENT_DATA_BYTES = 512 * 1024
_WINDOW_POLL_S = 0.005
_FRAME_DATA_BYTES = 65_507  # With Yamux's header and Noise's tag, exactly one Noise message.


def silence_libp2p_logs() -> None:
    """With no handler, its warnings fall through to stderr. LIBP2P_DEBUG still shows them."""
    library = logging.getLogger("libp2p")
    if not library.handlers:
        library.addHandler(logging.NullHandler())
    # This module calls `logging.debug`, which gives the root logger a handler on stderr.
    vars(swarm_connection)["logging"] = logging.getLogger(swarm_connection.__name__)


class MendedStream(yamux.YamuxStream):
    _writing: trio.Lock
    _consumed_bytes = 0
    _window_bytes = yamux.DEFAULT_WINDOW_SIZE

    @classmethod
    def adopt(cls, stream: IMuxedStream) -> "MendedStream":
        # Yamux builds its streams by name, in the middle of its read loop.
        stream.__class__ = cls
        mended = cast(MendedStream, stream)
        mended._writing = trio.Lock()
        return mended

    async def write(self, data: bytes) -> None:
        """The original fails when the reader pauses for 5 s. Callers set their own limits."""
        rest = memoryview(data)
        async with self._writing:
            while rest:
                if self.closed or self.send_closed:
                    raise MuxedStreamError("Stream is closed for sending")
                size = min(len(rest), self.send_window, _FRAME_DATA_BYTES)
                if size <= 0:
                    await trio.sleep(_WINDOW_POLL_S)
                    continue
                self.send_window -= size
                header = _frame_header(yamux.TYPE_DATA, 0, self.stream_id, size)
                await self.conn._write_frame(header + rest[:size])
                rest = rest[size:]

    async def _auto_tune_and_send_window_update(self, *, bytes_read: int = 0) -> None:
        """The original sends a frame for every read, even of one byte."""
        self._consumed_bytes += bytes_read
        if self._consumed_bytes >= self._window_bytes // 4:
            increment = self._consumed_bytes + STREAM_WINDOW_BYTES - self._window_bytes
            self._consumed_bytes, self._window_bytes = 0, STREAM_WINDOW_BYTES
            await self.send_window_update(increment)

    async def close(self) -> None:
        """A cancelled DHT query leaves its stream open, and the 257th stream never opens."""
        with trio.CancelScope(shield=True):
            await super().close()

    async def reset(self) -> None:
        """The original keeps unread bytes for over a minute."""
        await super().reset()
        self.conn.stream_buffers.get(self.stream_id, bytearray()).clear()


class MendedYamux(yamux.Yamux):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._unsent = bytearray()
        self._has_unsent = trio.Event()
        self._has_room = trio.Event()

    async def open_stream(self) -> MendedStream:
        return MendedStream.adopt(await super().open_stream())

    async def accept_stream(self) -> MendedStream:
        return MendedStream.adopt(await super().accept_stream())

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
        """The original buffers without limit whatever a peer sends beyond its window."""
        if length + sum(map(len, self.stream_buffers.values())) > MAX_UNREAD_BYTES:
            raise trio.TooSlowError  # The one error on which the read loop hangs up.
        return await super()._read_data_body(length)

    async def _measure_rtt_loop(self) -> None:
        """The original ignores unanswered pings, so a frozen peer stays connected for ever."""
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


class MendedUpgrader(TransportUpgrader):
    async def upgrade_connection(self, conn: ISecureConn, peer_id: ID) -> MendedYamux:
        """The original builds its own Yamux, whichever class was registered."""
        await super().upgrade_connection(conn, peer_id)
        return MendedYamux(conn, peer_id)


class IdleConnector(AutoConnector):
    async def maybe_connect(self) -> None:
        """The original dials up to 200 stored peers whenever one leaves, and has no off switch."""


class MendedSwarm(Swarm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.auto_connector = IdleConnector(self)
        self._dial_locks: WeakValueDictionary[ID, trio.Lock] = WeakValueDictionary()

    async def accept(self, socket: trio.SocketStream) -> None:
        """Serve one inbound connection, in place of `listen`.

        That shares a taken port through SO_REUSEPORT, outlives cancellation, and turns everybody
        away once 250 connections have come and gone.
        """
        try:
            raw = RawConnection(TrioTCPStream(socket), False)
            connection = await self.upgrade_inbound_raw_conn(raw, Multiaddr(""))
        except Exception:
            logger.debug("An inbound handshake failed", exc_info=True)
            return
        await cast(MendedYamux, connection).event_closed.wait()

    async def dial_peer(self, peer_id: ID) -> list[INetConn]:
        """The original tries one address, with no timeout, then shuns the peer for a minute."""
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

        try:
            known = [str(each).partition("/p2p/")[0] for each in self.peerstore.addrs(peer_id)]
        except (PeerStoreError, ValueError, LookupError):
            return
        with trio.move_on_after(DIAL_TIMEOUT_S):
            async with trio.open_nursery() as nursery:
                for address in list(dict.fromkeys(reversed(known)))[:MAX_DIALLED_ADDRESSES]:
                    failed = trio.Event()
                    nursery.start_soon(attempt, address, failed)
                    with trio.move_on_after(DIAL_STAGGER_S):
                        await failed.wait()


class MendedHost(BasicHost):
    def __init__(self, swarm: Swarm, addresses: list[Multiaddr]) -> None:
        self._addresses = [address.encapsulate(f"/p2p/{swarm.self_id}") for address in addresses]
        self._inbound_streams: Counter[ID] = Counter()
        super().__init__(swarm, disable_identify_address_discovery=True)

    def get_addrs(self) -> list[Multiaddr]:
        """The original knows only its own listeners, and parses them again for each message."""
        return list(self._addresses)

    def _schedule_identify(self, peer_id: ID, *, reason: str) -> None:
        """Identify runs as a task that outlives the host. Signed records carry the addresses."""

    async def _swarm_stream_handler(self, net_stream: INetStream) -> None:
        """In the original, streams are unbounded and an error in any handler ends the process."""
        peer = net_stream.muxed_conn.peer_id
        self._inbound_streams[peer] += 1
        try:
            if self._inbound_streams[peer] > MAX_INBOUND_STREAMS_PER_PEER:
                await net_stream.reset()
            else:
                await super()._swarm_stream_handler(net_stream)
        except Exception:
            logger.debug("A stream from %s failed", peer, exc_info=True)
            await net_stream.reset()
        finally:
            self._inbound_streams -= Counter([peer])


class MendedManager(TrioManager):
    def run_task(self, async_fn: Callable[..., Any], *args: Any, **options: Any) -> None:
        """An error in any task, such as checking a malformed gossip key, ends the process."""

        async def contained() -> None:
            try:
                await async_fn(*args)
            except Exception:
                logger.debug("A libp2p task failed", exc_info=True)

        if options.get("daemon") or options.get("_internal"):
            super().run_task(async_fn, *args, **options)
        else:
            super().run_task(contained, **options)


class MendedDHT(KadDHT):
    async def handle_stream(self, stream: INetStream) -> None:
        # The original waits for ever on a silent stream, and has only 12 places for them.
        with trio.move_on_after(DHT_STREAM_TIMEOUT_S) as waiting:
            await super().handle_stream(stream)
        if waiting.cancelled_caught:
            await stream.reset()
        # It also files the caller before reading its address, and so forgets a newcomer.
        await self.add_peer(stream.muxed_conn.peer_id)


class MendedRouter(GossipSub):
    def _perform_opportunistic_grafting(
        self, topic: str, peers_to_graft: defaultdict[ID, list[str]]
    ) -> int:
        """With equal scores the original grafts and prunes until backoffs empty the mesh."""
        return 0

    async def _emit_control_msgs(
        self,
        peers_to_graft: dict[ID, list[str]],
        peers_to_prune: dict[ID, list[str]],
        peers_to_gossip: dict[ID, dict[str, list[bytes]]],
    ) -> None:
        """The original also sends each peer the grafts and prunes meant for those before it."""
        for peer, topics in peers_to_graft.items():
            for topic in topics:
                await self.emit_graft(topic, peer)
        for peer, topics in peers_to_prune.items():
            for topic in topics:
                await self.emit_prune(topic, peer, do_px=False, is_unsubscribe=False)
        await super()._emit_control_msgs({}, {}, peers_to_gossip)

    def _get_peers_to_send(
        self, topic_ids: Iterable[str], msg_forwarder: ID, origin: ID, msg_id: bytes | None = None
    ) -> Iterable[ID]:
        """The original lacks 1.1's flood publishing, so an unformed mesh loses our own messages."""
        if self.pubsub is None or origin != self.pubsub.my_id:
            return super()._get_peers_to_send(topic_ids, msg_forwarder, origin, msg_id)
        return {peer for topic in topic_ids for peer in self.pubsub.peer_topics.get(topic, ())}


class MendedPubsub(Pubsub):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._being_judged: set[bytes] = set()
        # Counting from the time in seconds reuses numbers after a restart, which peers drop.
        self.counter = time.time_ns()

    async def run(self) -> None:
        """The original leaves a thread behind."""
        try:
            await super().run()
        finally:
            self.seen_messages.stop()

    async def push_msg(self, msg_forwarder: ID, msg: rpc_pb2.Message) -> None:
        """The original marks a message seen only once it is judged, so copies are judged too."""
        name = self.get_message_id(msg)
        backlogged = len(self._being_judged) >= MAX_GOSSIP_BACKLOG and msg_forwarder != self.my_id
        if backlogged or name in self._being_judged:
            return
        self._being_judged.add(name)
        try:
            await super().push_msg(msg_forwarder, msg)
        finally:
            self._being_judged.remove(name)
            # With adaptive gossip off, nothing reads or trims this list of every delivery.
            cast(GossipSub, self.router).recent_message_deliveries.clear()

    async def validate_msg(self, msg_forwarder: ID, msg: rpc_pb2.Message) -> None:
        """The original has the handlers judge this node's own messages too."""
        if msg.from_id != self.my_id.to_bytes():
            await super().validate_msg(msg_forwarder, msg)

    async def write_msg(self, stream: INetStream, rpc_msg: rpc_pb2.RPC) -> bool:
        """The original attaches our signed addresses to every message, for the peer to verify."""
        if not rpc_msg.subscriptions:
            rpc_msg.ClearField("senderRecord")
        return await super().write_msg(stream, rpc_msg)

    async def _handle_new_peer(self, peer_id: ID) -> None:
        """The original gives up for good on a peer that once fails to negotiate the stream."""
        try:
            await super()._handle_new_peer(peer_id)
        except StreamFailure as error:
            raise SwarmException("libp2p retries after this kind of error") from error

    async def handle_sending_messages(
        self, peer_id: ID, stream: INetStream, queue: RpcQueue
    ) -> None:
        # The original holds 32 messages, and drops the rest of a burst.
        queue._queue.max_size = MAX_GOSSIP_BACKLOG
        # It never announces a topic that was joined while its greeting was being written.
        queue.push(self.get_hello_packet())
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._replace_when_dead, peer_id, stream, queue)
            await super().handle_sending_messages(peer_id, stream, queue)
            nursery.cancel_scope.cancel()

    async def _replace_when_dead(self, peer_id: ID, stream: INetStream, queue: RpcQueue) -> None:
        """The original keeps a dead stream if the peer has already connected again."""
        await cast(MendedYamux, stream.muxed_conn).event_closed.wait()
        queue.close()
        if self.peers.get(peer_id) is stream:
            self._handle_dead_peer(peer_id)

    def _forget_all_subscriptions(self, peer_id: ID) -> None:
        """The original forgets them with one lost stream, though they are never sent again."""
        if self._peer_is_connected(peer_id):
            # The next stream then starts with the recent messages, which this one may have lost.
            self._replayed_recent_topics.pop(peer_id, None)
        else:
            super()._forget_all_subscriptions(peer_id)
