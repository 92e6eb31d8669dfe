"""From announcing a task to assigning it: collecting bids, and choosing one."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import trio

from node.chain.interface import Chain
from node.common.backoff import Backoff
from node.common.concurrency import background_tasks
from node.jobs.eligibility import Eligibility
from node.jobs.events import EventKind, labelled
from node.jobs.handle import JobHandle
from node.jobs.records import AnyPosting, TrainerChoice
from node.jobs.store import JobStore
from node.peer.messenger import Messenger
from protocol.errors import PeerError
from protocol.job_plan import Slot
from protocol.ledger import Phase
from protocol.market import pricing_for
from protocol.messages import Bid, announcement_of
from protocol.reputation import Reputation
from protocol.rules import TRAINERS, Tariff
from protocol.scheduling import Decision, Offer, choose, is_failing
from protocol.versions import AnyRules, AnyTask

BIDDING_S = 1.5  # After the first bid.
ANNOUNCE_S = 2.0
MAX_ANNOUNCE_S = 20.0
BID_LIFE_S = 30.0  # A trainer that is still free bids again at each announcement.
MAX_BIDS = 256


def grace_for(rules: AnyRules) -> float:
    """How long a free trainer may take to bid, or to take up an assignment."""
    return rules.accept_s / 6


@dataclass(frozen=True)
class _Auction:
    handle: JobHandle
    posting: AnyPosting
    bids: dict[str, tuple[int, float]] = field(default_factory=dict)  # Price and time, by trainer.

    @property
    def slot(self) -> Slot:
        return self.handle.job.plan.slot_of(self.posting.spec)


class BidCollector:
    """Announces open tasks, takes trainers' bids, and assigns each task to the best."""

    def __init__(
        self,
        chain: Chain,
        messenger: Messenger,
        jobs: JobStore,
        tariff: Tariff,
        reputation: Callable[[], Reputation],
    ) -> None:
        self._chain = chain
        self._messenger = messenger
        self._jobs = jobs
        self._tariff = tariff
        self._reputation = reputation
        self._random = np.random.default_rng()
        self._open: dict[bytes, _Auction] = {}
        self._assigning: dict[bytes, str] = {}  # Sent, and not on chain yet.
        messenger.on_message(Bid, self._on_bid)

    async def assign_trainer(
        self, handle: JobHandle, posting: AnyPosting, is_wanted: Callable[[], bool]
    ) -> None:
        """Assign the task, unless it stops being wanted first. Raises `RevertedError`."""
        chain, task_id = self._chain, posting.task
        auction = self._open[task_id] = _Auction(handle, posting)
        try:
            async with background_tasks(partial(self._announce, auction)):
                if (decided := await self._decide(posting, is_wanted)) is None:
                    return
                # At once, before another shard of the job can choose the same trainer.
                self._assigning[task_id] = decided[0].offer.trainer
            (decision, offers), task = decided, chain.state.tasks[task_id]
            offer, holders = decision.offer, self._eligibility(task_id).holders()
            choice = _explained(task, decision, offers, holds_shard=offer.trainer in holders)
            handle.save_choice(choice)
            await chain.send(chain.contracts.assign(task.terms, offer.trainer, offer.price_wei))
        finally:
            del self._open[task_id]
            self._assigning.pop(task_id, None)
        self._jobs.save_trials(self._jobs.trials().after(decision))

    async def _decide(
        self, posting: AnyPosting, is_wanted: Callable[[], bool]
    ) -> tuple[Decision, list[Offer]] | None:
        chain, rules, tariff = self._chain, self._chain.contracts.rules, self._tariff
        fair_wei = pricing_for(rules, tariff).bid_wei(posting.spec, tariff.price_wei)
        grace_s = grace_for(rules)
        first_bid_at, busy_at = math.inf, -math.inf
        decided: tuple[Decision, list[Offer]] | None = None
        while is_wanted():
            now, loads, eligibility = (
                trio.current_time(),
                self._loads(),
                self._eligibility(posting.task),
            )
            free, holders = (
                eligibility.staked() - eligibility.chosen_elsewhere(self._assigning),
                eligibility.holders(),
            )
            proven = {trainer for trainer in free if self._reputation().score(trainer).is_proven}
            busy_at = now if proven & loads.keys() else busy_at
            offers = self._offers(posting.task, free, loads)
            # A shard stays with its trainer, so that no more machines see its rows than must.
            if staying := [offer for offer in offers if offer.trainer in holders]:
                return choose(staying, fair_wei, self._jobs.trials(), self._random), offers
            first_bid_at = min(first_bid_at, now) if offers else math.inf
            # Being quick to bid must not beat having a record.
            bidders = {offer.trainer for offer in offers}
            expects_better = holders or (proven and proven.isdisjoint(bidders))
            if now >= first_bid_at + (grace_s if expects_better else BIDDING_S):
                # Drawing again for the same offers would turn waiting for a busy one into a veto.
                if decided is None or _terms_of(decided[1]) != _terms_of(offers):
                    decided = choose(offers, fair_wei, self._jobs.trials(), self._random), offers
                best = decided[0].offer
                better_soon = best.load or (is_failing(best.score) and now < busy_at + grace_s)
                deadline = chain.state.tasks[posting.task].deadline
                if not better_soon or chain.state.head.time > deadline - rules.open_s // 2:
                    return decided
            with trio.move_on_after(BIDDING_S / 3):
                await chain.changed()
        return None

    def _eligibility(self, task_id: bytes) -> Eligibility:
        auction = self._open[task_id]
        return Eligibility(auction.handle.job, self._chain.state, auction.slot)

    def _offers(self, task_id: bytes, free: set[str], loads: Counter[str]) -> list[Offer]:
        view, oldest = self._reputation(), trio.current_time() - BID_LIFE_S
        bids = self._open[task_id].bids
        for trainer in [trainer for trainer, (_, at) in bids.items() if at < oldest]:
            del bids[trainer]
        return [
            Offer(trainer, price_wei, view.score(trainer), loads[trainer])
            for trainer, (price_wei, _) in bids.items()
            if trainer in free
            and (view.score(trainer).is_proven or not loads[trainer])  # Not worth waiting for.
        ]

    def _loads(self) -> Counter[str]:
        """Each trainer's tasks in hand. They are counted on chain, as its own word is worthless."""
        tasks = self._chain.state.open_tasks.values()
        held = {task.id: task.trainer for task in tasks if task.trainer and self._occupies(task)}
        return Counter((held | self._assigning).values())

    def _occupies(self, task: AnyTask) -> bool:
        """Whether the task is a load. A stranger may assign a rival one that it never takes."""
        if task.phase != Phase.ASSIGNED:
            return task.phase == Phase.TRAINING
        rules, requester = self._chain.contracts.rules, task.terms.requester
        age_s = self._chain.state.head.time + rules.accept_s - task.deadline
        is_believed = (
            requester == self._messenger.address or self._reputation().trust(requester) > 0
        )
        return is_believed and age_s < grace_for(rules)

    async def _announce(self, auction: _Auction) -> None:
        handle, posting = auction.handle, auction.posting
        backoff = Backoff(ANNOUNCE_S, MAX_ANNOUNCE_S, factor=1.3)
        while True:
            await self._messenger.publish(announcement_of(posting.task, posting.spec))
            await backoff.sleep()
            if backoff.delay_s == MAX_ANNOUNCE_S:
                text = labelled(handle.job.plan, auction.slot, self._why_waiting(posting))
                handle.emit(EventKind.WAITING.event(text, text))

    def _why_waiting(self, posting: AnyPosting) -> str:
        staked = self._eligibility(posting.task).staked()
        if staked & self._open[posting.task].bids.keys():
            return "Waiting for a better trainer than those that are free."
        if not staked:
            return "No trainer is staked that this job may still hire. Waiting for one to join."
        lack = "the model or exact arithmetic" if posting.spec.recipe.arithmetic else "the model"
        return f"No bid yet: trainers are busy, dearer than the budget, or lack {lack}."

    def _on_bid(self, trainer: str, bid: Bid) -> None:
        """Keep a valid bid, even from another shard's trainer: a refusal pauses its bidding."""
        if bid.task not in self._open:
            return
        bids, state, rules = (
            self._open[bid.task].bids,
            self._chain.state,
            self._chain.contracts.rules,
        )
        task = state.tasks[bid.task]
        if not state.is_seated(TRAINERS, trainer):
            raise PeerError("you have no trainer's stake")
        if not self._eligibility(bid.task).takes_bids_from(trainer):
            raise PeerError("this job does not take your bids")
        most_wei = pricing_for(rules, self._tariff).most_wei(task.terms, bid.price_wei)
        if bid.price_wei == 0 or most_wei > task.escrow_wei:
            raise PeerError("the bid does not fit the budget")
        if len(state.pool(task.terms.pool) - {trainer, self._messenger.address}) < rules.min_seats:
            raise PeerError("too few verifiers would be left to check you")
        if len(bids) < MAX_BIDS or trainer in bids or self._reputation().score(trainer).is_proven:
            bids[trainer] = bid.price_wei, trio.current_time()


def _terms_of(offers: list[Offer]) -> set[tuple[str, int, int]]:
    return {(offer.trainer, offer.price_wei, offer.load) for offer in offers}


def _explained(
    task: AnyTask, decision: Decision, offers: list[Offer], *, holds_shard: bool
) -> TrainerChoice:
    offer, score = decision.offer, decision.offer.score
    return TrainerChoice(
        task=task.id,
        attempt=len(task.attempts),
        trainer=offer.trainer,
        price_wei=offer.price_wei,
        successes=score.successes,
        failures=score.failures,
        work_per_s=score.work_per_s,
        is_hearsay=score.is_hearsay,
        load=offer.load,
        is_trial=decision.is_trial,
        bids=len(offers),
        proven_bids=sum(each.score.is_proven for each in offers),
        cheapest_wei=min(each.price_wei for each in offers),
        holds_shard=holds_shard,
    )
