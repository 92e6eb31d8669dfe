"""Everything that peers send on their gossip streams, from the cheapest check to the dearest.

A peer that sends too fast is read more slowly, and never blamed for it: it may only be forwarding.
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
from node.net.gossip.scoring import Authors, HandlerSlots
from node.net.interface import MAX_GOSSIP_BYTES, GossipHandler, GossipVerdict, UnreachableError
from node.net.peer_id import ED25519_PREFIX
from node.net.rate_limits import Allowances, Rate, Recent
from protocol.codec import decode
from protocol.errors import PeerError
from protocol.messages import Envelope

logger = logging.getLogger(__name__)

MESSAGES = Rate(per_s=100, burst=1000)
CONTROLS = Rate(per_s=50, burst=500)
BYTES = Rate(per_s=2**20, burst=16 * 2**20)
MAX_STREAMS_PER_PEER = 8
MAX_RPC_BYTES = 2**20
MAX_RPC_PARTS = 1024
MAX_RPC_NAMES = 32_768
MAX_TOPIC_CHARACTERS = 256
MAX_NAMES = 512  # That are read of one IHAVE or IWANT.
MAX_SEEN = 32_768
HANDLER_TIMEOUT_S = 60
_MAX_WRAPPING_BYTES = 1024
_MAX_RECORD_BYTES = 16 * 1024
_AUTHOR_BYTES = len(ED25519_PREFIX) + 32
_NUMBER_BYTES = 8
_READ_BYTES = 64 * 1024


class Intake:
    def __init__(self, pubsub: PatchedPubsub, router: PatchedRouter) -> None:
        self.handlers: dict[str, GossipHandler] = {}
        self._pubsub = pubsub
        self._router = router
        self._own_name = pubsub.my_id.to_bytes()
        self._streams: Counter[ID] = Counter()
        self._messages: Allowances[ID] = Allowances(MESSAGES)
        self._controls: Allowances[ID] = Allowances(CONTROLS)
        self._bytes: Allowances[ID] = Allowances(BYTES)
        self._authors = Authors()
        self._slots = HandlerSlots()
        self._seen: Recent[bytes, None] = Recent(MAX_SEEN)

    async def read(self, stream: INetStream) -> None:
        """Returns once the stream has ended and its messages have been judged."""
        peer = stream.muxed_conn.peer_id
        async with trio.open_nursery() as judges:
            self._streams[peer] += 1
            try:
                if self._streams[peer] <= MAX_STREAMS_PER_PEER:
                    await self._read_rpcs(stream, judges)
            except UnreachableError:
                pass
            except PeerError as error:
                await self._router.blame(peer, str(error))
            finally:
                self._streams -= Counter([peer])
            await stream.reset()

    async def _read_rpcs(self, stream: INetStream, judges: trio.Nursery) -> None:
        peer, frames = stream.muxed_conn.peer_id, _Frames(wire.Channel(stream))
        while True:
            frame = await frames.next()
            await self._bytes.pace(peer, len(frame))
            rpc = _parse(frame)
            if self._router.is_shunned(peer):
                await self._messages.pace(peer, len(rpc.publish))
                rpc.ClearField("publish")
            for message in rpc.publish:
                await self._messages.pace(peer)
                await self._take(peer, message, judges)
            if rpc.subscriptions or rpc.senderRecord or rpc.control.ByteSize() or not rpc.publish:
                await self._take_controls(stream, rpc)

    async def _take(self, peer: ID, message: rpc_pb2.Message, judges: trio.Nursery) -> None:
        if self._router.is_shunned(peer):
            return
        if fault := _fault_in_form(message):
            await self._router.blame(peer, fault)
            return
        name = message.from_id + message.seqno
        if message.topicIDs[0] not in self.handlers or not self._wants(name):
            return
        if fault := _fault_in_authorship(message):
            await self._router.blame(peer, fault)
            return
        await self._slots.acquire(peer.to_bytes())
        # Only now does it count as seen, or a busy forwarder could hold it back from the others.
        if not self._wants(name):
            self._slots.release(peer.to_bytes())
            return
        self._seen.put(name, None)
        self._authors.count(message.from_id, int.from_bytes(message.seqno))
        # A copy, since a part keeps its whole RPC in memory.
        judges.start_soon(
            self._judge, peer, rpc_pb2.Message.FromString(message.SerializeToString())
        )

    def _wants(self, name: bytes) -> bool:
        author, number = name[:_AUTHOR_BYTES], name[_AUTHOR_BYTES:]
        return (
            len(number) == _NUMBER_BYTES
            and name not in self._seen
            and author != self._own_name
            and self._authors.has_room(author, int.from_bytes(number))
        )

    async def _judge(self, peer: ID, message: rpc_pb2.Message) -> None:
        topic = message.topicIDs[0]
        judgement, reason = GossipVerdict.IGNORE, f"an invalid message on {topic}"
        try:
            with trio.move_on_after(HANDLER_TIMEOUT_S):
                judgement = await self.handlers[topic](message.data)
        except PeerError as error:
            judgement, reason = GossipVerdict.REJECT, str(error)
        except Exception:
            logger.exception("The handler of topic %s failed", topic)
        finally:
            self._slots.release(peer.to_bytes())
        if judgement is GossipVerdict.ACCEPT:
            await self._router.publish(peer, message)
        elif judgement is GossipVerdict.REJECT:
            await self._router.blame(peer, reason)

    async def _take_controls(self, stream: INetStream, rpc: rpc_pb2.RPC) -> None:
        peer, router, control = stream.muxed_conn.peer_id, self._router, rpc.control

        async def take_turn() -> None:
            await self._controls.pace(peer)
            # Whatever is filed under a peer that has gone would stay for ever.
            if stream.muxed_conn.is_closed:
                raise UnreachableError(f"peer {peer} hung up")

        await take_turn()
        if len(rpc.senderRecord) <= _MAX_RECORD_BYTES:
            maybe_consume_signed_record(rpc, self._pubsub.host, peer)
        for subscription in rpc.subscriptions:
            await take_turn()
            if len(subscription.topicid) <= MAX_TOPIC_CHARACTERS:
                self._pubsub.handle_subscription(peer, subscription)
                if subscription.subscribe:
                    await self._pay_for(peer, router.recent_messages(subscription.topicid))
        for graft in control.graft:
            await take_turn()
            if graft.topicID in router.mesh and not router.is_shunned(peer):
                await router.handle_graft(graft, peer)
        for prune in control.prune:
            await take_turn()
            if prune.topicID in router.mesh:
                await router.handle_prune(prune, peer)
        for offer in control.ihave:
            await take_turn()
            if offer.topicID in router.mesh and not router.is_shunned(peer):
                wanted = list(filter(self._wants, offer.messageIDs[:MAX_NAMES]))
                if wanted:
                    await router.emit_iwant(wanted, peer)
        for wish in control.iwant:
            await take_turn()
            for name in dict.fromkeys(wish.messageIDs[:MAX_NAMES]):
                if message := router.mcache.get(name):
                    await self._pay_for(peer, [message])
                    router.send_message(peer, message)

    async def _pay_for(self, peer: ID, messages: list[rpc_pb2.Message]) -> None:
        """What a peer makes this node send counts like what it sends."""
        await self._messages.pace(peer, len(messages))
        await self._bytes.pace(peer, sum(message.ByteSize() for message in messages))


class _Frames:
    """Varint-prefixed frames. A read through libp2p is dear, so each takes all that has come."""

    def __init__(self, channel: wire.Channel) -> None:
        self._channel = channel
        self._buffer = bytearray()

    async def next(self) -> bytes:
        await trio.lowlevel.checkpoint()
        size = 0
        for place in range(MAX_RPC_BYTES.bit_length() // 7 + 1):
            (byte,) = await self._take(1)
            size |= (byte & 0x7F) << 7 * place
            if byte < 0x80 and size <= MAX_RPC_BYTES:
                return await self._take(size)
            if size > MAX_RPC_BYTES:
                break
        raise PeerError(f"an RPC is over {MAX_RPC_BYTES} bytes")

    async def _take(self, size: int) -> bytes:
        while len(self._buffer) < size:
            self._buffer += await self._channel.receive_some(_READ_BYTES)
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data


def _parse(frame: bytes) -> rpc_pb2.RPC:
    """Empty parts take two bytes here, and fifty times that while they wait for their turn."""
    try:
        rpc = rpc_pb2.RPC.FromString(frame)
    except DecodeError:
        raise PeerError("an RPC is malformed") from None
    control = rpc.control
    parts = len(rpc.publish) + len(rpc.subscriptions) + len(control.graft) + len(control.prune)
    if parts + len(control.ihave) + len(control.iwant) > MAX_RPC_PARTS:
        raise PeerError("an RPC has too many parts")
    names = [offer.messageIDs for offer in control.ihave]
    names += [wish.messageIDs for wish in control.iwant]
    if sum(map(len, names)) > MAX_RPC_NAMES:
        raise PeerError("an RPC names too many messages")
    return rpc


def _fault_in_form(message: rpc_pb2.Message) -> str | None:
    size = len(message.data)
    if size > MAX_GOSSIP_BYTES or message.ByteSize() > size + _MAX_WRAPPING_BYTES:
        return "a message is too long"
    if len(message.topicIDs) != 1 or len(message.seqno) != _NUMBER_BYTES:
        return "a message lacks one topic and a number"
    if len(message.from_id) != _AUTHOR_BYTES or not message.from_id.startswith(ED25519_PREFIX):
        return "a message's author has no Ed25519 key"
    return None


def _fault_in_authorship(message: rpc_pb2.Message) -> str | None:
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
