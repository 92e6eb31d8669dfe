"""A job's events: the lines that a waiting user sees, most of them made from the chain's state."""

from collections.abc import Iterator, Sequence
from enum import StrEnum, auto
from typing import Any

from msgspec.structs import replace

from node.jobs.records import TrainerChoice
from protocol.codec import TaggedRecord
from protocol.job_history import JobHistory, SlotStatus
from protocol.job_plan import JobPlan, Slot
from protocol.ledger import Lapse, Phase, Task
from protocol.money import format_coins, short_address
from protocol.task import NANO
from protocol.v2.state import CheckV2, CourtPhase
from protocol.versions import AnyTask

PACE_EVENTS = 50  # The latest events, from which the pace is taken.

_LAPSES = {
    Lapse.NOT_ACCEPTED: "did not lock its bond in time",
    Lapse.WITHDREW: "withdrew, saying that the rows did not arrive or will not run",
    Lapse.TIMED_OUT: "missed its deadline, and {forfeit}",
    Lapse.STALLED: "did not answer the challenge, and {forfeit}",
    Lapse.DECLINED: "declined the task",
}
WHY_LEFT_OUT = {
    SlotStatus.LATE: "its adapter did not come before the round closed",
    SlotStatus.DIVERGED: "its training diverged",
    SlotStatus.REJECTED: "its work was not accepted",
    SlotStatus.UNTRAINED: "no trainer delivered it",
}


class EventKind(StrEnum):
    """What an event is about. Programs go by this, and never by its text or its key."""

    # A task, from posting to settlement.
    POSTED = auto()
    ASSIGNED = auto()
    LAPSE = auto()
    BONDED = auto()
    STEP = auto()
    CHALLENGED = auto()
    ANSWERED = auto()
    CHOICE = auto()
    DIVERGED = auto()
    COMMITTED = auto()
    DRAWN = auto()
    SEALED = auto()
    APPEAL = auto()
    DISPUTE = auto()
    RULING = auto()
    VERDICT = auto()
    CLOSED = auto()
    # What the requester does about a task.
    WAITING = auto()
    NOT_POSTED = auto()
    REPOSTED = auto()
    GIVEN_UP = auto()
    RECHECK = auto()
    NO_RECHECK = auto()
    LOST = auto()
    NO_MOMENTS = auto()
    # The job as a whole.
    PRECISION = auto()
    LEFT_OUT = auto()
    CHECKPOINT = auto()
    EVALUATING = auto()
    EVALUATED = auto()
    NOT_EVALUATED = auto()
    NOT_MEASURED = auto()
    SILENT_CHAIN = auto()
    TROUBLE = auto()
    OVER_THE_CAP = auto()
    CANCELLING = auto()
    ABANDONED = auto()

    @property
    def key(self) -> str:
        """How the keys of this kind begin."""
        return "Verdict" if self == EventKind.VERDICT else self.replace("_", " ")

    def event(self, text: str, *which: object, resumes_from: int | None = None) -> "JobEvent":
        """An event of this kind. `which` tells it from others of its kind."""
        key = " ".join([self.key, *map(str, which)])
        return JobEvent(key, text, resumes_from=resumes_from, kind=self)


class JobEvent(TaggedRecord, frozen=True):
    """One line of a job's log."""

    TAG = "Line"

    key: str  # An event is written once for each key, also across restarts.
    text: str
    steps_done: int | None = None
    loss: float | None = None
    time: float = 0.0  # When it was written, in seconds since 1970.
    resumes_from: int | None = None  # Steps after this one are void, and will be trained again.
    kind: EventKind | None = None

    def with_kind(self) -> "JobEvent":
        """Version 1 stored no kind, but began each key with it, after the task's number."""
        if self.kind is not None:
            return self
        words = f"{self.key.lstrip('0123456789 ')} "
        kinds = (kind for kind in EventKind if words.startswith(f"{kind.key} "))
        return replace(self, kind=next(kinds, None))


def labelled(plan: JobPlan, slot: Slot, text: str) -> str:
    """The text under the name of its round and shard, if the job has more than one task."""
    if plan.trainers > 1:
        return f"Round {slot.round + 1}, shard {slot.shard + 1}: {text}"
    if plan.rounds > 1:
        return f"Task {slot.round + 1} of {plan.rounds}: {text}"
    return text


def task_events(
    task: AnyTask, choices: Sequence[TrainerChoice], resumes_from: int | None
) -> Iterator[JobEvent]:
    """All that has happened to a task so far, in order."""
    budget = format_coins(task.terms.budget_wei, 6)
    text = f"Posted the task, with {budget} coins in escrow until it ends. Waiting for bids."
    yield EventKind.POSTED.event(text, resumes_from=resumes_from)
    now = len(task.attempts)
    for at in range(now + 1):
        for choice in (choice for choice in choices if choice.attempt == at):
            price = format_coins(choice.price_wei, 6)
            text = f"Chose {short_address(choice.trainer)}, which bid {price} coins."
            yield EventKind.ASSIGNED.event(f"{text} {why_chosen(choice)}", at)
        for attempt in task.attempts[at : at + 1]:
            forfeit = "its bond is yours" if isinstance(task, Task) else "loses part of its bond"
            what = _LAPSES[attempt.lapse].format(forfeit=forfeit)
            lapse = f"Trainer {short_address(attempt.trainer)} {what}."
            text = f"{lapse} The task is open again."
            yield EventKind.LAPSE.event(text, at, resumes_from=resumes_from)
    if task.phase == Phase.TRAINING:
        text = (
            "The trainer locked its bond, a deposit that it loses if it fails, and gets the rows."
        )
        yield EventKind.BONDED.event(text, now)
        if task.is_challenged:
            text = "No progress for a while. Challenged the trainer to show that it is still there."
            yield EventKind.CHALLENGED.event(text, now, task.challenges)
        elif task.challenges:
            text = "The trainer answered, and goes on."
            yield EventKind.ANSWERED.event(text, now, task.challenges)
    if task.commitment is not None:
        done, rate = task.commitment.steps_done, task.commitment.chosen_rate_nano / NANO
        if task.commitment.chosen_steps:
            text = f"The trainer chose {task.planned_steps:,} steps, at a rate of {rate:g}."
            yield EventKind.CHOICE.event(text)
        if done < task.planned_steps:
            yield EventKind.DIVERGED.event(f"The trainer says that step {done + 1} diverges.")
        text = "The trainer is done. Its work's hashes are on chain, so it cannot be changed."
        yield EventKind.COMMITTED.event(text)
    if isinstance(task, Task):
        for group in range(len(task.checks)):
            yield from _check_events(task, group)
    elif task.check is not None:
        yield from _share_events(task.check)
    if task.outcome is not None:
        yield EventKind.CLOSED.event(f"Settled: {task.outcome.meaning}.")


def _share_events(check: CheckV2) -> Iterator[JobEvent]:
    if drawn := [short_address(x.holder) for x in check.shares if x.holder and x.is_voting]:
        text = f"Verifiers drawn at random, each to check a share of the work: {', '.join(drawn)}."
        if check.round > 1:
            text = f"Some shares are checked again, by {', '.join(drawn)}."
        yield EventKind.DRAWN.event(text, check.round)
    for at, share in enumerate(check.shares):
        if share.holder and share.committed and share.is_voting:
            text = f"{short_address(share.holder)} has voted, in secret until voting ends."
            yield EventKind.SEALED.event(text, check.round, at)
    for number, dispute in enumerate(check.disputes, 1):
        who = short_address(dispute.claimant) if dispute.claimant else "A verifier"
        text = f"{who} claims that {dispute.kind.meaning}. A jury is drawn to check that."
        yield EventKind.DISPUTE.event(text, number)
        if dispute.outcome is not None:
            votes = "{} to {}".format(*sorted(dispute.votes, reverse=True))
            yield EventKind.RULING.event(f"The jury {dispute.outcome.meaning}, by {votes}.", number)
    if check.verdict is not None and check.phase >= CourtPhase.DECIDED:
        yield EventKind.VERDICT.event(f"Verdict: {check.verdict.meaning}.", len(check.disputes))


def _check_events(task: Task, group: int) -> Iterator[JobEvent]:
    check = task.checks[group]
    label = f"Group {group + 1}: " if len(task.checks) > 1 else ""
    if check.appellant is not None:
        yield EventKind.APPEAL.event(f"{label}{short_address(check.appellant)} appealed.", group)
    if drawn := [short_address(seat.holder) for seat in check.seats[check.draw_from :]]:
        text = f"{label}Verifiers drawn at random to check the work: {', '.join(drawn)}."
        yield EventKind.DRAWN.event(text, group, len(check.seats))
    for at, seat in enumerate(check.seats):
        if seat.committed:
            text = f"{label}{short_address(seat.holder)} has voted, in secret until voting ends."
            yield EventKind.SEALED.event(text, group, at)
    if check.is_decided and check.verdict is not None:
        if check.appellant:
            text = f"{label}Verdict on appeal: {check.verdict.meaning}."
            yield EventKind.VERDICT.event(text, "on appeal", group)
        else:
            yield EventKind.VERDICT.event(f"{label}Verdict: {check.verdict.meaning}.", group)


def round_events(history: JobHistory, round_: int) -> Iterator[JobEvent]:
    """Which shards a closed round left out, and the checkpoint that it gave."""
    plan = history.plan
    for slot in (Slot(round_, shard) for shard in range(plan.trainers)):
        if why := WHY_LEFT_OUT.get(history.status(slot)):
            yield EventKind.LEFT_OUT.event(labelled(plan, slot, f"Left out, as {why}."), *slot)
    if plan.tasks > 1:
        text = f"Checkpoint {round_ + 1} of {plan.rounds}, at step {history.steps_after(round_):,}"
        if plan.trainers > 1:
            text += f", from {len(history.rounds[round_].tasks)} of {plan.trainers} shards"
        yield EventKind.CHECKPOINT.event(f"{text}.", round_)


def why_chosen(choice: TrainerChoice) -> str:
    score = choice.score
    record = (
        "It has no record yet"
        if score.is_untried
        else f"Its chance to deliver is {score.mean:.2f} ± {score.deviation:.2f}, from "
        f"{score.successes:.1f} tasks delivered and {score.failures:.1f} failed"
    )
    if choice.holds_shard:
        return f"It has this shard's rows already. {record}."
    if choice.bids == 1:
        return f"It was the only bidder. {record}."
    if choice.is_trial:
        reason = f"It won one of the few trials that unproven trainers get, of {choice.bids} bids"
    else:
        among = f"{choice.bids} bids" if choice.proven_bids else f"{choice.bids} unproven bidders"
        reason = f"Of {among}, its expected cost by price, record, speed and load came out lowest"
    cheapest = format_coins(choice.cheapest_wei, 6)
    price = "its own" if choice.price_wei == choice.cheapest_wei else cheapest
    return f"{reason}. {record}. The cheapest bid was {price}."


def curve_of(events: Sequence[JobEvent]) -> list[JobEvent]:
    """The events of steps, less those of trainers who failed."""
    curve: list[JobEvent] = []
    for event in events:
        if event.resumes_from is not None:
            curve = [each for each in curve if (each.steps_done or 0) <= event.resumes_from]
        elif event.steps_done is not None:
            curve.append(event)
    return curve


def progress_of(events: Sequence[JobEvent], steps: int, accepted_steps: int = 0) -> dict[str, Any]:
    """A running job's step and loss. `eta_s` is for training alone, at the present pace."""
    run = [event for event in curve_of(events) if (event.steps_done or 0) > accepted_steps]
    first, last = (run[0], run[-1]) if run else (JobEvent("", ""), JobEvent("", ""))
    done, eta_s = last.steps_done or accepted_steps, None
    if run and (paced := done - (first.steps_done or 0)):
        eta_s = round((steps - done) * (last.time - first.time) / paced)
    latest = events[-1].text if events else None
    return {"steps_done": done, "loss": last.loss, "eta_s": eta_s, "latest": latest}
