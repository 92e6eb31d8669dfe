"""Topics over GossipSub 1.1. A message is forwarded only once its handler accepts it."""

import trio
from libp2p.abc import IHost
from libp2p.pubsub.gossipsub import PROTOCOL_ID_V11

from node.net.gossip import scoring
from node.net.gossip.pubsub import PatchedPubsub
from node.net.gossip.router import PatchedRouter
from node.net.gossip.validation import GossipValidator
from node.net.interface import MAX_GOSSIP_BYTES, GossipHandler
from node.net.rate_limits import RateLimiter
from protocol.errors import LocalError


class Gossip:
    """Publishing and subscribing: the router, its streams and the validator, put together."""

    def __init__(self, host: IHost) -> None:
        self.router = PatchedRouter()
        self.pubsub = PatchedPubsub(host, self.router)
        self.validator = GossipValidator(self.pubsub, self.router)
        self._outbound: RateLimiter[None] = RateLimiter(scoring.AUTHOR_MESSAGES.with_margin())
        host.set_stream_handler(PROTOCOL_ID_V11, self.validator.handle_stream)

    async def subscribe(self, topic: str, handler: GossipHandler) -> None:
        self.validator.handlers[topic] = handler
        await self.pubsub.subscribe(topic)

    async def publish(self, topic: str, data: bytes) -> None:
        """Publish a message, waiting if need be to stay within what peers take from one author."""
        if len(data) > MAX_GOSSIP_BYTES:
            raise LocalError(
                f"a message on {topic} has {len(data)} bytes, over the limit of {MAX_GOSSIP_BYTES}"
            )
        await self._outbound.acquire(None)
        await self.pubsub.publish(topic, data)
        # Publishing only queues the message: let the senders run.
        await trio.lowlevel.checkpoint()
