"""The `Chain` of a real node: it polls the endpoint, and keeps the events in the home."""

import logging
from contextlib import suppress

import trio

from bootstrap.network_file import NetworkFile
from contracts.binding import Call, decode_event
from contracts.rpc import ChainError, take_from_faucet
from contracts.sender import Sender
from node.chain.interface import wait_for
from node.chain.reader import BLOCKS_PER_QUERY, Block, ChainReader
from node.chain.state import ChainState
from node.common.concurrency import in_thread
from node.store.database import Database, SyncPoint
from protocol.deadlines import Head
from protocol.errors import LocalError
from protocol.identity import Keys
from protocol.ledger import Task

POLL_S = 0.4
logger = logging.getLogger(__name__)


def reader_for(network: NetworkFile) -> ChainReader:
    return ChainReader(
        network.rpc,
        network.chain_id,
        network.market,
        network.deploy_block,
        network.deploy_block_hash,
    )


class ReorganisedError(LocalError):
    """The chain has undone events that are in `state`. The home is put right, but not `state`."""


async def open_chain(network: NetworkFile, keys: Keys, database: Database) -> "ChainFollower":
    """A follower that has caught up."""
    reader = await in_thread(lambda: reader_for(network))
    while True:
        chain = ChainFollower(reader, network, keys, database)
        with suppress(ReorganisedError):
            await chain.catch_up()
            return chain


class ChainFollower:
    def __init__(
        self, reader: ChainReader, network: NetworkFile, keys: Keys, database: Database
    ) -> None:
        self.contracts = reader.contracts
        self.state = ChainState(network.id)
        self.is_reorganised = False
        self._reader = reader
        self._confirmations = network.confirmations
        self._sender = Sender(reader.w3, keys.chain_secret)
        self._database = database
        self._changed = trio.Event()
        self._origin = SyncPoint(
            network.deploy_block - 1, b""
        )  # Before every event, on any branch.
        self._anchor = next(iter(database.sync_points()), self._origin)
        database.drop_logs_after(self._anchor.block)
        for log in database.logs():
            self.state.apply(decode_event(log))

    async def follow(self) -> None:
        trouble = None
        while True:
            await trio.sleep(POLL_S)
            try:
                await self.catch_up()
            except ReorganisedError:
                raise
            except LocalError as error:  # The endpoint is down, or the disk is full.
                if type(error) is not trouble:
                    logger.warning("%s Retrying.", error)
                trouble = type(error)
            else:
                if trouble:
                    logger.info("Following the chain again.")
                trouble = None

    async def catch_up(self) -> None:
        newest = await in_thread(self._reader.block)
        confirmed = newest.number - self._confirmations
        # An endpoint that lags behind this home must not make it act on an old time.
        while confirmed > self.state.head.block and confirmed >= self._anchor.block:
            number = min(confirmed, self._anchor.block + BLOCKS_PER_QUERY)
            block = newest if number == newest.number else await self._block(number)
            if not await self._take_in(block):
                await self._rewind()
            elif number == confirmed:
                self.state.head = Head(block.number, block.time)
                self._changed.set()
                self._changed = trio.Event()

    async def _take_in(self, block: Block) -> bool:
        """Apply the events up to `block`, unless it is on another branch than those before."""
        anchor = self._anchor
        logs = await in_thread(lambda: list(self._reader.logs(anchor.block + 1, block.number)))
        is_child = block.number == anchor.block + 1 and block.parent_hash == anchor.hash
        if not is_child and not await self._stands(anchor):
            return False
        reached = SyncPoint(block.number, block.hash)
        # Most blocks are empty, and not worth a write.
        if logs or block.number - anchor.block == BLOCKS_PER_QUERY:
            self._database.add_logs(logs, reached)
        for log in logs:
            self.state.apply(decode_event(log))
        self._anchor = reached
        return True

    async def _stands(self, anchor: SyncPoint) -> bool:
        return anchor == self._origin or (await self._block(anchor.block)).hash == anchor.hash

    async def _rewind(self) -> None:
        for anchor in [*self._database.sync_points(), self._origin]:
            if await self._stands(anchor):
                break
        if anchor == self._anchor:
            raise ChainError("The chain's endpoint gave blocks of two branches.")
        dropped = self._database.drop_logs_after(anchor.block)
        self._anchor = anchor
        if dropped:
            self.is_reorganised = True
            self._sender.stop()
            raise ReorganisedError(
                f"The chain has replaced blocks after {anchor.block:,}, which held {dropped:,} of "
                "this network's events. If this recurs, raise `confirmations` in network.toml."
            )

    async def _block(self, number: int) -> Block:
        return await in_thread(lambda: self._reader.block(number))

    async def changed(self) -> None:
        await self._changed.wait()

    async def wait_for_sent(self) -> None:
        """Wait until `state` shows all that this key has ever sent, so that none is sent again."""
        sent = await in_thread(self._sender.flush_pending)
        await wait_for(self, lambda: self.state.head.block)
        while await in_thread(lambda: self._sender.transaction_count(self.state.head.block)) < sent:
            await self.changed()

    async def send(self, call: Call) -> bytes:
        is_wanted = True

        def keep_waiting(error: ChainError) -> bool:
            # A role that was told of a failure would act as if its money had not moved.
            if is_wanted:
                logger.warning("%s Still waiting for the %s transaction.", error, call.name)
            return is_wanted

        arguments = (call.to, call.data, call.value_wei, self._confirmations, keep_waiting)
        try:
            receipt = await in_thread(lambda: self._sender.send(*arguments))
        finally:
            is_wanted = False
        await wait_for(self, lambda: self.state.head.block >= receipt["blockNumber"])
        return bytes(receipt["transactionHash"])

    async def send_until_mined(self, call: Call) -> None:
        await in_thread(lambda: self._sender.send(call.to, call.data, call.value_wei))

    async def block_hash(self, number: int) -> bytes:
        await wait_for(self, lambda: self.state.head.block >= number)
        found = await in_thread(lambda: self._reader.block_hash(number))
        if found is None:
            raise ChainError(f"The chain no longer has block {number}.")
        return found

    async def balance_wei(self) -> int:
        return await in_thread(lambda: self._reader.balance_wei(self._sender.address))

    async def gas_price_wei(self) -> int:
        return await in_thread(self._reader.gas_price_wei)

    async def gas_used(self, task: Task) -> int:
        return await in_thread(lambda: sum(map(self._reader.gas_used, task.transactions)))

    async def take_from_faucet(self, amount_wei: int) -> None:
        await in_thread(lambda: take_from_faucet(self._reader.w3, self._sender.address, amount_wei))
