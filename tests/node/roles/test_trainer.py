from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
import trio
from msgspec.structs import replace

from contracts.rpc import ChainError
from node.common.config import TrainerLimits
from node.common.files import write_atomically
from node.peer import task_inputs
from node.peer.blob_store import BlobStore
from node.roles.v1.trainer import TrainerV1
from protocol import pay
from protocol.errors import PeerError
from protocol.identity import Identity
from protocol.ledger import Head, Phase
from protocol.messages import ExactInquiry, Item, Want, Willingness
from protocol.money import COIN
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF
from protocol.task import Audit, AuditMode
from protocol.v1 import pay as pay_v1
from tests.node.fakes import HandChain
from tests.node.markets import add_task, address, state_with
from tests.node.peer.test_blob_store import Holders
from tests.protocol.samples import EXACT, SPEC, with_recipe

TOKENS = pay.training_tokens(SPEC)


def trainer_and_task(shortage=None, blob_store=None, worker=None, exact_proof=None, **limits):
    state = state_with("me", "requester")
    task = add_task(state, "requester")
    state._pools[task.terms.pool] = {"one", "two", "three"}
    chain = SimpleNamespace(
        state=state,
        contracts=SimpleNamespace(rules=DEVNET_RULES),
        balance_wei=AsyncMock(return_value=10**20),
        gas_price_wei=AsyncMock(return_value=10**9),
    )
    capacity = SimpleNamespace(why_not_train=lambda *_: shortage)
    trainer = TrainerV1(
        chain=chain,
        messenger=SimpleNamespace(address=address("me"), has_peers=lambda: True),
        blob_store=blob_store,
        worker=worker,
        model_cache=SimpleNamespace(obtain=AsyncMock(), capacity=capacity, find=lambda _: None),
        tariff=DEVNET_TARIFF,
        limits=TrainerLimits(**limits),
        exact_proof=exact_proof,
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
        ({"max_bond_wei": 1000}, "--max-bond"),
        ({"shortage": "too little memory"}, "too little memory"),
    ],
)
async def test_a_task_past_a_limit_gets_no_bid(limit, flag):
    with pytest.raises(PeerError, match=flag):
        await quote(**limit)


async def test_a_task_that_claims_a_huge_size_cannot_bond_most_of_the_wallet():
    trainer, task = trainer_and_task()
    spec = with_recipe(batch_size=32, total_steps=4000)
    spec = replace(spec, model_parameters=10**9, steps=4000)  # A bid of 64 coins, of its 100.
    terms = pay_v1.fair_terms(
        spec, DEVNET_TARIFF, DEVNET_RULES, "them", 10**3 * COIN, recheck=False
    )
    with pytest.raises(PeerError, match="--max-bond"):
        await trainer._quote(replace(task, terms=terms), spec)

    trainer, _ = trainer_and_task(max_bond_wei=65 * COIN)
    assert await trainer._quote(replace(task, terms=terms), spec) > 64 * COIN


@pytest.mark.parametrize(
    ("funds", "steps", "bid"),
    [(989, 1000, 112), (14, 100, 11)],
    ids=["from the faucet", "from --funds"],
)
async def test_a_devnets_trainer_bids_on_a_7b_model_with_no_flag(funds, steps, bid):
    trainer, task = trainer_and_task()
    trainer._chain.balance_wei.return_value = funds * COIN
    spec = with_recipe(batch_size=32, total_steps=steps)
    spec = replace(spec, model_parameters=7 * 10**9, steps=steps)
    terms = pay_v1.fair_terms(
        spec, DEVNET_TARIFF, DEVNET_RULES, "them", 10**3 * COIN, recheck=False
    )

    assert await trainer._quote(replace(task, terms=terms), spec) // COIN == bid


async def test_a_fee_over_four_times_the_standard_gets_no_bid():
    trainer, task = trainer_and_task()

    def paying(fee_wei):
        return replace(task, terms=replace(task.terms, fee_wei=fee_wei, budget_wei=COIN))

    assert await trainer._quote(paying(4 * task.terms.fee_wei), SPEC)
    with pytest.raises(PeerError, match=r"fee.* is too high"):
        await trainer._quote(paying(4 * task.terms.fee_wei + 1), SPEC)


async def test_a_task_gets_a_bid_only_with_time_to_send_every_opening():
    trainer, task = trainer_and_task()
    spec = replace(SPEC, adapter_parameters=3 * 10**7, audit=Audit(AuditMode.FULL, 20, 8))
    network = DEVNET_TARIFF, DEVNET_RULES
    terms = pay_v1.fair_terms(spec, *network, "them", COIN, recheck=False)
    with pytest.raises(PeerError, match="too short to send every group its opening"):
        await trainer._quote(replace(task, terms=terms), spec)

    ample = replace(terms, check_s=pay_v1.ample_check_s(spec, *network))
    assert await trainer._quote(replace(task, terms=ample), spec)


async def test_the_bonds_that_it_holds_count_towards_the_limit():
    trainer, task = trainer_and_task(max_bond_wei=COIN)
    assert await trainer._quote(task, SPEC)
    add_task(trainer._chain.state, "requester", "me", phase=Phase.CHECKING, price_wei=COIN)
    with pytest.raises(PeerError, match="--max-bond"):
        await trainer._quote(task, SPEC)


async def test_gas_is_kept_at_its_real_price_and_for_every_bond():
    trainer, task = trainer_and_task()
    trainer._chain.gas_price_wei.return_value = 10**13  # 10 coins for a million gas.
    assert await trainer._quote(task, SPEC)
    add_task(trainer._chain.state, "requester", "me", phase=Phase.CHECKING)
    with pytest.raises(PeerError, match="cannot afford the bond, its gas"):
        await trainer._quote(task, SPEC)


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
    monkeypatch.setattr("node.roles.trainer.why_not_train", lambda *_, **__: None)
    with pytest.raises(PeerError, match=r"^the model has no such layer$"):
        await trainer.train(task, SPEC, 0)
    assert rows.exists()


async def test_rows_that_are_said_to_be_huge_are_given_up_in_time_to_withdraw(
    tmp_path, monkeypatch, autojump_clock
):
    chain, requester = HandChain(), address("requester")
    chain.state.identities = {requester: Identity(requester, b"requester", b"")}
    blob_store = BlobStore(tmp_path, chain, Holders(requester="stalls"), address("me"))
    trainer, task = trainer_and_task(blob_store=blob_store)
    trainer._chain.state.head = Head(1, 0)
    monkeypatch.setattr(trainer._inputs, "split_seed", AsyncMock(return_value=bytes(32)))
    spec = replace(SPEC, data=replace(SPEC.data, rows=2**20, tokens=2**32, longest_row=2**12))

    with trio.fail_after(DEVNET_RULES.withdraw_s), pytest.raises(PeerError, match="not arrive"):
        await trainer.train(task, spec, DEVNET_RULES.withdraw_s // 2)


@pytest.mark.parametrize(("now", "raised"), [(0, "unfair"), (DEVNET_RULES.withdraw_s, "trained")])
async def test_unfair_rows_are_refused_only_while_that_does_not_cost_the_bond(
    tmp_path, monkeypatch, now, raised
):
    blob_store = BlobStore(tmp_path, HandChain(), Holders(), address("me"))
    worker = SimpleNamespace(run=AsyncMock(side_effect=PeerError("trained")))
    trainer, task = trainer_and_task(blob_store=blob_store, worker=worker)
    trainer._inputs, trainer._chain.state.head = AsyncMock(), Head(1, now)
    monkeypatch.setattr("node.roles.trainer.why_not_train", lambda *_, **__: "unfair")

    with pytest.raises(PeerError, match=raised):
        await trainer.train(task, SPEC, DEVNET_RULES.withdraw_s // 2)


def proving(backend):
    return {"exact_proof": SimpleNamespace(backend=AsyncMock(return_value=backend))}


@pytest.mark.parametrize(
    ("settings", "spec", "why", "willingness"),
    [
        ({}, EXACT, "--no-exact", Willingness.NOT_IN_EXACT),
        (proving(None), EXACT, "has not proved", Willingness.NOT_IN_EXACT),
        (
            proving("portable"),
            with_recipe(EXACT, arithmetic="exact-0"),
            "arithmetic is exact-0",
            Willingness.NOT_IN_EXACT,
        ),
        (proving("portable") | {"max_tokens": 1}, EXACT, "--max-tokens", Willingness.UNWILLING),
    ],
)
async def test_an_exact_task_needs_that_very_arithmetic_proved(settings, spec, why, willingness):
    trainer, task = trainer_and_task(**settings)
    terms = replace(task.terms, pool=spec.pool, spec_hash=spec.hash)

    with pytest.raises(PeerError, match=why):
        await trainer._quote(replace(task, terms=terms), spec)
    assert (await trainer._on_inquiry("", ExactInquiry(spec, terms))).willingness == willingness


async def test_an_exact_task_that_would_draw_unproved_verifiers_gets_no_bid():
    trainer, task = trainer_and_task(**proving("portable"))
    terms = replace(task.terms, spec_hash=EXACT.hash)

    with pytest.raises(PeerError, match="differ in pool"):
        await trainer._quote(replace(task, terms=terms), EXACT)


async def test_an_inquiry_is_answered_while_the_chain_is_down():
    trainer, task = trainer_and_task()
    trainer._chain.gas_price_wei.side_effect = ChainError("unreachable")
    reply = await trainer._on_inquiry("", ExactInquiry(SPEC, task.terms))

    assert reply.willingness == Willingness.UNWILLING
