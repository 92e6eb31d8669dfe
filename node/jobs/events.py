"""A job's events: the lines that a waiting user sees, made from its tasks' state on chain."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import trio
from msgspec.structs import replace

from node.chain.interface import Chain
from node.jobs.store import Choice, Job, JobEvent, JobStore, Posting
from protocol.job_history import JobHistory, SlotStatus
from protocol.job_plan import JobPlan, Slot
from protocol.ledger import Lapse, Phase, Task
from protocol.messages import Progress
from protocol.money import format_coins, short_address
from protocol.task import NANO

_LAPSES = {
    Lapse.NOT_ACCEPTED: "did not lock its bond in time",
    Lapse.WITHDREW: "withdrew, saying that the rows did not arrive or will not run",
    Lapse.TIMED_OUT: "missed its deadline, and its bond is yours",
    Lapse.STALLED: "did not answer the challenge, and its bond is yours",
    Lapse.DECLINED: "declined the task",
}
WHY_LEFT_OUT = {
    SlotStatus.LATE: "its adapter did not come before the round closed",
    SlotStatus.DIVERGED: "its training diverged",
    SlotStatus.REJECTED: "its work was not accepted",
    SlotStatus.UNTRAINED: "no trainer delivered it",
}


def name_of(course: JobPlan, slot: Slot) -> str | None:
    """None in a job of one task."""
    if course.trainers > 1:
        return f"Round {slot.round + 1}, shard {slot.shard + 1}"
    return f"Task {slot.round + 1} of {course.rounds}" if course.rounds > 1 else None


def tell_round(history: JobHistory, round_: int) -> Iterator[JobEvent]:
    course, merged = history.plan, len(history.rounds[round_].tasks)
    for slot in (Slot(round_, shard) for shard in range(course.trainers)):
        if why := WHY_LEFT_OUT.get(history.status(slot)):
            yield JobEvent(
                f"left out {round_} {slot.shard}", f"{name_of(course, slot)}: Left out, as {why}."
            )
    if course.tasks > 1:
        text = (
            f"Checkpoint {round_ + 1} of {course.rounds}, at step {history.steps_after(round_):,}"
        )
        text += f", from {merged} of {course.trainers} shards" * (course.trainers > 1)
        yield JobEvent(f"checkpoint {round_}", f"{text}.")


def why_chosen(choice: Choice) -> str:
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


def tell(task: Task, choices: Sequence[Choice], resumes_from: int | None) -> Iterator[JobEvent]:
    budget = format_coins(task.terms.budget_wei, 6)
    text = f"Posted the task with {budget} in escrow. Waiting for bids."
    yield JobEvent("posted", text, resumes_from=resumes_from)
    now = len(task.attempts)
    for at in range(now + 1):
        for choice in (choice for choice in choices if choice.attempt == at):
            price = format_coins(choice.price_wei, 6)
            text = f"Chose {short_address(choice.trainer)}, which bid {price}."
            yield JobEvent(f"assigned {at}", f"{text} {why_chosen(choice)}")
        for attempt in task.attempts[at : at + 1]:
            text = f"Trainer {short_address(attempt.trainer)} {_LAPSES[attempt.lapse]}."
            yield JobEvent(
                f"lapse {at}", f"{text} The task is open again.", resumes_from=resumes_from
            )
    if task.phase == Phase.TRAINING:
        yield JobEvent(f"bonded {now}", "The trainer locked its bond, and gets the rows.")
        if task.cut_s:
            text = "No progress for a while. Challenged the trainer to answer on chain."
            yield JobEvent(f"challenged {now} {task.challenges}", text)
        elif task.challenges:
            yield JobEvent(
                f"answered {now} {task.challenges}", "The trainer answered, and goes on."
            )
    if task.commitment is not None:
        done, rate = task.commitment.steps_done, task.commitment.chosen_rate_nano / NANO
        if task.commitment.chosen_steps:
            text = f"The trainer chose {task.planned_steps:,} steps, at a rate of {rate:g}."
            yield JobEvent("choice", text)
        if done < task.planned_steps:
            yield JobEvent("diverged", f"The trainer says that step {done + 1} diverges.")
        yield JobEvent("committed", "The trainer committed to its log and its adapter.")
    for group in range(len(task.checks)):
        yield from _tell_check(task, group)
    if task.outcome is not None:
        yield JobEvent("closed", f"Settled: {task.outcome.meaning}.")


def _tell_check(task: Task, group: int) -> Iterator[JobEvent]:
    check = task.checks[group]
    label = f"Group {group + 1}: " if len(task.checks) > 1 else ""
    if check.appellant is not None:
        yield JobEvent(f"appeal {group}", f"{label}{short_address(check.appellant)} appealed.")
    if drawn := [short_address(seat.holder) for seat in check.seats[check.draw_from :]]:
        yield JobEvent(
            f"drawn {group} {len(check.seats)}", f"{label}Drew {', '.join(drawn)} to check."
        )
    for at, seat in enumerate(check.seats):
        if seat.committed:
            yield JobEvent(
                f"sealed {group} {at}", f"{label}{short_address(seat.holder)} sealed its vote."
            )
    if check.is_decided and check.verdict is not None:
        kind = "Verdict on appeal" if check.appellant else "Verdict"
        yield JobEvent(f"{kind} {group}", f"{label}{kind}: {check.verdict.meaning}.")


_SILENT_CHAIN_S = 60


class EventWriter:
    def __init__(self, book: JobStore, chain: Chain) -> None:
        self._book = book
        self._chain = chain
        # By job, then by step, then by shard: the losses of the round under way.
        self._losses: dict[str, defaultdict[int, dict[int, float]]] = {}

    def say(self, job: Job, posting: Posting, line: JobEvent) -> None:
        """Once for each of the job's tasks."""
        slot = job.course.slot_of(posting.spec)
        self._write(job, slot, replace(line, key=f"{posting.number} {line.key}"))

    def say_of(self, job: Job, slot: Slot, line: JobEvent) -> None:
        self._write(job, slot, replace(line, key=f"{line.key} {slot.round} {slot.shard}"))

    async def follow(self, job: Job, posting: Posting) -> None:
        told = None
        while True:
            if (task := self._chain.state.tasks[posting.task]) is not told:
                self.catch_up(job, posting)
                told = task
            with trio.move_on_after(_SILENT_CHAIN_S) as silence:
                await self._chain.changed()
            if silence.cancelled_caught:
                key = f"silent chain {self._chain.state.head.block}"
                self._book.write(
                    job.id, JobEvent(key, "The chain gives no new blocks. Waiting for it.")
                )

    def catch_up(self, job: Job, posting: Posting) -> None:
        task = self._chain.state.tasks[posting.task]
        resumes_from = posting.spec.first_step if job.course.trainers == 1 else None
        for line in tell(task, self._book.choices(job.id, task), resumes_from):
            self.say(job, posting, line)

    def step(self, job: Job, posting: Posting, progress: Progress) -> None:
        """Several trainers make one curve: a step's mean loss, once half of them have done it."""
        done, loss = posting.spec.first_step + progress.steps_done, progress.loss
        attempt = len(self._chain.state.tasks[posting.task].attempts)
        key = f"{posting.number} step {attempt} {done}"
        if job.course.trainers > 1:
            round_, shard = job.course.slot_of(posting.spec)
            if job.is_closed(round_):
                return
            losses = self._losses.setdefault(job.id, defaultdict(dict))[done]
            losses[shard] = loss
            slots = {job.course.slot_of(each.spec) for each in job.postings}
            if 2 * len(losses) < sum(at == round_ for at, _ in slots):
                return
            key, loss = f"step {done}", statistics.fmean(losses.values())
        text = f"Step {done}/{job.spec.steps}: loss {loss:.4f}"
        self._book.write(job.id, JobEvent(key, text, done, loss))

    def end_round(self, job_id: str) -> None:
        self._losses.pop(job_id, None)

    def _write(self, job: Job, slot: Slot, line: JobEvent) -> None:
        name = name_of(job.course, slot)
        self._book.write(job.id, replace(line, text=f"{name}: {line.text}") if name else line)


PACE_LINES = 50  # The latest lines, from which the pace is taken.


def curve_of(lines: Sequence[JobEvent]) -> list[JobEvent]:
    """The lines of steps, less those of trainers who failed."""
    curve: list[JobEvent] = []
    for line in lines:
        if line.resumes_from is not None:
            curve = [each for each in curve if (each.steps_done or 0) <= line.resumes_from]
        elif line.steps_done is not None:
            curve.append(line)
    return curve


def progress_of(lines: Sequence[JobEvent], steps: int, accepted_steps: int = 0) -> dict[str, Any]:
    """`eta_s` is for training alone, from the latest step on, at the present trainer's pace."""
    run = [line for line in curve_of(lines) if (line.steps_done or 0) > accepted_steps]
    first, last = (run[0], run[-1]) if run else (JobEvent("", ""), JobEvent("", ""))
    done, eta_s = last.steps_done or accepted_steps, None
    if run and (paced := done - (first.steps_done or 0)):
        eta_s = round((steps - done) * (last.time - first.time) / paced)
    latest = lines[-1].text if lines else None
    return {"steps_done": done, "loss": last.loss, "eta_s": eta_s, "latest": latest}
