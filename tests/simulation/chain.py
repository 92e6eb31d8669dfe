"""The compiled contracts on py-evm, with signed transactions, a mempool and late mining."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import trio
from eth.constants import BLANK_ROOT_HASH
from eth.db.atomic import AtomicDB
from eth.db.backends.memory import MemoryDB
from eth.vm.execution_context import ExecutionContext
from eth.vm.forks.prague import PragueVM
from eth.vm.forks.prague.state import PragueState
from eth.vm.spoof import SpoofTransaction
from eth_utils import function_abi_to_4byte_selector, keccak, to_checksum_address

from bootstrap.chain.errors import ExecutionRevertedError
from bootstrap.chain.mempool import Mempool
from bootstrap.chain.transactions import BLOCK_GAS_LIMIT, decode_transaction
from bootstrap.deploy import contract_address, deploy, deploy_v2
from contracts.artifact import NAMES, V2_NAMES, load_artifact
from contracts.binding import Log, decode_event
from node.chain.state import ChainState
from protocol.identity import network_id
from protocol.ledger import Head
from protocol.money import COIN
from protocol.versions import version_of
from tests.simulation.process import EPOCH_S

CHAIN_ID = 1337
BLOCK_S = 1
BASE_FEE_WEI = TIP_WEI = 10**6
FUNDS_WEI = 1000 * COIN
DEPLOY_BLOCK = 10
NOBODY = "0x" + "00" * 20
MINER = "0x" + "11" * 20
_DEPLOYER = "0x" + "22" * 20
ADDRESSES = [contract_address(_DEPLOYER, nonce) for nonce in range(4)]  # In deployment's order.


@dataclass(frozen=True)
class Mined:
    """A transaction that is in a block."""

    hash: bytes
    sender: str
    name: str
    call: tuple[bytes, bytes]
    offered_at: int  # The height at which its nonce was first offered.
    block: int
    output: bytes
    succeeded: bool
    gas: int
    gas_price_wei: int
    logs: list[Log]


class Blockchain:
    """The simulated chain, which mines a block each virtual second."""

    def __init__(self, world, most_wait_blocks, rules, base_fee_wei=BASE_FEE_WEI):
        self.version, self.base_fee_wei = version_of(rules), base_fee_wei
        self.contracts = ADDRESSES[: 2 + self.version]
        self.registry, *_, self.market = self.contracts
        self._world = world
        self._chance = world.chance("mining")
        self._most_wait_blocks = most_wait_blocks
        self._mempool, self._waits = Mempool(), {}
        self._hashes = [self._chance.randbytes(32) for _ in range(DEPLOY_BLOCK + 1)]
        entries, root = deployed(rules)
        self._evm = PragueState(AtomicDB(MemoryDB(dict(entries))), self._context(), root)
        self._blocks_of = defaultdict(list)
        self.mined = {}
        self.logs = []
        self.state = ChainState(
            network_id(CHAIN_ID, self.market, self.hash_of(DEPLOY_BLOCK)), self.version
        )

    @property
    def height(self):
        return len(self._hashes) - 1

    def hash_of(self, number):
        return self._hashes[number]

    def fund(self, address):
        self._evm.set_balance(_raw(address), FUNDS_WEI)

    def balance_wei(self, address):
        return self._evm.get_balance(_raw(address))

    def count(self, address, block):
        return bisect_right(self._blocks_of[address], block)

    def pending_count(self, address):
        return self._mempool.next_nonce(_raw(address), self.count(address, self.height))

    def is_idle(self):
        return not self._mempool.in_mining_order(self.base_fee_wei)

    def call(self, sender, to, data, value_wei):
        """Run it in the next block, and undo it. Returns its output and its gas."""
        self._evm.lock_changes()
        snapshot = self._evm.snapshot()
        self._evm.execution_context = self._context()
        result = run_unsigned(self._evm, sender, to, data, value_wei)
        self._evm.revert(snapshot)
        if result.is_error:
            raise ExecutionRevertedError(result.output)
        return result.output, BLOCK_GAS_LIMIT - result.get_gas_remaining()

    def decode(self, raw):
        return decode_transaction(raw, CHAIN_ID)

    def offer(self, transaction):
        sender, nonce = transaction.sender, transaction.nonce
        account = self._evm.get_nonce(sender), self._evm.get_balance(sender)
        self._mempool.add(transaction, *account, 0)
        wait = self._chance.randint(0, self._most_wait_blocks) * (self._chance.random() < 0.3)
        self._waits.setdefault((sender, nonce), (self.height, self.height + wait))

    async def keep_mining(self):
        while True:
            await trio.sleep(BLOCK_S)
            ready = self._mempool.in_mining_order(self.base_fee_wei)
            self._evm.execution_context = self._context(self.base_fee_wei)
            for transaction in ready:
                offered_at, due = self._waits[transaction.sender, transaction.nonce]
                is_next = transaction.nonce == self._evm.get_nonce(transaction.sender)
                if is_next and due <= self.height:
                    self._mine(transaction, offered_at)
            self._hashes.append(keccak(self._hashes[-1] + self._chance.randbytes(32)))
            self.state.head = Head(self.height, time_of(self.height), self.base_fee_wei)

    def _mine(self, transaction, offered_at):
        block, sender = self.height + 1, to_checksum_address(transaction.sender)
        self._mempool.remove(transaction.sender, transaction.nonce)
        self._evm.lock_changes()
        result = self._evm.apply_transaction(transaction)
        logs = [
            Log(
                block,
                index,
                transaction.hash,
                b"".join(t.to_bytes(32) for t in topics),
                data,
                self.version,
            )
            for index, (_, topics, data) in enumerate(result.get_log_entries(), len(self.logs))
        ]
        mined = Mined(
            hash=transaction.hash,
            sender=sender,
            name=name_of(transaction.data),
            call=(transaction.to, transaction.data),
            offered_at=offered_at,
            block=block,
            output=result.output,
            succeeded=result.is_success,
            gas=PragueVM.finalize_gas_used(transaction, result),
            gas_price_wei=self._evm.get_gas_price(transaction),
            logs=logs,
        )
        self.mined[mined.hash] = mined
        self._blocks_of[sender].append(block)
        self.logs += logs
        events = list(map(decode_event, logs))
        for event in events:
            self.state.apply(event)
        outcome = " ".join(event.name for event in events) if mined.succeeded else "reverted"
        by = self._world.name_of(sender)
        self._world.note("chain", f"{mined.name} {mined.hash.hex()[:8]} by {by}: {outcome}")

    def _context(self, base_fee_wei=0):
        return context_of(self.height + 1, self._hashes[:-257:-1], base_fee_wei)


def time_of(block):
    return EPOCH_S + BLOCK_S * (block - DEPLOY_BLOCK)


def name_of(data):
    return _functions().get(data[:4], "nothing")


@cache
def _functions():
    entries = (entry for name in (*NAMES, *V2_NAMES) for entry in load_artifact(name).abi)
    functions = (entry for entry in entries if entry["type"] == "function")
    return {function_abi_to_4byte_selector(entry): entry["name"] for entry in functions}


@cache
def deployed(rules):
    store = MemoryDB()
    evm = PragueState(AtomicDB(store), context_of(DEPLOY_BLOCK, [], 0), BLANK_ROOT_HASH)

    def send(to, data, confirmations=0):
        created = to_checksum_address(run_unsigned(evm, _DEPLOYER, to, data).msg.storage_address)
        return {"contractAddress": created, "blockNumber": DEPLOY_BLOCK, "blockHash": b""}

    deployer = SimpleNamespace(address=_DEPLOYER, next_nonce=lambda: 0, send=send)
    (deploy_v2 if version_of(rules) == 2 else deploy)(deployer, rules)
    evm.persist()
    return store.kv_store, evm.state_root


def run_unsigned(evm, sender, to, data, value_wei=0):
    unsigned = PragueVM.create_unsigned_transaction(
        nonce=evm.get_nonce(_raw(sender)),
        gas_price=0,
        gas=BLOCK_GAS_LIMIT,
        to=_raw(to) if to else b"",
        value=value_wei,
        data=bytes(data),
    )
    return evm.apply_transaction(SpoofTransaction(unsigned, from_=_raw(sender)))


def context_of(number, earlier_hashes, base_fee_wei, time=None):
    return ExecutionContext(
        coinbase=_raw(MINER),
        timestamp=time or time_of(number),
        block_number=number,
        difficulty=0,
        mix_hash=bytes(32),
        gas_limit=BLOCK_GAS_LIMIT,
        prev_hashes=earlier_hashes,
        chain_id=CHAIN_ID,
        base_fee_per_gas=base_fee_wei,
        excess_blob_gas=0,
    )


def _raw(address):
    return bytes.fromhex(address[2:])
