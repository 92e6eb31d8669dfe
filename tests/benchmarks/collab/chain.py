"""The compiled contracts, and one view of them that every simulated node shares."""

from collections import defaultdict

import trio
from eth.db.atomic import AtomicDB
from eth.db.backends.memory import MemoryDB
from eth.vm.forks.prague.state import PragueState
from eth_utils import keccak

from bootstrap.chain.transactions import BLOCK_GAS_LIMIT
from contracts.binding import Contracts, Log, decode_event
from contracts.rpc import RevertedError
from node.chain.interface import wait_for
from node.chain.state import ChainState
from protocol.ledger import Head
from tests.simulation import chain as real
from tests.simulation.process import EPOCH_S

# Empty blocks change nothing but the time, so most are left out.
_QUIET_S = 50
_SEED_BLOCKS = 2
_NEED_A_SEED = ("Posted", "DrawRequested")


class SharedChain:
    def __init__(self, rules, chance, transaction_s):
        entries, root = real.deployed(rules)
        self._hashes = [chance.randbytes(32) for _ in range(real.DEPLOY_BLOCK + 1)]
        self._evm = PragueState(AtomicDB(MemoryDB(dict(entries))), self._context(), root)
        self.deploy_block_hash = self._hashes[-1]
        self.state = None
        self.contracts = Contracts.__new__(Contracts)
        self.contracts.rules = rules
        self.contracts._addresses = dict(
            zip(("Registry", "Court", "Market"), real.ADDRESSES, strict=False)
        )
        # A transaction waits half a block on average, and the rest of its time is this.
        self._overhead_s = max(transaction_s - real.BLOCK_S / 2, 0)
        self._pending, self._arrived = [], trio.Event()
        self._changed = defaultdict(trio.Event)
        self._seed_blocks_due = 0

    def open(self, network_id):
        self.state = ChainState(network_id)

    def seen_by(self, address):
        self._evm.set_balance(bytes.fromhex(address[2:]), 1000 * real.FUNDS_WEI)
        return _View(self, address)

    async def keep_mining(self):
        while True:
            if not (self._pending or self._seed_blocks_due):
                self._arrived = trio.Event()
                with trio.move_on_after(_QUIET_S):
                    await self._arrived.wait()
            await trio.sleep(real.BLOCK_S - trio.current_time() % real.BLOCK_S)
            self._mine()

    def _mine(self):
        self._evm.execution_context = self._context()
        block, gas, events = len(self._hashes), 0, []
        while self._pending and gas < BLOCK_GAS_LIMIT:
            sender, call, reply = self._pending.pop(0)
            self._evm.lock_changes()
            result = real.run_unsigned(self._evm, sender, call.to, call.data, call.value_wei)
            gas += BLOCK_GAS_LIMIT - result.get_gas_remaining()
            for _, topics, data in result.get_log_entries():
                packed = b"".join(topic.to_bytes(32) for topic in topics)
                events.append(decode_event(Log(block, 0, keccak(call.data), packed, data)))
            reply.send_nowait(result.is_success)
        self._hashes.append(keccak(self._hashes[-1] + bytes(1)))
        self.state.head = Head(block, self._evm.execution_context.timestamp)
        for event in events:
            self.state.apply(event)
        is_for_all = self._seed_blocks_due or not events
        self._seed_blocks_due = max(self._seed_blocks_due - 1, 0)
        if any(event.name in _NEED_A_SEED for event in events):
            self._seed_blocks_due, is_for_all = _SEED_BLOCKS, True
        tasks = [self.state.tasks.get(event.fields.get("task")) for event in events]
        for address in list(self._changed):
            if is_for_all or any(task is None or task.involves(address) for task in tasks):
                self._changed.pop(address).set()

    def _context(self):
        time = EPOCH_S + round(trio.current_time())
        return real.context_of(len(self._hashes), self._hashes[:-257:-1], 0, time)


class _View:
    """A node's `Chain`. It is woken only by blocks that can matter to it."""

    def __init__(self, chain, address):
        self._chain, self._address = chain, address
        self.state, self.contracts = chain.state, chain.contracts

    async def changed(self):
        await self._chain._changed[self._address].wait()

    async def send(self, call):
        await trio.sleep(self._chain._overhead_s)
        reply, replies = trio.open_memory_channel(1)
        self._chain._pending.append((self._address, call, reply))
        self._chain._arrived.set()
        if not await replies.receive():
            raise RevertedError(call.name)

    async def block_hash(self, number):
        await wait_for(self, lambda: self.state.head.block >= number)
        return self._chain._hashes[number]

    async def balance_wei(self):
        return self._chain._evm.get_balance(bytes.fromhex(self._address[2:]))

    async def gas_price_wei(self):
        return 1

    async def gas_used(self, _task):
        return 0
