from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from node.common.config import TrainerLimits
from node.common.files import write_atomically
from node.peer import task_inputs
from node.peer.blob_store import BlobStore
from node.roles.trainer import Trainer
from protocol import pay
from protocol.errors import PeerError
from protocol.messages import Item, Want
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF
from tests.node.fakes import HandChain
from tests.node.markets import add_task, address, state_with
from tests.node.peer.test_blob_store import Holders
from tests.protocol.samples import SPEC

TOKENS = pay.training_tokens(SPEC)


def trainer_and_task(shortage=None, blob_store=None, worker=None, **limits):
    state = state_with("me", "requester")
    task = add_task(state, "requester")
    state._pools[task.terms.pool] = {"one", "two", "three"}
    chain = SimpleNamespace(
        state=state,
        contracts=SimpleNamespace(rules=DEVNET_RULES),
        balance_wei=AsyncMock(return_value=10**20),
    )
    capacity = SimpleNamespace(why_not_train=lambda *_: shortage)
    trainer = Trainer(
        chain=chain,
        messenger=SimpleNamespace(address=address("me"), has_peers=lambda: True),
        blob_store=blob_store,
        worker=worker,
        model_cache=SimpleNamespace(obtain=AsyncMock(), capacity=capacity),
        tariff=DEVNET_TARIFF,
        limits=TrainerLimits(**limits),
    )
    return trainer, task


async def quote(**settings):
    trainer, task = trainer_and_task(**settings)
    return await trainer._quote(task, SPEC)


async def test_the_floor_raises_a_bid_until_it_leaves_the_budget():
    usual_wei = await quote(max_tokens=TOKENS, max_row_tokens=SPEC.data.longest_row)

    assert await quote(min_bid_wei=usual_wei - 1) == usual_wei
    assert await quote(min_bid_wei=usual_wei + 1) == usual_wei + 1
    with pytest.raises(PeerError, match="budget is below"):
        await quote(min_bid_wei=2 * usual_wei)


@pytest.mark.parametrize(
    ("limit", "flag"),
    [
        ({"max_tokens": TOKENS - 1}, "--max-tokens"),
        ({"max_row_tokens": SPEC.data.longest_row - 1}, "--max-row-tokens"),
        ({"max_log_bytes": 1000}, "--max-log-gb"),
        ({"shortage": "too little memory"}, "too little memory"),
    ],
)
async def test_a_task_past_a_limit_gets_no_bid(limit, flag):
    with pytest.raises(PeerError, match=flag):
        await quote(**limit)


async def test_a_fault_of_the_worker_keeps_the_rows_and_is_reported_as_itself(
    tmp_path, monkeypatch
):
    blob_store = BlobStore(tmp_path, HandChain(), Holders(), address("me"))
    worker = SimpleNamespace(run=AsyncMock(side_effect=PeerError("the model has no such layer")))
    trainer, task = trainer_and_task(blob_store=blob_store, worker=worker)
    rows = blob_store.path(Want(task.id, Item.TRAINING_ROWS))
    write_atomically(rows, b"rows")
    monkeypatch.setattr(trainer._inputs, "split_seed", AsyncMock(return_value=bytes(32)))
    with pytest.raises(PeerError, match="training rows did not arrive"):
        await trainer.train(task, SPEC, 0)
    assert not rows.exists() and not worker.run.called

    write_atomically(rows, b"rows")
    monkeypatch.setattr(task_inputs, "read_training_rows", lambda *_: None)
    with pytest.raises(PeerError, match=r"^the model has no such layer$"):
        await trainer.train(task, SPEC, 0)
    assert rows.exists()
