"""Patches to py-libp2p 0.8.1's GossipSub router."""

import logging
from collections.abc import Iterable

from libp2p.peer.id import ID
from libp2p.pubsub.gossipsub import PROTOCOL_ID_V11, GossipSub
from libp2p.pubsub.pb import rpc_pb2

from node.net.gossip.scoring import PeerScores

logger = logging.getLogger(__name__)

MAX_BACKOFF_S = 60
MAX_QUEUED_BYTES = 2**20  # If all were as large as the next. Mixed sizes reach four times this.


class PatchedRouter(GossipSub):
    """A GossipSub router with bounded queues, which keeps graylisted peers out of its meshes."""

    def __init__(self) -> None:
        super().__init__(
            protocols=[PROTOCOL_ID_V11],
            degree=4,
            degree_low=3,
            degree_high=6,
            heartbeat_interval=1,
            # A small network has few other peers to graft meanwhile.
            prune_back_off=10,
            adaptive_gossip_enabled=False,
            eclipse_protection_enabled=False,
        )
        # The original scorer counts ignored messages as invalid, and forgets a peer that redials.
        self.scorer = None
        self.scores = PeerScores()

    def is_graylisted(self, peer: ID) -> bool:
        return self.scores.is_graylisted(peer.to_bytes())

    async def penalise(self, peer: ID, reason: str) -> None:
        """Count an invalid message against a peer, and prune the peer if that graylists it."""
        logger.debug("Rejected gossip from %s: %s", peer, reason)
        was_graylisted = self.is_graylisted(peer)
        self.scores.penalise(peer.to_bytes())
        if self.is_graylisted(peer) and not was_graylisted:
            logger.info("Ignoring gossip from %s for a while. Its last fault: %s.", peer, reason)
            for topic in [topic for topic, peers in self.mesh.items() if peer in peers]:
                self.mesh[topic].discard(peer)
                await self.emit_prune(topic, peer, do_px=False, is_unsubscribe=False)

    def _check_back_off(self, peer: ID, topic: str) -> bool:
        """Say whether to skip a peer. libp2p asks before every graft and every IHAVE."""
        return self.is_graylisted(peer) or super()._check_back_off(peer, topic)

    async def handle_graft(self, graft_msg: rpc_pb2.ControlGraft, sender_peer_id: ID) -> None:
        """Refuse a graft if the mesh is full.

        The original takes anyone and then prunes at random, so many keys crowd out the rest.
        """
        mesh = self.mesh.get(graft_msg.topicID, ())
        if sender_peer_id not in mesh and len(mesh) >= self.degree_high:
            await self.emit_prune(
                graft_msg.topicID, sender_peer_id, do_px=False, is_unsubscribe=False
            )
        else:
            await super().handle_graft(graft_msg, sender_peer_id)

    async def handle_prune(self, prune_msg: rpc_pb2.ControlPrune, sender_peer_id: ID) -> None:
        """Back off for a bounded time. The original has no bound, and dials the peers offered."""
        backoff_s = min(prune_msg.backoff, MAX_BACKOFF_S)
        bounded = rpc_pb2.ControlPrune(topicID=prune_msg.topicID, backoff=backoff_s)
        await super().handle_prune(bounded, sender_peer_id)

    def remove_peer(self, peer_id: ID) -> None:
        """Forget a peer, with its backoffs. The original keeps those for ever."""
        super().remove_peer(peer_id)
        for peers in self.back_off.values():
            peers.pop(peer_id, None)

    async def publish(self, msg_forwarder: ID, pubsub_msg: rpc_pb2.Message) -> None:
        """Cache and send a message. The original fills three more tables, two without limit."""
        self.mcache.put(pubsub_msg)
        origin = ID(pubsub_msg.from_id)
        for peer in self._get_peers_to_send(pubsub_msg.topicIDs, msg_forwarder, origin):
            self.send_message(peer, pubsub_msg)

    async def send_recent_messages(self, peer_id: ID, topic: str) -> None:
        """Queue a topic's cached messages for a peer.

        The original writes past the bounded queue, and waits for ever if nobody reads.
        """
        for message in self.recent_messages(topic):
            self.send_message(peer_id, message)

    def recent_messages(self, topic: str) -> list[rpc_pb2.Message]:
        return [self.mcache.msgs[message_id] for message_id in self.mcache.window(topic)]

    def send_message(self, peer: ID, message: rpc_pb2.Message) -> None:
        """Queue a message in an RPC of its own, so that a queue's length bounds its bytes."""
        queue = self.pubsub.peer_queues.get(peer) if self.pubsub else None
        is_backed_up = queue is not None and len(queue) * message.ByteSize() > MAX_QUEUED_BYTES
        if not self.is_graylisted(peer) and not is_backed_up:
            self.send_rpc(peer, rpc_pb2.RPC(publish=[message]))

    async def emit_control_message(self, control_msg: rpc_pb2.ControlMessage, to_peer: ID) -> None:
        """Queue a control message. The original attaches our signed addresses to each."""
        self.send_rpc(to_peer, rpc_pb2.RPC(control=control_msg), priority=True)

    async def _emit_control_msgs(
        self,
        peers_to_graft: dict[ID, list[str]],
        peers_to_prune: dict[ID, list[str]],
        peers_to_gossip: dict[ID, dict[str, list[bytes]]],
    ) -> None:
        """Send each peer its own grafts and prunes. The original adds those of earlier peers."""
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
        """Send our own messages to every subscriber, which is 1.1's flood publishing.

        The original lacks it, and so loses them while the mesh is forming.
        """
        if self.pubsub is None or origin != self.pubsub.my_id:
            return super()._get_peers_to_send(topic_ids, msg_forwarder, origin, msg_id)
        return {peer for topic in topic_ids for peer in self.pubsub.peer_topics.get(topic, ())}
