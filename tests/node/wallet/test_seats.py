"""A verifier's exact seat is an extra, which never costs it another seat or its appeal."""

import logging
from types import SimpleNamespace

import pytest
import trio.testing
from msgspec.structs import replace

from node.common.config import NodeConfig
from node.peer.exact_proof import ExactProof
from node.peer.model_cache import ModelCache
from node.store.database import Database
from node.wallet.account import Wallet, WalletRequest
from node.wallet.seats import Seats
from node.worker.messages import BackendTest, BackendTests
from protocol.errors import LocalError, UserError
from protocol.exact import ARITHMETIC
from protocol.ledger import Deposit, Event, Phase
from protocol.model import pool_id
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF, TRAINERS
from tests.node.markets import add_task, state_with

STAKE = DEVNET_RULES.stake_wei
PASSED, FAILED = BackendTest("portable", None), BackendTest("avx2", "it gives other bits")


class Operator:
    """One account, on a chain that mines each call at once and charges `gas_wei` for it."""

    gas_wei = 0

    def __init__(self, home, model, stakes):
        self.state, self.funds_wei, self.joined = state_with(), int(stakes * STAKE), []
        self.contracts = SimpleNamespace(
            rules=DEVNET_RULES,
            join=lambda pool, wei: ("Joined", {"pool": pool, "paid_wei": wei}),
            leave=lambda pool: ("Left", {"pool": pool, "free_at": 10**9}),
        )
        self.database = Database(home / "database")
        self.models = ModelCache(NodeConfig(home, models=(str(model),)))
        self.pin = self.models.own[0].pin
        self.names = {TRAINERS: "trainer", self.pin.id: "ordinary"}
        self.names[pool_id(self.pin.id, ARITHMETIC)] = "exact"

    async def balance_wei(self):
        return self.funds_wei

    async def gas_price_wei(self):
        return 1

    async def send(self, call):
        name, fields = call
        self.funds_wei -= fields.get("paid_wei", 0) + self.gas_wei
        if name == "Joined":
            self.joined.append(self.names[fields["pool"]])
        self.state.apply(Event(name, fields | {"holder": "me"}, 1, b""))

    send_until_mined = send

    def start(self, *tests, exact=True, trainer=False):
        async def run(*_):
            if not tests:
                raise LocalError("The worker crashed.")
            return BackendTests(tests)

        proof = ExactProof(SimpleNamespace(run=run)) if exact else None
        roles = {"trainer": trainer, "verifier": True, "exact_proof": proof}
        return Seats(self, self.database, "me", self.models, DEVNET_TARIFF, **roles)

    def seated(self):
        return {name for pool, name in self.names.items() if self.state.is_seated(pool, "me")}


@pytest.fixture
def operator(tmp_path, llama, caplog):
    caplog.set_level(logging.INFO)
    return lambda stakes=10, model=llama: Operator(tmp_path, model, stakes)


@pytest.mark.parametrize(
    ("stakes", "seated"),
    [(1, {"ordinary"}), (2.999, {"ordinary"}), (3, {"ordinary", "exact"})],
)
async def test_the_exact_seat_is_taken_only_if_a_stake_is_left(operator, caplog, stakes, seated):
    node = operator(stakes)
    seats = node.start(FAILED, PASSED)
    await seats.take()
    await seats.take()

    assert node.seated() == seated
    assert caplog.text.count("No seat is taken") == ("exact" not in seated)
    assert caplog.text.count('back end "portable". "avx2" is not used: it gives other bits.') == 1


async def test_money_that_another_seat_waits_for_is_not_staked(operator):
    node = operator(3)
    node.models.capacity.why_not_verify = lambda *given: None if given[-1] else "no memory"
    with pytest.raises(UserError, match="no memory"):
        await node.start(PASSED, trainer=True).take()
    assert node.seated() == {"trainer"}


@pytest.mark.parametrize(
    ("tests", "exact"), [([FAILED], True), ([], True), ([PASSED], False)], ids=str
)
async def test_an_exact_seat_that_a_crash_left_is_given_up_unless_proved(operator, tests, exact):
    node = operator()
    await node.start(PASSED).take()
    await node.start(PASSED).take()
    assert node.joined == ["ordinary", "exact"]

    await node.start(*tests, exact=exact).take()
    assert node.seated() == {"ordinary"}


async def test_a_clean_restart_takes_both_seats_back_with_no_money(operator):
    node = operator()
    seats = node.start(PASSED)
    await seats.take()
    await seats.leave(1)
    assert node.seated() == set()

    node.funds_wei = 0
    await node.start(PASSED).take()
    assert node.seated() == {"ordinary", "exact"}


async def test_a_model_that_is_not_covered_has_one_seat(operator, gpt2, caplog):
    node = operator(model=gpt2)
    await node.start(PASSED).take()

    assert node.seated() == {"ordinary"}
    assert "it is a gpt2 model" in caplog.text


@pytest.mark.parametrize(
    ("stakes", "test", "joined"),
    [
        (3, PASSED, ["exact", "ordinary"]),
        (2.999, PASSED, ["ordinary"]),
        (1.999, PASSED, []),
        (3, FAILED, ["ordinary"]),
    ],
)
async def test_on_demand_the_exact_seat_comes_first(operator, nursery, stakes, test, joined):
    node = operator(stakes)
    node.gas_wei = STAKE // 10**4
    node.models.own.clear()  # As if it had been fetched.
    seats = node.start(test)
    nursery.start_soon(seats.join_on_demand)
    for _ in range(2):
        seats.on_pool_request(node.pin)
        await trio.testing.wait_all_tasks_blocked()

    assert node.joined == joined


async def test_a_strangers_request_does_not_stake_what_defends_a_bond(operator, nursery):
    node = operator(3)
    node.models.own.clear()
    task = add_task(node.state, "requester", phase=Phase.TRAINING)
    terms = replace(task.terms, fee_wei=STAKE // 4)
    node.state.open_tasks[task.id] = replace(task, trainer="me", terms=terms)
    seats = node.start(PASSED)
    nursery.start_soon(seats.join_on_demand)
    seats.on_pool_request(node.pin)
    await trio.testing.wait_all_tasks_blocked()

    assert node.joined == []


async def test_the_wallet_moves_both_of_a_models_seats_or_the_one_named(operator, llama):
    node = operator()
    seats = node.start(PASSED)
    await seats.take()
    wallet = Wallet(node, node.database, "me", seats)

    async def after(action, exact=None):
        await wallet.perform(action, WalletRequest(model=str(llama), exact=exact))
        await seats.take()
        return node.seated()

    assert [
        (x["for"].endswith("(exact)"), x["exact"]) for x in (await wallet.summary())["stakes"]
    ] == [
        (False, False),
        (True, True),
    ]
    assert await after("unstake") == set()
    assert await after("stake", exact=True) == {"exact"}
    assert await after("stake") == {"ordinary", "exact"}
    assert await after("unstake", exact=True) == {"ordinary"}
    assert await after("unstake", exact=False) == set()
    assert await after("stake", exact=False) == {"ordinary"}
    with pytest.raises(UserError, match="give --model"):
        await wallet.perform("unstake", WalletRequest(exact=True))
    with pytest.raises(UserError, match="has not proved exact arithmetic"):
        await node.start(FAILED).add(str(llama), exact=True)


def penalise(node, kind, closed_at):
    task = add_task(node.state, "requester", "trainer", closed_at=closed_at)
    deposits = (Deposit("me", f"penalty: {kind}", STAKE // 10),)
    terms = replace(task.terms, pool=node.pin.id)
    node.state.tasks[task.id] = replace(task, terms=terms, deposits=deposits)
    node.state.apply(Event("Left", {"pool": node.pin.id, "holder": "me", "free_at": 10**9}, 1, b""))
    node.state.stakes("me")[node.pin.id].amount_wei -= STAKE // 10


@pytest.mark.parametrize(
    ("kinds", "apart_s", "stakes", "why_not"),
    [
        (["absent"] * 4, 60, 10, None),
        (["absent"] * 5, 60, 10, "half a stake in a day"),
        (["absent"] * 5, 30_000, 10, None),
        (["lazy"], 60, 10, "its checks may be faulty"),
        (["absent"], 60, 1.1, "it cannot spare the money"),
    ],
)
async def test_a_seat_is_taken_again_only_after_a_few_absences(
    operator, nursery, caplog, autojump_clock, kinds, apart_s, stakes, why_not
):
    node = operator(stakes)
    seats = node.start(exact=False)
    await seats.take()
    nursery.start_soon(seats.maintain_forever)
    for number, kind in enumerate(kinds):
        penalise(node, kind, number * apart_s)
        await trio.sleep(100)

    assert node.seated() == (set() if why_not else {"ordinary"})
    assert caplog.text.count("Lost the seat for verifying") == len(kinds)
    assert (why_not or "Taking it again") in caplog.messages[-1] + caplog.messages[-2]


async def test_a_seat_that_was_given_up_is_not_taken_again(operator, nursery, autojump_clock):
    node = operator()
    seats = node.start(exact=False)
    await seats.take()
    penalise(node, "absent", 0)
    seats.give_up(node.pin.id)
    nursery.start_soon(seats.maintain_forever)
    await trio.sleep(100)

    assert node.seated() == set()
