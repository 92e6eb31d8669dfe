"""What every role is given: its keys, the network, the chain and its home."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import trio

from bootstrap.network_file import NetworkFile
from contracts.rpc import ChainError
from node.chain.interface import Chain
from node.chain.reconcile import RETRY_S
from node.net.interface import GossipVerdict, Network
from node.peer.blob_store import BlobStore
from node.store.database import Database
from node.store.home import Home
from protocol.attestations import Attestation
from protocol.codec import TaggedRecord
from protocol.errors import PeerError
from protocol.identity import Keys
from protocol.ledger import Task
from protocol.messages import Announcement, Item, PoolRequest, Want, seal, unseal
from protocol.rows import split_block
from protocol.rules import Rules
from protocol.task import Spec

# A message can outrun the block that it speaks of.
CHAIN_LAG_S = 3.0
M = TypeVar("M", bound=TaggedRecord)


@dataclass(frozen=True)
class Peer:
    keys: Keys
    network_file: NetworkFile
    network: Network
    chain: Chain
    blob_store: BlobStore
    home: Home
    database: Database

    @property
    def address(self) -> str:
        return self.keys.address

    @property
    def rules(self) -> Rules:
        return self.chain.contracts.rules

    def seal(self, message: TaggedRecord) -> bytes:
        return seal(message, self.keys, self.network_file.id)

    def unseal(self, data: bytes, kind: type[M]) -> tuple[str | None, M]:
        """The sender's address, if it has registered one, and its message."""
        sender, message = unseal(data, kind, self.network_file.id)
        return self.chain.state.addresses.get(sender), message

    async def gossip(self, message: Announcement | PoolRequest | Attestation) -> None:
        await self.network.publish(self.topic(type(message)), self.seal(message))

    async def tell(self, address: str, message: TaggedRecord) -> None:
        identity = self.chain.state.identities.get(address)
        if identity is None:
            raise PeerError(f"{address} has not proven its peer key")
        await self.network.request(identity.peer_key, message.TAG, self.seal(message))

    def on_told(self, kind: type[M], handler: Callable[[str, M], None]) -> None:
        async def receive(caller: bytes, data: bytes) -> bytes:
            sender, message = self.unseal(data, kind)
            if sender is None or sender != self.chain.state.addresses.get(caller):
                raise PeerError("the message is not from the registered peer that sent it")
            handler(sender, message)
            return b""

        self.network.serve(kind.TAG, receive)

    async def relay_pool_requests(self, listener: Callable[[PoolRequest], None]) -> None:
        async def judge(_sender: str, message: PoolRequest, _data: bytes) -> GossipVerdict:
            listener(message)
            return GossipVerdict.ACCEPT

        await self.relay(PoolRequest, judge)

    async def relay(
        self, kind: type[M], judge: Callable[[str, M, bytes], Awaitable[GossipVerdict]]
    ) -> None:
        async def handle(data: bytes) -> GossipVerdict:
            with suppress(PeerError):
                sender, message = self.unseal(data, kind)
                return (
                    GossipVerdict.IGNORE if sender is None else await judge(sender, message, data)
                )
            return GossipVerdict.REJECT

        await self.network.subscribe(self.topic(kind), handle)

    def topic(self, kind: type[TaggedRecord]) -> str:
        return f"/peertune/1/{self.network_file.id.hex()[:16]}/{kind.TAG}"

    async def spec_of(self, task: Task, sources: list[str], until: int) -> Spec:
        """The task's spec, from its announcement: on disk, or else from one of `sources`."""

        async def read(path: Path) -> Spec:
            spec = self.unseal(path.read_bytes(), Announcement)[1].spec
            if spec.hash != task.terms.spec_hash:
                raise PeerError("it is not this task's")
            return spec

        want = Want(task.id, Item.ANNOUNCEMENT)
        return await self.blob_store.obtain(want, sources, read, max_bytes=2**16, until=until)

    async def split_seed(self, task: Task, spec: Spec) -> bytes:
        """Raises `PeerError` if the task's rows could have been chosen to suit it."""
        block = split_block(task, spec, self.chain.state.tasks)
        while True:
            with suppress(ChainError):  # An outage must not use up a role's attempts.
                return await self.chain.block_hash(block)
            await trio.sleep(RETRY_S)
