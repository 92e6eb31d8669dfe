"""The requester's own bidding loop, on a virtual clock."""

from types import SimpleNamespace
from unittest.mock import AsyncMock

import numpy as np
import pytest
import trio
import trio.lowlevel

from node.jobs.handle import JobHandle
from node.jobs.store import JobStore
from node.roles.requester.bidding import BidCollector
from node.store.database import Database
from node.store.home import Home
from protocol.errors import PeerError
from protocol.ledger import Phase
from protocol.messages import Bid
from protocol.reputation import Score
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF
from protocol.scheduling import Trials
from tests.node.jobs.samples import job_of
from tests.node.markets import add_task, address, state_with

SCORES = {"good": Score(30, 0), "fair": Score(3, 0), "bad": Score(0, 20), "new": Score()}
PRICE = 2 * 10**15


class Market:
    def __init__(self, tmp_path):
        self.state = state_with("me", *SCORES)
        self.job = job_of(add_task(self.state, "me", deadline=1600))
        (self.posting,) = self.job.postings
        self.state._pools[self.posting.terms.pool] = {"one", "two", "three"}
        database = Database(tmp_path / "state.sqlite")
        database.put("", Trials(0.0))
        scores = {address(name): score for name, score in SCORES.items()}
        view = SimpleNamespace(score=lambda who: scores.get(who, Score()), trust=lambda who: 0)
        contracts = SimpleNamespace(
            rules=DEVNET_RULES, assign=lambda _terms, trainer, _price: trainer
        )
        chain = SimpleNamespace(
            state=self.state, changed=trio.sleep_forever, send=self.send, contracts=contracts
        )
        messenger = SimpleNamespace(
            address=address("me"),
            on_message=lambda _kind, handler: setattr(self, "take_bid", handler),
            publish=AsyncMock(),
        )
        jobs = JobStore(database)
        self.handle = JobHandle(jobs, Home(tmp_path), jobs.add(self.job).id)
        self.bids = BidCollector(chain, messenger, jobs, DEVNET_TARIFF, lambda: view)
        self.bids._random = np.random.default_rng(0)

    async def send(self, trainer):
        self.hired = next(name for name in SCORES if address(name) == trainer)

    async def hire(self, *script):
        """`script` is (second, a bidder's name or an action). Gives who was hired, and when."""
        started = trio.current_time()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.bids.assign_trainer, self.handle, self.posting, lambda: True)
            for second, event in script:
                await trio.sleep_until(started + second)
                event() if callable(event) else self.bid(event)
        return self.hired, trio.current_time() - started

    def bid(self, name, price_wei=PRICE):
        self.take_bid(address(name), Bid(self.posting.task, price_wei))

    def occupy(self, name, phase):
        task = add_task(self.state, "stranger", name, phase=phase, deadline=1060)
        return lambda: self.state.open_tasks.pop(task.id)


@pytest.fixture
async def market(tmp_path):
    return Market(tmp_path)


async def test_a_quick_bid_does_not_beat_a_record(market, autojump_clock):
    hired, took_s = await market.hire((0.1, "bad"), (4, "good"))
    assert (hired, took_s < 5) == ("good", True)


async def test_a_proven_trainer_that_never_bids_is_not_waited_for_long(market, autojump_clock):
    hired, took_s = await market.hire((0.1, "new"))
    assert (hired, 10 < took_s < 12) == ("new", True)


async def test_a_busy_proven_trainer_is_worth_waiting_for_over_a_failing_one(
    market, autojump_clock
):
    free = market.occupy("good", Phase.TRAINING)
    assert (await market.hire((0.1, "bad"), (20, free), (22, "good")))[0] == "good"


async def test_a_strangers_assignment_does_not_take_a_trainer_off_the_market(
    market, autojump_clock
):
    market.occupy("good", Phase.ASSIGNED)
    hired, took_s = await market.hire((0.1, "good"))
    assert (hired, took_s < 3) == ("good", True)


async def test_of_two_proven_trainers_the_free_one_is_hired(market, autojump_clock):
    market.occupy("good", Phase.TRAINING)
    market.occupy("good", Phase.TRAINING)
    market.occupy("good", Phase.TRAINING)
    assert (await market.hire((0.1, "good"), (0.2, "fair")))[0] == "fair"


async def test_bids_that_cannot_be_taken_are_refused(market, autojump_clock):
    def try_them():
        for name, price_wei, why in [
            ("unstaked", PRICE, "no trainer's stake"),
            ("me", PRICE, "does not take your bids"),
            ("good", 10**18, "does not fit the budget"),
            ("good", 0, "does not fit the budget"),
        ]:
            with pytest.raises(PeerError, match=why):
                market.bid(name, price_wei)

    assert (await market.hire((0.1, try_them), (0.2, "fair")))[0] == "fair"
