"""The `Network` interface, which is all that the rest of the node sees of the transport.

A peer is named by its 32-byte Ed25519 public key, which the transport authenticates.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Protocol

from protocol.errors import PeerError

MAX_GOSSIP_BYTES = 32 * 1024
MAX_REQUEST_BYTES = 16 * 1024  # Anyone can make a node hold many of these, half sent.
MAX_MESSAGE_BYTES = 1024 * 1024


class UnreachableError(PeerError):
    """The peer could not be found, or stopped answering."""


class RefusedError(PeerError):
    """A peer's refusal of a request. A handler refuses by raising this, or any `PeerError`."""


class GossipVerdict(Enum):
    """What to do with a gossiped message."""

    ACCEPT = auto()  # Forward it.
    IGNORE = auto()  # Stale or unknown: drop it, and penalise nobody.
    REJECT = auto()  # Invalid: drop it, and count it against the peer that forwarded it.


@dataclass(frozen=True)
class Reachability:
    """Whether other peers can dial this node, and through which relays they reach it if not."""

    dialable: bool | None  # By every peer that was asked to try. None until one has.
    dialled_at: tuple[str, ...] = ()
    relays: tuple[bytes, ...] = ()  # Those through which others can reach this node.
    relayed: tuple[bytes, ...] = ()  # Peers that are connected only through a relay.


GossipHandler = Callable[[bytes], Awaitable[GossipVerdict]]
RequestHandler = Callable[[bytes, bytes], Awaitable[bytes]]  # (caller, request) -> reply
BlobProvider = Callable[[bytes, bytes], Awaitable[Path]]  # (caller, blob name) -> its file


class Network(Protocol):
    """Peer discovery, gossip, requests and file transfer between nodes."""

    def addresses(self) -> list[str]:
        """Return the multiaddrs, ending in /p2p/ID, at which others can dial this node."""

    def reachability(self) -> Reachability: ...

    def connected_peers(self) -> list[bytes]: ...

    def peer_addresses(self) -> list[str]:
        """Return up to two multiaddrs of each connected peer, in the form that `join` takes."""

    async def join(self, multiaddrs: list[str]) -> list[bytes]:
        """Dial bootstrap peers and discover others through them. Returns those that answered.

        Raises `UserError` for a malformed address, and `UnreachableError` if none answered.
        """

    async def subscribe(self, topic: str, handler: GossipHandler) -> None:
        """Have `handler` validate and act on each message that another peer publishes."""

    async def publish(self, topic: str, data: bytes) -> None:
        """Gossip a message, with best effort. The same bytes published again arrive again."""

    def serve(self, service: str, handler: RequestHandler) -> None: ...

    async def request(
        self, peer: bytes, service: str, data: bytes, *, timeout_s: float = 20
    ) -> bytes:
        """Send a request and return its reply. Raises `UnreachableError` or `RefusedError`."""

    def serve_blobs(self, provider: BlobProvider) -> None:
        """Serve the files that `provider` allows each caller. A served file must not change."""

    async def fetch(
        self,
        peer: bytes,
        name: bytes,
        destination: Path,
        *,
        max_bytes: int,
        expected_hash: bytes | None = None,
    ) -> None:
        """Download a blob, checked against the BLAKE3 hash expected, or else the one announced.

        `destination` appears only when whole. A failed or cancelled fetch leaves a partial file
        beside it, from which the next one resumes. Raises `PeerError`.
        """
