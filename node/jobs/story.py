"""A task's state on chain, told as the lines that a waiting user sees."""

from collections.abc import Iterator

from node.jobs.book import Line
from protocol.ledger import Lapse, Phase, Task
from protocol.money import format_coins, short

_LAPSES = {
    Lapse.NOT_ACCEPTED: "did not lock its bond in time",
    Lapse.WITHDREW: "withdrew, saying that the rows did not arrive or will not run",
    Lapse.TIMED_OUT: "missed its deadline, and its bond is yours",
}


def tell(task: Task) -> Iterator[Line]:
    budget = format_coins(task.terms.budget_wei, 6)
    yield Line("posted", f"Posted the task with {budget} in escrow. Waiting for bids.")
    for at, attempt in enumerate(task.attempts):
        text = f"Trainer {short(attempt.trainer)} {_LAPSES[attempt.lapse]}. The task is open again."
        yield Line(f"lapse {at}", text)
    if task.trainer is not None:
        attempt_number, price = len(task.attempts), format_coins(task.price_wei, 6)
        yield Line(f"assigned {attempt_number}", f"Chose {short(task.trainer)}, which bid {price}.")
        if task.phase == Phase.TRAINING:
            yield Line(
                f"bonded {attempt_number}", "The trainer locked its bond, and gets the rows."
            )
    if task.commitment is not None:
        done = task.commitment.steps_done
        if done < task.terms.steps:
            yield Line("diverged", f"The trainer says that step {done + 1} diverges.")
        yield Line("committed", "The trainer committed to its log and its adapter.")
    for group in range(len(task.checks)):
        yield from _tell_check(task, group)
    if task.outcome is not None:
        yield Line("closed", f"Settled: {task.outcome.meaning}.")


def _tell_check(task: Task, group: int) -> Iterator[Line]:
    check = task.checks[group]
    label = f"Group {group + 1}: " if len(task.checks) > 1 else ""
    if check.appellant is not None:
        yield Line(f"appeal {group}", f"{label}{short(check.appellant)} appealed.")
    if drawn := [short(seat.holder) for seat in check.seats[check.draw_from :]]:
        yield Line(f"drawn {group} {len(check.seats)}", f"{label}Drew {', '.join(drawn)} to check.")
    for at, seat in enumerate(check.seats):
        if seat.committed:
            yield Line(f"sealed {group} {at}", f"{label}{short(seat.holder)} sealed its vote.")
    if check.is_decided and check.verdict is not None:
        kind = "Verdict on appeal" if check.appellant else "Verdict"
        yield Line(f"{kind} {group}", f"{label}{kind}: {check.verdict.meaning}.")
