"""Signed messages between peers, by gossip or sent directly."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from node.chain.state import ChainState
from node.net.interface import GossipVerdict, Network
from protocol.codec import Record, TaggedRecord, decode, encode
from protocol.errors import PeerError
from protocol.identity import Keys
from protocol.messages import LaterVersionError, seal, unseal

# A message can outrun the block that it speaks of.
CHAIN_LAG_S = 3.0
M = TypeVar("M", bound=TaggedRecord)
R = TypeVar("R", bound=Record)


class Messenger:
    """Signs this node's messages, and names the sender of others' by their account's address."""

    def __init__(self, keys: Keys, network_id: bytes, network: Network, state: ChainState) -> None:
        self.address = keys.address
        self._keys = keys
        self._network_id = network_id
        self._network = network
        self._state = state

    def has_peers(self) -> bool:
        return bool(self._network.connected_peers())

    def seal(self, message: TaggedRecord) -> bytes:
        return seal(message, self._keys, self._network_id)

    def unseal_stored(self, data: bytes, kind: type[M], version: int) -> tuple[str | None, M]:
        """Unseal a message that was kept with a job, perhaps from before an upgrade."""
        state = self._state.of_version(version)
        sender, message = unseal(data, kind, state.network_id)
        return state.addresses.get(sender), message

    def unseal(self, data: bytes, kind: type[M]) -> tuple[str | None, M]:
        """The sender's address, if it has registered one, and its message."""
        sender, message = unseal(data, kind, self._network_id)
        return self._state.addresses.get(sender), message

    async def send(self, address: str, message: TaggedRecord) -> None:
        """Send a message to one peer. Raises `PeerError` if it is unreachable, or refuses."""
        await self._request(address, message)

    async def ask(self, address: str, question: TaggedRecord, reply_kind: type[R]) -> R:
        """Send a message to one peer, and return its reply. Raises `PeerError`."""
        return decode(await self._request(address, question), reply_kind)

    async def _request(self, address: str, message: TaggedRecord) -> bytes:
        identity = self._state.identities.get(address)
        if identity is None:
            raise PeerError(f"{address} has not proven its peer key")
        return await self._network.request(identity.peer_key, message.TAG, self.seal(message))

    def on_message(self, kind: type[M], handler: Callable[[str, M], None]) -> None:
        """Call `handler` for each message sent to this node. It refuses one with `PeerError`."""

        async def receive(caller: bytes, data: bytes) -> bytes:
            handler(*self._unseal_from(caller, data, kind))
            return b""

        self._network.serve(kind.TAG, receive)

    def on_question(self, kind: type[M], handler: Callable[[str, M], Awaitable[Record]]) -> None:
        """Reply to each such message with what `handler` returns."""

        async def receive(caller: bytes, data: bytes) -> bytes:
            return encode(await handler(*self._unseal_from(caller, data, kind)))

        self._network.serve(kind.TAG, receive)

    def _unseal_from(self, caller: bytes, data: bytes, kind: type[M]) -> tuple[str, M]:
        sender, message = self.unseal(data, kind)
        if sender is None or sender != self._state.addresses.get(caller):
            raise PeerError("the message is not from the registered peer that sent it")
        return sender, message

    async def publish(self, message: TaggedRecord) -> None:
        await self._network.publish(self.topic(type(message)), self.seal(message))

    async def subscribe(
        self, kind: type[M], validate: Callable[[str, M, bytes], Awaitable[GossipVerdict]]
    ) -> None:
        """Receive and forward gossip. `validate` is given the sender, the message and its bytes."""

        async def handle(data: bytes) -> GossipVerdict:
            try:
                sender, message = self.unseal(data, kind)
                if sender is None:
                    return GossipVerdict.IGNORE
                return await validate(sender, message, data)
            except LaterVersionError:
                return GossipVerdict.IGNORE
            except PeerError:
                return GossipVerdict.REJECT

        await self._network.subscribe(self.topic(kind), handle)

    def topic(self, kind: type[TaggedRecord]) -> str:
        return f"/peertune/1/{self._network_id.hex()[:16]}/{kind.TAG}"
