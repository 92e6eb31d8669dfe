"""Topics over GossipSub 1.1. A message is forwarded only once its handler accepts it."""

import logging
import math

import trio
from libp2p.abc import IHost
from libp2p.peer.id import ID
from libp2p.pubsub.gossipsub import PROTOCOL_ID_V11
from libp2p.pubsub.pb import rpc_pb2
from libp2p.pubsub.score import ScoreParams

from node.net.interface import MAX_GOSSIP_BYTES, GossipHandler, Judgement
from node.net.workarounds import MendedPubsub, MendedRouter
from protocol.errors import LocalError, PeerError

logger = logging.getLogger(__name__)

HANDLER_TIMEOUT_S = 60
MAX_CONCURRENT_HANDLERS = 64


class Gossip:
    def __init__(self, host: IHost) -> None:
        self.router = MendedRouter(
            protocols=[PROTOCOL_ID_V11],
            degree=4,
            degree_low=3,
            degree_high=6,
            heartbeat_interval=1,
            # A small network has few other peers to graft meanwhile.
            prune_back_off=10,
            # Peers come from the DHT, so those offered with a PRUNE are not dialled.
            score_params=ScoreParams(accept_px_threshold=math.inf),
            adaptive_gossip_enabled=False,
            eclipse_protection_enabled=False,
            # It would cap what we forward at 10 messages a second from each peer.
            spam_protection_enabled=False,
        )
        self.pubsub = MendedPubsub(
            host,
            self.router,
            max_concurrent_validator_count=MAX_CONCURRENT_HANDLERS,
            validation_timeout=HANDLER_TIMEOUT_S,
        )

    async def subscribe(self, topic: str, handler: GossipHandler) -> None:
        async def should_forward(forwarder: ID, message: rpc_pb2.Message) -> bool:
            if len(message.data) > MAX_GOSSIP_BYTES or len(message.topicIDs) != 1:
                return False
            try:
                return await handler(message.data) is Judgement.ACCEPT
            except PeerError as error:
                logger.debug("Rejected gossip on %s from %s: %s", topic, forwarder, error)
            except Exception:
                logger.exception("The handler of topic %s failed", topic)
            return False

        self.pubsub.set_topic_validator(topic, should_forward, is_async_validator=True)
        await self.pubsub.subscribe(topic)

    async def publish(self, topic: str, data: bytes) -> None:
        if len(data) > MAX_GOSSIP_BYTES:
            raise LocalError(
                f"a message on {topic} has {len(data)} bytes, over the limit of {MAX_GOSSIP_BYTES}"
            )
        await self.pubsub.publish(topic, data)
        # Publishing only queues the message: let the senders run.
        await trio.lowlevel.checkpoint()
