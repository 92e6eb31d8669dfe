"""What an audit showed and what it could not see, in plain words."""

import math
from collections.abc import Sequence

from protocol.grid import Grid
from protocol.job_history import JobHistory
from protocol.money import short_address
from protocol.rules import Rules
from protocol.sampling import SAMPLED_BLOCKS, catch_chance
from protocol.task import AuditMode, Precision, Spec
from protocol.tolerance import TOLERANCES
from protocol.votes import Verdict

FORGED_SHARES = (0.01, 0.1, 0.5)
_REJECTIONS = (Verdict.FORGED, Verdict.MALFORMED, Verdict.WITHHELD, Verdict.UNDRAWN)
Audited = Sequence[tuple[Spec, int]]  # A job's tasks, each with the steps that it did.


def catch_chances(tasks: Audited) -> dict[str, float]:
    """By the share of the job's steps forged, rounded up to a whole step."""
    sizes = [(steps_done, spec.audit.steps) for spec, steps_done in tasks]
    steps = sum(steps_done for _, steps_done in tasks)
    return {f"{x:.0%}": catch_chance(sizes, math.ceil(x * steps)) for x in FORGED_SHARES}


def collusion_chance(share: float, seats: int) -> float:
    """That dishonest seats, `share` of a large pool, are most of `seats` drawn."""
    return sum(
        math.comb(seats, count) * share**count * (1 - share) ** (seats - count)
        for count in range(seats // 2 + 1, seats + 1)
    )


def what_was_checked(tasks: Audited) -> list[str]:
    spec, steps = tasks[0][0], sum(steps_done for _, steps_done in tasks)
    recomputed = sum(min(each.audit.steps, steps_done) for each, steps_done in tasks)
    each_task = f" in each of {len(tasks):,} tasks" * (len(tasks) > 1)
    checked = [
        "The adapter's hash, tensor names, shapes and types, and that its values are finite."
    ]
    if any(each.first_step for each, _ in tasks):
        checked.append("That each task began with the adapter that the round before ended with.")
    if spec.shard:
        checked.append("That only accepted contributions were merged. Anyone can repeat the merge.")
    if spec.audit.mode == AuditMode.NONE:
        return [*checked, "That no weight is further from its start than the recipe can move it."]
    blocks = Grid(spec).blocks
    folded = blocks if spec.audit.mode == AuditMode.FULL else min(blocks, SAMPLED_BLOCKS)
    tolerance = TOLERANCES[spec.recipe.precision]
    return [
        *checked,
        f"{recomputed:,} of {steps:,} steps were recomputed in "
        f"{spec.recipe.precision}, and each tensor's gradient held to {tolerance.distance:g} of "
        f"its size ({tolerance.mean_distance:g} on average), "
        "or to that step's own rounding noise where that is larger.",
        f"{folded:,} of the adapter's {blocks:,} blocks were rebuilt from the logged gradients, "
        f"bit for bit{each_task}.",
    ]


def what_was_not_seen(history: JobHistory, rules: Rules) -> list[str]:
    tasks = history.audited
    spec, unseen = tasks[0][0], _work_of_rejected_trainers(history)
    if spec.start_adapter is not None:
        unseen.append(
            f"How the adapter that the job began with was made: {spec.start_adapter.hex()}."
        )
    if spec.audit.mode == AuditMode.NONE:
        unseen.append("How the adapter was made. A poisoned one passes, if it helps.")
        if any(each.first_step for each, _ in tasks):
            unseen.append("Whether a round after the first helped, or was trained at all.")
    elif spec.audit.mode == AuditMode.SAMPLE:
        unseen.append(
            "Poison. This audit shows that the work was done, but one forged step, or a small edit "
            "to a few blocks, can pass it and move the adapter far. --audit full checks them all."
        )
        least = min((catch_chances([each])["10%"] for each in tasks if each[1]), default=1)
        if len(tasks) > 1 and least < 1:
            unseen.append(
                "Forgery in one task alone. The chances above are that some task is caught, and "
                "only that one is trained again. A task with a tenth of its steps forged is "
                f"accepted up to {math.ceil(100 * (1 - least))}% of the time."
            )
    if spec.audit.mode != AuditMode.NONE and spec.recipe.precision == Precision.BFLOAT16:
        unseen.append(
            "Small changes to a step. In bfloat16 the tolerance shows a skipped step, but hides a "
            "row left out of a large batch, a changed token or a steady bias, which is enough for "
            "a backdoor."
        )
    elif spec.audit.mode != AuditMode.NONE:
        unseen.append("A bias kept inside the tolerance at every step.")

    seats = rules.group_size + rules.appeal_size
    unseen.append(
        f"Collusion among verifiers. With a group of {rules.group_size}, and {rules.appeal_size} "
        f"more on appeal, colluders win the final verdict {collusion_chance(0.1, seats):.1%} of "
        f"the time with 10% of the pool's seats, and {collusion_chance(0.2, seats):.1%} with 20%."
        " Without --recheck they pass forged work a little more often."
    )
    if (groups := sum(each.audit.groups for each, _ in tasks)) > 1:
        some = [1 - (1 - collusion_chance(share, seats)) ** groups for share in (0.1, 0.2)]
        unseen.append(
            f"Collusion in any one of the job's {groups:,} groups, which is enough. It succeeds "
            f"{some[0]:.1%} of the time with 10% of the seats, and {some[1]:.1%} with 20%."
        )
    return unseen


def _work_of_rejected_trainers(history: JobHistory) -> list[str]:
    """A forger that sees the draw can withhold its opening, so any rejection counts."""
    states = (part.state for part in history.tasks)
    rejected = {task.trainer for task in states if task.outcome in _REJECTIONS}
    rounds: dict[str, list[int]] = {}
    for round_ in range(len(history.rounds)):
        for trainer in (part.state.trainer for part in history.used(round_)):
            if trainer and trainer in rejected:
                rounds.setdefault(trainer, []).append(round_ + 1)
    return [
        f"Whether {short_address(trainer)}, whose work was once rejected in this job, cheated "
        f"unseen in its {len(numbers):,} accepted task(s). The adapter holds them from round "
        f"{numbers[0]} on."
        for trainer, numbers in rounds.items()
    ]
