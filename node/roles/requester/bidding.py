"""From announcing a task to assigning it: collecting bids, and choosing one."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np
import trio

from node.common.concurrency import background_tasks
from node.jobs.eligibility import Eligibility
from node.jobs.events import name_of
from node.jobs.store import Choice, Job, JobEvent, JobStore, Posting
from node.peer.context import Peer
from protocol import pay
from protocol.errors import PeerError
from protocol.job_plan import Slot
from protocol.ledger import Phase, Task
from protocol.messages import Announcement, Bid
from protocol.reputation import Reputation
from protocol.rules import TRAINERS, Rules
from protocol.scheduling import Decision, Offer, Trials, choose, is_failing

BIDDING_S = 1.5  # After the first bid.
ANNOUNCE_S = 2.0
MAX_ANNOUNCE_S = 20.0
BID_LIFE_S = 30.0  # A trainer that is still free bids again at each announcement.
MAX_BIDS = 256


def grace_for(rules: Rules) -> float:
    """How long a free trainer may take to bid, or to take up an assignment."""
    return rules.accept_s / 6


class BidCollector:
    def __init__(self, peer: Peer, book: JobStore, view: Callable[[], Reputation]) -> None:
        self._peer = peer
        self._book = book
        self._view = view
        self._chance = np.random.default_rng()
        self._open: dict[bytes, tuple[str, Posting, dict[str, tuple[int, float]]]] = {}
        self._assigning: dict[bytes, str] = {}  # Sent, and not on chain yet.
        peer.on_told(Bid, self._take_bid)

    async def hire(self, job_id: str, posting: Posting, is_wanted: Callable[[], bool]) -> None:
        """Assign the task, unless it stops being wanted first. Raises `RevertedError`."""
        chain, task_id = self._peer.chain, posting.task
        self._open[task_id] = job_id, posting, {}
        try:
            async with background_tasks(partial(self._announce, job_id, posting)):
                if (decided := await self._decide(posting, is_wanted)) is None:
                    return
                # At once, before another shard of the job can choose the same trainer.
                self._assigning[task_id] = decided[0].offer.trainer
            (decision, offers), task = decided, chain.state.tasks[task_id]
            offer, holders = decision.offer, self._eligibility(task_id).holders()
            choice = _explained(task, decision, offers, holds_shard=offer.trainer in holders)
            self._book.note_choice(job_id, choice)
            await chain.send(chain.contracts.assign(task.terms, offer.trainer, offer.price_wei))
        finally:
            del self._open[task_id]
            self._assigning.pop(task_id, None)
        self._peer.database.put("", self._trials().after(decision))

    async def _decide(
        self, posting: Posting, is_wanted: Callable[[], bool]
    ) -> tuple[Decision, list[Offer]] | None:
        chain, rules, tariff = self._peer.chain, self._peer.rules, self._peer.network_file.tariff
        fair_wei, grace_s = pay.bid_wei(posting.spec, tariff, tariff.price_wei), grace_for(rules)
        first_bid_at, busy_at = math.inf, -math.inf
        decided: tuple[Decision, list[Offer]] | None = None
        while is_wanted():
            now, loads, eligibility = (
                trio.current_time(),
                self._loads(),
                self._eligibility(posting.task),
            )
            free, holders = (
                eligibility.staked() - eligibility.spoken_for(self._assigning),
                eligibility.holders(),
            )
            proven = {trainer for trainer in free if self._view().score(trainer).is_proven}
            busy_at = now if proven & loads.keys() else busy_at
            offers = self._offers(posting.task, free, loads)
            # A shard stays with its trainer, so that no more machines see its rows than must.
            if staying := [offer for offer in offers if offer.trainer in holders]:
                return choose(staying, fair_wei, self._trials(), self._chance), offers
            first_bid_at = min(first_bid_at, now) if offers else math.inf
            # Being quick to bid must not beat having a record.
            unheard = holders or (proven and proven.isdisjoint(offer.trainer for offer in offers))
            if now >= first_bid_at + (grace_s if unheard else BIDDING_S):
                # Drawing again for the same offers would turn waiting for a busy one into a veto.
                if decided is None or _lineup(decided[1]) != _lineup(offers):
                    decided = choose(offers, fair_wei, self._trials(), self._chance), offers
                best = decided[0].offer
                better_soon = best.load or (is_failing(best.score) and now < busy_at + grace_s)
                deadline = chain.state.tasks[posting.task].deadline
                if not better_soon or chain.state.head.time > deadline - rules.open_s // 2:
                    return decided
            with trio.move_on_after(BIDDING_S / 3):
                await chain.changed()
        return None

    def _place(self, task_id: bytes) -> tuple[Job, Slot]:
        job_id, posting, _ = self._open[task_id]
        job = self._book.find(job_id)
        return job, job.course.slot_of(posting.spec)

    def _eligibility(self, task_id: bytes) -> Eligibility:
        job, slot = self._place(task_id)
        return Eligibility(job, self._peer.chain.state, slot)

    def _offers(self, task_id: bytes, free: set[str], loads: Counter[str]) -> list[Offer]:
        view, oldest = self._view(), trio.current_time() - BID_LIFE_S
        bids = self._open[task_id][2]
        for trainer in [trainer for trainer, (_, at) in bids.items() if at < oldest]:
            del bids[trainer]
        return [
            Offer(trainer, price_wei, view.score(trainer), loads[trainer])
            for trainer, (price_wei, _) in bids.items()
            if trainer in free
            and (view.score(trainer).is_proven or not loads[trainer])  # Not worth waiting for.
        ]

    def _loads(self) -> Counter[str]:
        """From the chain, since a trainer's own word on it would be worth nothing."""
        tasks = self._peer.chain.state.open_tasks.values()
        held = {task.id: task.trainer for task in tasks if task.trainer and self._occupies(task)}
        return Counter((held | self._assigning).values())

    def _occupies(self, task: Task) -> bool:
        """Anyone can assign a rival a task that it will never take, so a stranger's is no load."""
        if task.phase != Phase.ASSIGNED:
            return task.phase == Phase.TRAINING
        rules, requester = self._peer.rules, task.terms.requester
        age_s = self._peer.chain.state.head.time + rules.accept_s - task.deadline
        is_believed = requester == self._peer.address or self._view().trust(requester) > 0
        return is_believed and age_s < grace_for(rules)

    def _trials(self) -> Trials:
        return self._peer.database.get(Trials, "") or Trials()

    async def _announce(self, job_id: str, posting: Posting) -> None:
        delay_s = ANNOUNCE_S
        while True:
            await self._peer.gossip(Announcement(posting.task, posting.spec))
            await trio.sleep(delay_s)
            delay_s = min(1.3 * delay_s, MAX_ANNOUNCE_S)
            if delay_s == MAX_ANNOUNCE_S:
                job, slot = self._place(posting.task)
                text = ": ".join(
                    filter(None, [name_of(job.course, slot), self._why_waiting(posting)])
                )
                self._book.write(job_id, JobEvent(f"waiting {text}", text))

    def _why_waiting(self, posting: Posting) -> str:
        staked = self._eligibility(posting.task).staked()
        if staked & self._open[posting.task][2].keys():
            return "Waiting for a better trainer than those that are free."
        if not staked:
            return "No trainer is staked that this job may still hire. Waiting for one to join."
        return "No bid yet: trainers are busy, dearer than the budget, or lack the model."

    def _take_bid(self, trainer: str, bid: Bid) -> None:
        """One that holds another shard is not refused, as a refusal makes it pause its bidding."""
        if bid.task not in self._open:
            return
        bids, state, rules = self._open[bid.task][2], self._peer.chain.state, self._peer.rules
        task = state.tasks[bid.task]
        if not state.is_seated(TRAINERS, trainer):
            raise PeerError("you have no trainer's stake")
        if not self._eligibility(bid.task).is_welcome(trainer):
            raise PeerError("this job does not take your bids")
        if bid.price_wei == 0 or pay.most_wei(task.terms, rules, bid.price_wei) > task.escrow_wei:
            raise PeerError("the bid does not fit the budget")
        if len(state.pool(task.terms.pool) - {trainer, self._peer.address}) < rules.group_size:
            raise PeerError("too few verifiers would be left to check you")
        if len(bids) < MAX_BIDS or trainer in bids or self._view().score(trainer).is_proven:
            bids[trainer] = bid.price_wei, trio.current_time()


def _lineup(offers: list[Offer]) -> set[tuple[str, int, int]]:
    return {(offer.trainer, offer.price_wei, offer.load) for offer in offers}


def _explained(task: Task, decision: Decision, offers: list[Offer], *, holds_shard: bool) -> Choice:
    offer, score = decision.offer, decision.offer.score
    return Choice(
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
