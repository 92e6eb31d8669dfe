"""The `Chain` of a real node: it polls the endpoint, and keeps the events in the home."""

import logging
from contextlib import suppress

import trio

from bootstrap.network_file import NetworkFile
from contracts.binding import Call
from contracts.rpc import ChainError, take_from_faucet
from contracts.sender import Sender
from node.chain.interface import wait_for
from node.chain.reader import BLOCKS_PER_QUERY, Block, ChainReader
from node.chain.state import ChainState
from node.common.concurrency import in_thread
from node.store.database import Database, SyncPoint
from protocol.errors import LocalError
from protocol.identity import Keys
from protocol.ledger import Head
from protocol.versions import AnyTask

POLL_S = 0.4
logger = logging.getLogger(__name__)


def reader_for(network: NetworkFile) -> ChainReader:
    return ChainReader(
        network.rpc,
        network.chain_id,
        network.market,
        network.deploy_block,
        network.deploy_block_hash,
        network.version,
        network.predecessor.market if network.predecessor else None,
    )


def empty_state(network: NetworkFile) -> ChainState:
    """Return the network's state before its first event."""
    old = network.before_upgrade()
    return ChainState(network.id, network.version, ChainState(old.id) if old else None)


class ReorganisedError(LocalError):
    """A reorg has undone events that are in `state`. The home is corrected, but `state` is not."""


async def open_chain(network: NetworkFile, keys: Keys, database: Database) -> "ChainFollower":
    """Return a follower that has caught up with the chain."""
    reader = await in_thread(lambda: reader_for(network))
    while True:
        chain = ChainFollower(reader, network, keys, database)
        with suppress(ReorganisedError):
            await chain.catch_up()
            return chain


class ChainFollower:
    """A `Chain` that polls an RPC endpoint for confirmed blocks, and sends transactions to it."""

    def __init__(
        self, reader: ChainReader, network: NetworkFile, keys: Keys, database: Database
    ) -> None:
        self.contracts = reader.contracts
        self.state = empty_state(network)
        self.is_reorganised = False
        self._reader = reader
        self._confirmations = network.confirmations
        self._sender = Sender(reader.w3, keys.chain_secret)
        self._database = database
        self._changed = trio.Event()
        # Before every event, on any branch.
        self._origin = SyncPoint(network.first_block - 1, b"")
        self._synced = next(iter(database.sync_points()), self._origin)
        database.drop_logs_after(self._synced.block)
        for log in database.logs():
            self.state.apply_log(log)

    async def follow(self) -> None:
        """Poll until cancelled, waiting out failures. Raises `ReorganisedError`."""
        last_failure = None
        while True:
            await trio.sleep(POLL_S)
            try:
                await self.catch_up()
            except ReorganisedError:
                raise
            except LocalError as error:  # The endpoint is down, or the disk is full.
                if type(error) is not last_failure:
                    logger.warning("%s Retrying.", error)
                last_failure = type(error)
            else:
                if last_failure:
                    logger.info("Following the chain again.")
                last_failure = None

    async def catch_up(self) -> None:
        """Apply the events of every block that is confirmed by now."""
        newest = await in_thread(self._reader.block)
        confirmed = newest.number - self._confirmations
        # An endpoint that lags behind this home must not make it act on an old time.
        while confirmed > self.state.head.block and confirmed >= self._synced.block:
            number = min(confirmed, self._synced.block + BLOCKS_PER_QUERY)
            block = newest if number == newest.number else await self._block(number)
            if not await self._apply_through(block):
                await self._rewind()
            elif number == confirmed:
                self.state.head = Head(block.number, block.time, block.base_fee_wei)
                self._changed.set()
                self._changed = trio.Event()

    async def _apply_through(self, block: Block) -> bool:
        """Apply the events up to `block`, unless it is on another branch than those before."""
        point = self._synced
        logs = await in_thread(lambda: list(self._reader.logs(point.block + 1, block.number)))
        is_child = block.number == point.block + 1 and block.parent_hash == point.hash
        if not is_child and not await self._is_canonical(point):
            return False
        reached = SyncPoint(block.number, block.hash)
        # Most blocks are empty, and not worth a write.
        if logs or block.number - point.block == BLOCKS_PER_QUERY:
            self._database.add_logs(logs, reached)
        for log in logs:
            self.state.apply_log(log)
        self._synced = reached
        return True

    async def _is_canonical(self, point: SyncPoint) -> bool:
        """Whether the chain still has this block."""
        return point == self._origin or (await self._block(point.block)).hash == point.hash

    async def _rewind(self) -> None:
        """Go back to the newest sync point that survived a reorg, and drop the events after it."""
        for point in [*self._database.sync_points(), self._origin]:
            if await self._is_canonical(point):
                break
        if point == self._synced:
            raise ChainError("The chain's RPC endpoint gave blocks that contradict each other.")
        dropped = self._database.drop_logs_after(point.block)
        self._synced = point
        if dropped:
            self.is_reorganised = True
            self._sender.stop()
            raise ReorganisedError(
                f"The chain has replaced blocks after {point.block:,}, which held {dropped:,} of "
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

    async def gas_used(self, task: AnyTask) -> int:
        return await in_thread(lambda: sum(map(self._reader.gas_used, task.transactions)))

    async def take_from_faucet(self, amount_wei: int) -> None:
        await in_thread(lambda: take_from_faucet(self._reader.w3, self._sender.address, amount_wei))
