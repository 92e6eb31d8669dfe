"""The `Chain` of a real node: it polls the endpoint, and keeps the events in the home."""

import logging

import trio

from bootstrap.network_file import NetworkFile
from contracts.binding import Call, decode_event
from contracts.rpc import ChainError, Sender, take_from_faucet
from node.chain.interface import wait_for
from node.chain.reader import ChainReader
from node.chain.state import ChainState
from node.concurrency import in_thread
from node.store.database import Database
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


class ChainFollower:
    def __init__(
        self, reader: ChainReader, network: NetworkFile, keys: Keys, database: Database
    ) -> None:
        self.contracts = reader.contracts
        self.state = ChainState(network.id)
        self._reader = reader
        self._sender = Sender(reader.w3, keys.chain_secret)
        self._database = database
        self._changed = trio.Event()
        self._next_block = network.deploy_block
        for log in database.logs():
            self.state.apply(decode_event(log))
            self._next_block = log.block + 1

    async def follow(self) -> None:
        reachable = True
        while True:
            await trio.sleep(POLL_S)
            try:
                await self.catch_up()
                reachable = True
            except ChainError as error:
                if reachable:
                    logger.warning("%s Retrying.", error)
                reachable = False

    async def catch_up(self) -> None:
        head = await in_thread(self._reader.head)
        if head.block <= self.state.head.block:
            return
        logs = await in_thread(lambda: list(self._reader.logs(self._next_block, head.block)))
        self._database.add_logs(logs)
        for log in logs:
            self.state.apply(decode_event(log))
        self._next_block = head.block + 1
        self.state.head = head
        self._changed.set()
        self._changed = trio.Event()

    async def changed(self) -> None:
        await self._changed.wait()

    async def send(self, call: Call) -> bytes:
        receipt = await in_thread(lambda: self._sender.send(call.to, call.data, call.value_wei))
        await wait_for(self, lambda: self.state.head.block >= receipt["blockNumber"])
        return bytes(receipt["transactionHash"])

    async def send_unseen(self, call: Call) -> None:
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
