"""Patches to py-libp2p 0.8.1's `Pubsub`."""

import sys
import time
from typing import cast

import trio
from libp2p.abc import IHost, INetStream
from libp2p.host.exceptions import StreamFailure
from libp2p.network.exceptions import SwarmException
from libp2p.peer.id import ID
from libp2p.pubsub.gossipsub import GossipSub
from libp2p.pubsub.pb import rpc_pb2
from libp2p.pubsub.pubsub import Pubsub
from libp2p.pubsub.rpc_queue import RpcQueue

from node.net import wire
from node.net.libp2p_patches import PatchedYamux

MAX_GOSSIP_BACKLOG = 512
MAX_TOPICS_PER_PEER = 32


class PatchedPubsub(Pubsub):
    """The outbound gossip streams, and the table of which peer subscribes to which topic."""

    def __init__(self, host: IHost, router: GossipSub) -> None:
        super().__init__(host, router, max_subscriptions_per_peer=sys.maxsize)
        # Counting from the time in seconds reuses numbers after a restart, which peers drop.
        self.counter = time.time_ns()
        # `GossipValidator` remembers messages in its place, and its thread would outlive the node.
        self.seen_messages.stop()

    def handle_subscription(self, origin_id: ID, sub_message: rpc_pb2.RPC.SubOpts) -> None:
        """Record a peer's topics up to a limit, and beyond it those that this node has joined.

        With the original's limit, a later release's new topics could crowd out ours.
        """
        has_room = self._peer_subscription_count.get(origin_id, 0) < MAX_TOPICS_PER_PEER
        if has_room or not sub_message.subscribe or sub_message.topicid in self.topic_ids:
            super().handle_subscription(origin_id, sub_message)

    async def push_msg(self, msg_forwarder: ID, msg: rpc_pb2.Message) -> None:
        """Publish one of this node's own messages. The original has the handlers validate it."""
        await self.router.publish(msg_forwarder, msg)

    async def write_msg(self, stream: INetStream, rpc_msg: rpc_pb2.RPC) -> bool:
        """Write, or drop a peer that does not read. The original waits for ever."""
        with trio.move_on_after(wire.STALL_TIMEOUT_S):
            return await super().write_msg(stream, rpc_msg)
        await stream.reset()
        self._handle_dead_peer(stream.muxed_conn.peer_id)
        return False

    async def _handle_new_peer(self, peer_id: ID) -> None:
        """Open a stream to a peer. The original never retries after a failed negotiation."""
        try:
            await super()._handle_new_peer(peer_id)
        except StreamFailure as error:
            raise SwarmException("libp2p retries after this kind of error") from error

    async def handle_sending_messages(
        self, peer_id: ID, stream: INetStream, queue: RpcQueue
    ) -> None:
        # The original holds 32 messages, and drops the rest of a burst.
        queue._queue.max_size = MAX_GOSSIP_BACKLOG
        # It never announces a topic that was joined while its hello packet was being written.
        queue.push(self.get_hello_packet())
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._replace_when_dead, peer_id, stream, queue)
            await super().handle_sending_messages(peer_id, stream, queue)
            nursery.cancel_scope.cancel()

    async def _replace_when_dead(self, peer_id: ID, stream: INetStream, queue: RpcQueue) -> None:
        """Drop a closed connection's stream. The original keeps it if the peer has redialled."""
        await cast(PatchedYamux, stream.muxed_conn).event_closed.wait()
        queue.close()
        if self.peers.get(peer_id) is stream:
            self._handle_dead_peer(peer_id)

    def _forget_all_subscriptions(self, peer_id: ID) -> None:
        """Forget a peer's topics only once it has disconnected.

        The original forgets them with one lost stream, though they are never sent again.
        """
        if self._peer_is_connected(peer_id):
            # The next stream then starts with the recent messages, which this one may have lost.
            self._replayed_recent_topics.pop(peer_id, None)
        else:
            super()._forget_all_subscriptions(peer_id)
            # It also leaves in the mesh a peer that never took our stream.
            self.router.remove_peer(peer_id)
