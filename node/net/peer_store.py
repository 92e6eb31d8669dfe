"""Limits on libp2p's peer store, which any peer can add to."""

from collections.abc import Sequence
from typing import cast

from libp2p.abc import INetwork, IPeerStore
from libp2p.peer.envelope import Envelope
from libp2p.peer.id import ID
from libp2p.peer.peerstore import PeerStore
from multiaddr import Multiaddr

MAX_STORED_PEERS = 1000
MAX_ADDRESSES_PER_PEER = 16
MAX_ADDRESS_BYTES = 192
MAX_RECORD_BYTES = 2048
_MAX_ID_BYTES = 64


class BoundedPeerStore(PeerStore):
    """A peer store of limited size, which never evicts this node or a connected peer."""

    _network: INetwork

    @classmethod
    def adopt(cls, store: IPeerStore, network: INetwork) -> None:
        store.__class__ = cls
        bounded = cast(BoundedPeerStore, store)
        bounded._network, bounded.max_peers = network, MAX_STORED_PEERS

    def add_addrs(self, peer_id: ID, addrs: Sequence[Multiaddr], ttl: int = 0) -> None:
        """Keep a peer's latest few addresses. The original keeps all that anyone names."""
        if len(peer_id.to_bytes()) > _MAX_ID_BYTES:
            return
        short = [each for each in addrs if len(each.to_bytes()) <= MAX_ADDRESS_BYTES]
        super().add_addrs(peer_id, short[:MAX_ADDRESSES_PER_PEER], ttl)
        if data := self.peer_data_map.pop(peer_id, None):
            del data.addrs[:-MAX_ADDRESSES_PER_PEER]
            self.peer_data_map[peer_id] = data  # Last in line to be forgotten.

    def consume_peer_record(self, envelope: Envelope, ttl: int) -> bool:
        """Store a signed record. Of a long one only the addresses stay, so it is not passed on."""
        is_taken = super().consume_peer_record(envelope, ttl)
        if is_taken and len(envelope.marshal_envelope()) > MAX_RECORD_BYTES:
            self.peer_record_map.pop(envelope.record().peer_id, None)
        return is_taken

    def _enforce_peer_limit(self) -> None:
        """Evict the stalest peers. The original starts with this node's own keys."""
        own = self._network.get_peer_id()
        while len(self.peer_data_map) > self.max_peers:
            needed = self._network.connections
            self.clear_peerdata(
                next(peer for peer in self.peer_data_map if peer != own and not needed.get(peer))
            )
