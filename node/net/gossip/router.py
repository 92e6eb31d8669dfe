"""py-libp2p 0.8.1's GossipSub router, mended, and made to keep shunned peers out of the mesh."""

import logging
from collections.abc import Iterable

from libp2p.peer.id import ID
from libp2p.pubsub.gossipsub import PROTOCOL_ID_V11, GossipSub
from libp2p.pubsub.pb import rpc_pb2

from node.net.gossip.scoring import Scores

logger = logging.getLogger(__name__)

MAX_BACKOFF_S = 60
MAX_QUEUED_BYTES = 2**20  # If all were as large as the next. Mixed sizes reach four times this.


class PatchedRouter(GossipSub):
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
        self.scores = Scores()

    def is_shunned(self, peer: ID) -> bool:
        return self.scores.is_shunned(peer.to_bytes())

    async def blame(self, peer: ID, reason: str) -> None:
        logger.debug("Rejected gossip from %s: %s", peer, reason)
        was_shunned = self.is_shunned(peer)
        self.scores.blame(peer.to_bytes())
        if self.is_shunned(peer) and not was_shunned:
            logger.info("Ignoring gossip from %s for a while. Its last fault: %s.", peer, reason)
            for topic in [topic for topic, peers in self.mesh.items() if peer in peers]:
                self.mesh[topic].discard(peer)
                await self.emit_prune(topic, peer, do_px=False, is_unsubscribe=False)

    def _check_back_off(self, peer: ID, topic: str) -> bool:
        """Asked before every graft, and before a peer is told of messages."""
        return self.is_shunned(peer) or super()._check_back_off(peer, topic)

    async def handle_graft(self, graft_msg: rpc_pb2.ControlGraft, sender_peer_id: ID) -> None:
        """The original takes anyone and then prunes at random, so many keys crowd out the rest."""
        mesh = self.mesh.get(graft_msg.topicID, ())
        if sender_peer_id not in mesh and len(mesh) >= self.degree_high:
            await self.emit_prune(
                graft_msg.topicID, sender_peer_id, do_px=False, is_unsubscribe=False
            )
        else:
            await super().handle_graft(graft_msg, sender_peer_id)

    async def handle_prune(self, prune_msg: rpc_pb2.ControlPrune, sender_peer_id: ID) -> None:
        """The original backs off for as long as it is told to, and dials the peers offered."""
        backoff_s = min(prune_msg.backoff, MAX_BACKOFF_S)
        bounded = rpc_pb2.ControlPrune(topicID=prune_msg.topicID, backoff=backoff_s)
        await super().handle_prune(bounded, sender_peer_id)

    def remove_peer(self, peer_id: ID) -> None:
        """The original keeps its backoffs for ever."""
        super().remove_peer(peer_id)
        for peers in self.back_off.values():
            peers.pop(peer_id, None)

    async def publish(self, msg_forwarder: ID, pubsub_msg: rpc_pb2.Message) -> None:
        """The original also files each message in three more tables, two of which only grow."""
        self.mcache.put(pubsub_msg)
        origin = ID(pubsub_msg.from_id)
        for peer in self._get_peers_to_send(pubsub_msg.topicIDs, msg_forwarder, origin):
            self.send_message(peer, pubsub_msg)

    async def send_recent_messages(self, peer_id: ID, topic: str) -> None:
        """The original writes past the bounded queue, and waits for ever if nobody reads."""
        for message in self.recent_messages(topic):
            self.send_message(peer_id, message)

    def recent_messages(self, topic: str) -> list[rpc_pb2.Message]:
        return [self.mcache.msgs[name] for name in self.mcache.window(topic)]

    def send_message(self, peer: ID, message: rpc_pb2.Message) -> None:
        """One to an RPC, so that a queue's length bounds its bytes."""
        queue = self.pubsub.peer_queues.get(peer) if self.pubsub else None
        is_backed_up = queue is not None and len(queue) * message.ByteSize() > MAX_QUEUED_BYTES
        if not self.is_shunned(peer) and not is_backed_up:
            self.send_rpc(peer, rpc_pb2.RPC(publish=[message]))

    async def emit_control_message(self, control_msg: rpc_pb2.ControlMessage, to_peer: ID) -> None:
        """The original attaches our signed addresses to each, for the peer to verify."""
        self.send_rpc(to_peer, rpc_pb2.RPC(control=control_msg), priority=True)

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
