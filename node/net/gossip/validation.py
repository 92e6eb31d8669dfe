"""Reading and validating what peers send on their gossip streams, cheapest check first.

A peer that sends too fast is read more slowly, and never penalised: it may only be forwarding.
"""

import logging
from collections import Counter
from contextlib import suppress

import trio
from google.protobuf.message import DecodeError
from libp2p.abc import INetStream
from libp2p.peer.id import ID
from libp2p.pubsub.pb import rpc_pb2
from libp2p.pubsub.utils import maybe_consume_signed_record
from libp2p.pubsub.validators import PUBSUB_SIGNING_PREFIX
from nacl.exceptions import CryptoError
from nacl.signing import VerifyKey

from node.net import wire
from node.net.gossip.pubsub import PatchedPubsub
from node.net.gossip.router import PatchedRouter
from node.net.gossip.scoring import AuthorRateLimiter, HandlerSlots
from node.net.interface import MAX_GOSSIP_BYTES, GossipHandler, GossipVerdict, UnreachableError
from node.net.peer_id import ED25519_PREFIX
from node.net.rate_limits import BoundedMap, Rate, RateLimiter
from protocol.codec import decode
from protocol.errors import PeerError
from protocol.messages import Envelope, later_version

logger = logging.getLogger(__name__)

MESSAGES = Rate(per_s=100, burst=1000)
CONTROLS = Rate(per_s=50, burst=500)
BYTES = Rate(per_s=2**20, burst=16 * 2**20)
MAX_STREAMS_PER_PEER = 8
MAX_RPC_BYTES = 2**20
MAX_RPC_PARTS = 1024
MAX_RPC_MESSAGE_IDS = 32_768
MAX_TOPIC_CHARACTERS = 256
MAX_MESSAGE_IDS = 512  # That are read of one IHAVE or IWANT.
MAX_SEEN = 32_768
HANDLER_TIMEOUT_S = 60
_MAX_OVERHEAD_BYTES = 1024
_MAX_RECORD_BYTES = 16 * 1024
_AUTHOR_BYTES = len(ED25519_PREFIX) + 32
_SEQNO_BYTES = 8
_READ_BYTES = 64 * 1024


class GossipValidator:
    """The reader of inbound gossip, which forwards a message only if its handler accepts it."""

    def __init__(self, pubsub: PatchedPubsub, router: PatchedRouter) -> None:
        self.handlers: dict[str, GossipHandler] = {}
        self._pubsub = pubsub
        self._router = router
        self._own_id = pubsub.my_id.to_bytes()
        self._streams: Counter[ID] = Counter()
        self._messages: RateLimiter[ID] = RateLimiter(MESSAGES)
        self._controls: RateLimiter[ID] = RateLimiter(CONTROLS)
        self._bytes: RateLimiter[ID] = RateLimiter(BYTES)
        self._authors = AuthorRateLimiter()
        self._slots = HandlerSlots()
        self._seen: BoundedMap[bytes, None] = BoundedMap(MAX_SEEN)

    async def handle_stream(self, stream: INetStream) -> None:
        """Read a peer's stream until it has ended and its messages have been validated."""
        peer = stream.muxed_conn.peer_id
        async with trio.open_nursery() as nursery:
            self._streams[peer] += 1
            try:
                if self._streams[peer] <= MAX_STREAMS_PER_PEER:
                    await self._read_rpcs(stream, nursery)
            except UnreachableError:
                pass
            except PeerError as error:
                await self._router.penalise(peer, str(error))
            finally:
                self._streams -= Counter([peer])
            await stream.reset()

    async def _read_rpcs(self, stream: INetStream, nursery: trio.Nursery) -> None:
        peer, frames = stream.muxed_conn.peer_id, _FrameReader(wire.Channel(stream))
        while True:
            frame = await frames.next()
            await self._bytes.acquire(peer, len(frame))
            rpc = _parse(frame)
            if self._router.is_graylisted(peer):
                await self._messages.acquire(peer, len(rpc.publish))
                rpc.ClearField("publish")
            for message in rpc.publish:
                await self._messages.acquire(peer)
                await self._handle_message(peer, message, nursery)
            if rpc.subscriptions or rpc.senderRecord or rpc.control.ByteSize() or not rpc.publish:
                await self._handle_controls(stream, rpc)

    async def _handle_message(
        self, peer: ID, message: rpc_pb2.Message, nursery: trio.Nursery
    ) -> None:
        if self._router.is_graylisted(peer):
            return
        # An unknown topic may be a later release's, with rules of its own.
        if message.topicIDs and self.handlers.keys().isdisjoint(message.topicIDs):
            return
        if error := _format_error(message):
            await self._reject(peer, message, error)
            return
        message_id = message.from_id + message.seqno
        if not self._wants(message_id):
            return
        if error := _authorship_error(message):
            await self._reject(peer, message, error)
            return
        await self._slots.acquire(peer.to_bytes())
        # Only now does it count as seen, or a busy forwarder could hold it back from the others.
        if not self._wants(message_id):
            self._slots.release(peer.to_bytes())
            return
        self._seen.put(message_id, None)
        self._authors.count(message.from_id, int.from_bytes(message.seqno))
        # A copy, since a part keeps its whole RPC in memory.
        nursery.start_soon(
            self._validate, peer, rpc_pb2.Message.FromString(message.SerializeToString())
        )

    def _wants(self, message_id: bytes) -> bool:
        author, seqno = message_id[:_AUTHOR_BYTES], message_id[_AUTHOR_BYTES:]
        return (
            len(seqno) == _SEQNO_BYTES
            and message_id not in self._seen
            and author != self._own_id
            and self._authors.has_room(author, int.from_bytes(seqno))
        )

    async def _validate(self, peer: ID, message: rpc_pb2.Message) -> None:
        topic = message.topicIDs[0]
        verdict, reason = GossipVerdict.IGNORE, f"an invalid message on {topic}"
        try:
            with trio.move_on_after(HANDLER_TIMEOUT_S):
                verdict = await self.handlers[topic](message.data)
        except PeerError as error:
            verdict, reason = GossipVerdict.REJECT, str(error)
        except Exception:
            logger.exception("The handler of topic %s failed", topic)
        finally:
            self._slots.release(peer.to_bytes())
        if verdict is GossipVerdict.ACCEPT:
            await self._router.publish(peer, message)
        elif verdict is GossipVerdict.REJECT:
            await self._reject(peer, message, reason)

    async def _reject(self, peer: ID, message: rpc_pb2.Message, reason: str) -> None:
        """Penalise the forwarder, unless the message is of a version with rules unknown here."""
        if later_version(message.data) is None:
            await self._router.penalise(peer, reason)

    async def _handle_controls(self, stream: INetStream, rpc: rpc_pb2.RPC) -> None:
        peer, router, control = stream.muxed_conn.peer_id, self._router, rpc.control

        async def wait_for_rate_limit() -> None:
            await self._controls.acquire(peer)
            # Whatever is filed under a peer that has gone would stay for ever.
            if stream.muxed_conn.is_closed:
                raise UnreachableError(f"peer {peer} hung up")

        await wait_for_rate_limit()
        if len(rpc.senderRecord) <= _MAX_RECORD_BYTES:
            maybe_consume_signed_record(rpc, self._pubsub.host, peer)
        for subscription in rpc.subscriptions:
            await wait_for_rate_limit()
            if len(subscription.topicid) <= MAX_TOPIC_CHARACTERS:
                self._pubsub.handle_subscription(peer, subscription)
                if subscription.subscribe:
                    await self._charge_for(peer, router.recent_messages(subscription.topicid))
        for graft in control.graft:
            await wait_for_rate_limit()
            if graft.topicID in router.mesh and not router.is_graylisted(peer):
                await router.handle_graft(graft, peer)
        for prune in control.prune:
            await wait_for_rate_limit()
            if prune.topicID in router.mesh:
                await router.handle_prune(prune, peer)
        for ihave in control.ihave:
            await wait_for_rate_limit()
            if ihave.topicID in router.mesh and not router.is_graylisted(peer):
                wanted = list(filter(self._wants, ihave.messageIDs[:MAX_MESSAGE_IDS]))
                if wanted:
                    await router.emit_iwant(wanted, peer)
        for iwant in control.iwant:
            await wait_for_rate_limit()
            for message_id in dict.fromkeys(iwant.messageIDs[:MAX_MESSAGE_IDS]):
                if message := router.mcache.get(message_id):
                    await self._charge_for(peer, [message])
                    router.send_message(peer, message)

    async def _charge_for(self, peer: ID, messages: list[rpc_pb2.Message]) -> None:
        """Count what a peer makes this node send against that peer's rates."""
        await self._messages.acquire(peer, len(messages))
        await self._bytes.acquire(peer, sum(message.ByteSize() for message in messages))


class _FrameReader:
    """A reader of varint-prefixed frames. It buffers, since each read through libp2p is slow."""

    def __init__(self, channel: wire.Channel) -> None:
        self._channel = channel
        self._buffer = bytearray()

    async def next(self) -> bytes:
        await trio.lowlevel.checkpoint()
        size = 0
        for index in range(MAX_RPC_BYTES.bit_length() // 7 + 1):
            (byte,) = await self._read(1)
            size |= (byte & 0x7F) << 7 * index
            if byte < 0x80 and size <= MAX_RPC_BYTES:
                return await self._read(size)
            if size > MAX_RPC_BYTES:
                break
        raise PeerError(f"an RPC is over {MAX_RPC_BYTES} bytes")

    async def _read(self, size: int) -> bytes:
        while len(self._buffer) < size:
            self._buffer += await self._channel.receive_some(_READ_BYTES)
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data


def _parse(frame: bytes) -> rpc_pb2.RPC:
    """Decode an RPC and bound its parts: an empty one is 2 bytes on the wire, 100 in memory."""
    try:
        rpc = rpc_pb2.RPC.FromString(frame)
    except DecodeError:
        raise PeerError("an RPC is malformed") from None
    control = rpc.control
    parts = len(rpc.publish) + len(rpc.subscriptions) + len(control.graft) + len(control.prune)
    if parts + len(control.ihave) + len(control.iwant) > MAX_RPC_PARTS:
        raise PeerError("an RPC has too many parts")
    message_ids = [ihave.messageIDs for ihave in control.ihave]
    message_ids += [iwant.messageIDs for iwant in control.iwant]
    if sum(map(len, message_ids)) > MAX_RPC_MESSAGE_IDS:
        raise PeerError("an RPC names too many messages")
    return rpc


def _format_error(message: rpc_pb2.Message) -> str | None:
    size = len(message.data)
    if size > MAX_GOSSIP_BYTES or message.ByteSize() > size + _MAX_OVERHEAD_BYTES:
        return "a message is too long"
    if len(message.topicIDs) != 1 or len(message.seqno) != _SEQNO_BYTES:
        return "a message lacks one topic and a number"
    if len(message.from_id) != _AUTHOR_BYTES or not message.from_id.startswith(ED25519_PREFIX):
        return "a message's author has no Ed25519 key"
    return None


def _authorship_error(message: rpc_pb2.Message) -> str | None:
    key = message.from_id.removeprefix(ED25519_PREFIX)
    # Or fresh keys could each publish one valid envelope again, and have it relayed without end.
    with suppress(PeerError):
        if decode(message.data, Envelope).sender != key:
            return "an envelope was published by another than its signer"
    signed = rpc_pb2.Message(
        data=message.data, topicIDs=message.topicIDs, from_id=message.from_id, seqno=message.seqno
    )
    try:
        content = PUBSUB_SIGNING_PREFIX.encode() + signed.SerializeToString()
        VerifyKey(key).verify(content, message.signature)
    except CryptoError:
        return "a message is badly signed"
    return None
