"""Following a chain that forks, lags, fails and caps its queries."""

import random
from contextlib import closing

import pytest
import trio
from eth_abi import encode
from eth_utils import keccak, to_checksum_address
from msgspec.structs import replace

from contracts.binding import Log
from contracts.rpc import ChainError, RpcRefusedError, SlowReplyError, UnusableReplyError, connect
from node.chain.follower import ChainFollower, ReorganisedError
from node.chain.reader import BLOCKS_PER_QUERY, Block, ChainReader
from node.common.concurrency import background_tasks
from node.store.database import MAX_SYNC_POINTS, Database
from protocol.errors import LocalError
from tests.bootstrap.test_network_file import NETWORK
from tests.protocol.samples import keys_of

ENTERED = keccak(b"Entered(address,uint256)")


def account(number):
    return to_checksum_address(number.to_bytes(20))


class ForkingChain(ChainReader):
    """Blocks in memory, behind the real reader's `logs`. Each event is an account's entry."""

    def __init__(self):
        self.w3, self.contracts = connect(NETWORK.rpc), Queries(self)
        self._span, self._full_queries = BLOCKS_PER_QUERY, 0
        self.blocks, self._made = [], 0
        self.mine(*[None] * NETWORK.deploy_block)

    def mine(self, *entrants):
        for entrant in entrants:
            self._made += 1
            parent = self.blocks[-1][0].hash if self.blocks else b""
            number = len(self.blocks)
            self.blocks.append((Block(number, number, self._made.to_bytes(32), parent), entrant))

    def replace_last(self, count, *entrants):
        del self.blocks[-count:]
        self.mine(*entrants)

    def block(self, number=None):
        if number is not None and number >= len(self.blocks):
            raise ChainError("no such block")
        return self.blocks[-1 if number is None else number][0]

    def entered(self, through):
        return {account(entrant) for _, entrant in self.blocks[: through + 1] if entrant}


class Queries:
    def __init__(self, chain):
        self._chain, self.cap, self.error, self.count = chain, BLOCKS_PER_QUERY, RpcRefusedError, 0

    def logs(self, first, last, _task):
        self.count += 1
        if last - first >= self.cap:
            raise self.error("no")
        return [
            Log(block.number, 0, block.hash, ENTERED + who.to_bytes(32), encode(["uint256"], [1]))
            for block, who in self._chain.blocks[first : last + 1]
            if who
        ]


@pytest.fixture
def chain():
    return ForkingChain()


@pytest.fixture
def database(tmp_path):
    with closing(Database(tmp_path / "state.sqlite")) as database:
        yield database


@pytest.fixture
def start(chain, database):
    def start(confirmations=0):
        network = replace(NETWORK, confirmations=confirmations)
        return ChainFollower(chain, network, keys_of("follower"), database)

    return start


async def test_events_count_from_the_deployment_block_on(chain, start):
    chain.mine(1, 2)
    follower = start()
    await follower.catch_up()
    assert follower.state.entered == {account(1), account(2)}


async def test_a_reorg_inside_the_confirmation_depth_is_never_seen(chain, start):
    follower = start(confirmations=2)
    chain.mine(1, 2, 3)
    await follower.catch_up()
    assert (follower.state.entered, follower.state.head.block) == ({account(1)}, 4)

    chain.replace_last(2, 4, None, None)
    await follower.catch_up()
    assert follower.state.entered == {account(1), account(4)}


async def test_empty_blocks_can_be_replaced_by_ones_with_events(chain, start):
    follower = start()
    for entrant in (1, None, None):
        chain.mine(entrant)
        await follower.catch_up()
    chain.replace_last(2, 2, None, None)
    await follower.catch_up()
    assert follower.state.entered == {account(1), account(2)}


@pytest.mark.parametrize("while_running", [True, False])
@pytest.mark.parametrize("depth", [1, MAX_SYNC_POINTS + 1])
async def test_undone_events_leave_the_home(chain, start, depth, while_running):
    follower = start()
    for entrant in range(1, depth + 3):
        chain.mine(entrant)
        await follower.catch_up()
    chain.replace_last(depth, 999, *[None] * depth)

    with pytest.raises(ReorganisedError, match="confirmations"):
        await (follower if while_running else start()).catch_up()
    again = start()
    await again.catch_up()
    assert again.state.entered == {account(1), account(2), account(999)}


async def test_an_endpoint_that_lags_undoes_nothing(chain, start):
    chain.mine(1, None, 2)
    await start().catch_up()
    whole, chain.blocks = chain.blocks, chain.blocks[:-1]
    follower = start()
    await follower.catch_up()
    assert (follower.state.head.block, len(follower.state.entered)) == (0, 2)

    chain.blocks = whole
    await follower.catch_up()
    assert (follower.state.head.block, len(follower.state.entered)) == (6, 2)


@pytest.mark.parametrize("seed", range(5))
async def test_through_random_forks_and_restarts_the_state_is_the_chains(chain, start, seed):
    chance, confirmations = random.Random(seed), seed % 3
    chain.mine(*[None] * 8)
    follower, restarts = start(confirmations), 0
    for step in range(1, 150):
        depth = chance.choice([0, 0, 0, 1, 2, 5])
        fresh = [chance.choice([None, 10 * step + n]) for n in range(depth + chance.randint(1, 3))]
        chain.replace_last(depth, *fresh) if depth else chain.mine(*fresh)
        follower = start(confirmations) if chance.random() < 0.1 else follower
        try:
            await follower.catch_up()
        except ReorganisedError:
            follower, restarts = start(confirmations), restarts + 1
            await follower.catch_up()
        assert follower.state.entered == chain.entered(len(chain.blocks) - 1 - confirmations)
    assert restarts


@pytest.mark.parametrize("error", [RpcRefusedError, SlowReplyError, UnusableReplyError])
@pytest.mark.parametrize("cap", [1, 5, 1000])
def test_a_capped_endpoint_is_read_whole_in_few_queries(chain, cap, error):
    chain.mine(*range(1, 3001))
    chain.contracts.cap, chain.contracts.error = cap, error
    assert [log.block for log in chain.logs(4, 3003)] == list(range(4, 3004))
    assert chain.contracts.count <= 2.2 * 3000 / cap + 13


@pytest.mark.parametrize(("error", "queries"), [(ChainError, 1), (RpcRefusedError, 10)])
def test_an_outage_is_not_taken_for_a_cap(chain, error, queries):
    chain.mine(*[None] * 1000)
    chain.contracts.cap, chain.contracts.error = 0, error
    with pytest.raises(error):
        list(chain.logs(4, 1003))
    chain.contracts.cap = BLOCKS_PER_QUERY
    list(chain.logs(4, 1003))
    assert chain.contracts.count == queries + 1


async def test_a_long_catch_up_keeps_its_progress(chain, start):
    chain.mine(1, *[None] * (2 * BLOCKS_PER_QUERY + 10))
    await start().catch_up()
    chain.contracts.count = 0
    follower = start()
    await follower.catch_up()
    assert (follower.state.entered, chain.contracts.count) == ({account(1)}, 1)


@pytest.mark.parametrize("fault", ["endpoint", "disk"])
async def test_following_outlasts_a_fault(chain, database, start, fault, monkeypatch, caplog):
    failed = trio.Event()
    token = trio.lowlevel.current_trio_token()

    def fail(*_):
        token.run_sync_soon(failed.set)
        raise (ChainError if fault == "endpoint" else LocalError)("It is broken.")

    follower = start()
    chain.mine(1)
    monkeypatch.setattr(
        *((chain, "block") if fault == "endpoint" else (database, "add_logs")), fail
    )
    async with background_tasks(follower.follow):
        await failed.wait()
        monkeypatch.undo()
        await follower.changed()
    assert follower.state.entered == start().state.entered == {account(1)}
    assert "It is broken. Retrying." in caplog.text
