from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from node.common.config import TrainerLimits
from node.roles.trainer import Trainer
from protocol import pay
from protocol.errors import PeerError
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF
from tests.node.markets import add_task, address, state_with
from tests.protocol.samples import SPEC

TOKENS = pay.training_tokens(SPEC)


async def quote(tmp_path, shortage=None, **asking):
    async def balance_wei():
        return 10**20

    state = state_with("me")
    task = add_task(state, "requester")
    state._pools[task.terms.pool] = {"one", "two", "three"}
    peer = SimpleNamespace(
        address=address("me"),
        rules=DEVNET_RULES,
        network_file=SimpleNamespace(tariff=DEVNET_TARIFF),
        chain=SimpleNamespace(state=state, balance_wei=balance_wei),
        network=SimpleNamespace(connected_peers=lambda: [b"peer"]),
        blob_store=SimpleNamespace(folder=lambda _: tmp_path),
        home=SimpleNamespace(path=tmp_path),
    )
    capacity = SimpleNamespace(why_not_train=lambda *_: shortage)
    model_cache = SimpleNamespace(obtain=AsyncMock(), capacity=capacity)
    return await Trainer(peer, None, model_cache, TrainerLimits(**asking))._quote(task, SPEC)


async def test_the_floor_raises_a_bid_until_it_leaves_the_budget(tmp_path):
    usual_wei = await quote(tmp_path, max_tokens=TOKENS, max_row_tokens=SPEC.data.longest_row)

    assert await quote(tmp_path, min_bid_wei=usual_wei - 1) == usual_wei
    assert await quote(tmp_path, min_bid_wei=usual_wei + 1) == usual_wei + 1
    with pytest.raises(PeerError, match="budget is below"):
        await quote(tmp_path, min_bid_wei=2 * usual_wei)


@pytest.mark.parametrize(
    ("limit", "flag"),
    [
        ({"max_tokens": TOKENS - 1}, "--max-tokens"),
        ({"max_row_tokens": SPEC.data.longest_row - 1}, "--max-row-tokens"),
        ({"max_log_bytes": 1000}, "--max-log-gb"),
        ({"shortage": "too little memory"}, "too little memory"),
    ],
)
async def test_a_task_past_a_limit_gets_no_bid(tmp_path, limit, flag):
    with pytest.raises(PeerError, match=flag):
        await quote(tmp_path, **limit)
