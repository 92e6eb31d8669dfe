"""The `Network` on py-libp2p: TCP, Noise and Yamux, with gossip and a DHT on top."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import trio
from libp2p.crypto import ed25519, x25519
from libp2p.custom_types import TProtocol
from libp2p.network.config import ConnectionConfig, RetryConfig
from libp2p.peer.id import ID
from libp2p.peer.peerstore import PeerStore
from libp2p.security.noise import transport as noise
from libp2p.stream_muxer.yamux import yamux
from libp2p.transport.tcp.tcp import TCP
from multiaddr import Multiaddr

from node.net import libp2p_patches
from node.net.addresses import (
    best_addresses,
    dialable_addresses,
    key_of,
    parse_listen_address,
)
from node.net.blob_receiver import BlobDownload
from node.net.discovery import Discovery
from node.net.gossip.topics import Gossip
from node.net.interface import BlobProvider, GossipHandler, Network, Reachability, RequestHandler
from node.net.reachability import AdvertisingHost, ReachabilityManager
from node.net.relay import Relay
from node.net.request_response import RequestResponse
from protocol.errors import UserError

HANDSHAKE_TIMEOUT_S = 30
MAX_CONNECTIONS = 300


@asynccontextmanager
async def open_network(
    peer_seed: bytes, listen: list[str], *, relay: bool = False
) -> AsyncIterator[Network]:
    """Run a peer whose Ed25519 key comes from `peer_seed`. With `relay`, it relays for others.

    Leaving the block, or cancelling it, cancels every handler and closes every socket at once.
    An error raised in the block comes out as it is, not in an exception group.
    """
    libp2p_patches.silence_libp2p_logs()
    failure: BaseException | None = None
    with ExitStack() as sockets:
        listeners = [await _bind(address, sockets) for address in listen]
        bound = [listener.socket.getsockname()[:2] for listener in listeners]
        addresses = [each for ip, port in bound for each in dialable_addresses(ip, port)]
        network = Libp2pNetwork(peer_seed, addresses, relay=relay)
        async with trio.open_nursery() as nursery:
            await network.start(nursery, listeners)
            try:
                yield network
            except trio.Cancelled:
                raise
            except BaseException as error:
                failure = error
            nursery.cancel_scope.cancel()
    if failure is not None:
        raise failure


class Libp2pNetwork:
    """The `Network` of a running node: a libp2p host and the protocols that it serves."""

    def __init__(self, peer_seed: bytes, addresses: list[Multiaddr], *, relay: bool) -> None:
        self.swarm = _new_swarm(peer_seed)
        self.host = AdvertisingHost(self.swarm, addresses)
        self.gossip = Gossip(self.host)
        self.discovery = Discovery(self.host)
        self.request_response = RequestResponse(self.host, self.discovery)
        self.relay = Relay(self.host) if relay else None
        ports = [int(address.value_for_protocol("tcp")) for address in addresses]
        self.reachability_manager = ReachabilityManager(
            self.host, self.discovery, ports, is_relay=relay
        )
        self._download_locks: WeakValueDictionary[Path, trio.Lock] = WeakValueDictionary()

    async def start(self, nursery: trio.Nursery, listeners: list[trio.SocketListener]) -> None:
        for service in (self.swarm, self.gossip.pubsub, self.gossip.router):
            manager = libp2p_patches.PatchedManager(service)
            nursery.start_soon(manager.run)
            await manager.wait_started()
        await self.gossip.pubsub.wait_until_ready()
        if listeners:
            nursery.start_soon(trio.serve_listeners, self.accept, listeners)
        nursery.start_soon(self.discovery.keep_connected)
        nursery.start_soon(self.reachability_manager.run)

    async def accept(self, socket: trio.SocketStream) -> None:
        self.reachability_manager.autonat.inbound_sockets += 1
        await self.swarm.accept(socket)

    def addresses(self) -> list[str]:
        return [str(address) for address in self.host.listen_addresses()]

    def reachability(self) -> Reachability:
        return self.reachability_manager.report()

    def connected_peers(self) -> list[bytes]:
        return [key for peer in self.host.get_connected_peers() if (key := key_of(peer))]

    def peer_addresses(self) -> list[str]:
        store = self.host.get_peerstore()
        peers = set(self.host.get_connected_peers()) & set(store.peers_with_addrs())
        return [text for peer in peers for text in best_addresses(peer, store.addrs(peer))]

    async def join(self, multiaddrs: list[str]) -> list[bytes]:
        return await self.discovery.join(multiaddrs)

    async def subscribe(self, topic: str, handler: GossipHandler) -> None:
        await self.gossip.subscribe(topic, handler)

    async def publish(self, topic: str, data: bytes) -> None:
        await self.gossip.publish(topic, data)

    def serve(self, service: str, handler: RequestHandler) -> None:
        self.request_response.handlers[service] = handler

    async def request(
        self, peer: bytes, service: str, data: bytes, *, timeout_s: float = 20
    ) -> bytes:
        return await self.request_response.request(peer, service, data, timeout_s)

    def serve_blobs(self, provider: BlobProvider) -> None:
        self.request_response.provider = provider

    async def fetch(
        self,
        peer: bytes,
        name: bytes,
        destination: Path,
        *,
        max_bytes: int,
        expected_hash: bytes | None = None,
    ) -> None:
        open_channel = partial(self.request_response.blob_channel, peer)
        # Two fetches to one destination would share its partial file.
        async with self._download_locks.setdefault(destination, trio.Lock()):
            await BlobDownload(open_channel, name, destination, max_bytes, expected_hash).run()


def _new_swarm(peer_seed: bytes) -> libp2p_patches.PatchedSwarm:
    keys = ed25519.create_new_key_pair(peer_seed)
    own_id = ID.from_pubkey(keys.public_key)
    peerstore = PeerStore()
    peerstore.add_key_pair(own_id, keys)
    # Naming the transports keeps out libp2p's defaults, which include plaintext.
    upgrader = libp2p_patches.PatchedUpgrader(
        {noise.PROTOCOL_ID: noise.Transport(keys, x25519.create_new_key_pair().private_key)},
        {TProtocol(yamux.PROTOCOL_ID): yamux.Yamux},
    )
    config = ConnectionConfig(
        max_connections=MAX_CONNECTIONS,
        inbound_upgrade_timeout=HANDSHAKE_TIMEOUT_S,
        outbound_upgrade_timeout=HANDSHAKE_TIMEOUT_S,
        inbound_stream_protocol_negotiation_timeout=HANDSHAKE_TIMEOUT_S,
        outbound_stream_protocol_negotiation_timeout=HANDSHAKE_TIMEOUT_S,
    )
    return libp2p_patches.PatchedSwarm(
        own_id, peerstore, upgrader, [TCP()], RetryConfig(max_retries=0), config
    )


async def _bind(address: str, sockets: ExitStack) -> trio.SocketListener:
    ip, port = parse_listen_address(address)
    try:
        (listener,) = await trio.open_tcp_listeners(port, host=ip)
    except OSError as error:
        raise UserError(
            f"Cannot listen on {address}: {error.strerror}. Choose another address or port."
        ) from error
    sockets.callback(listener.socket.close)
    return listener
