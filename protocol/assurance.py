"""What an audit showed and what it could not see, in plain words."""

import math

from protocol.compare import TOLERANCES
from protocol.grid import Grid
from protocol.rules import Rules
from protocol.sampling import SAMPLED_BLOCKS, catch_chance
from protocol.task import AuditMode, Precision, Spec

FORGED_SHARES = (0.01, 0.1, 0.5)


def catch_chances(spec: Spec, steps_done: int) -> dict[str, float]:
    """By the share of steps forged, rounded up to a whole step."""
    return {
        f"{share:.0%}": catch_chance(steps_done, spec.audit.steps, math.ceil(share * steps_done))
        for share in FORGED_SHARES
    }


def collusion_chance(share: float, seats: int) -> float:
    """That dishonest seats, `share` of a large pool, are most of `seats` drawn."""
    return sum(
        math.comb(seats, count) * share**count * (1 - share) ** (seats - count)
        for count in range(seats // 2 + 1, seats + 1)
    )


def what_was_checked(spec: Spec, steps_done: int) -> list[str]:
    checked = [
        "The adapter's hash, tensor names, shapes and types, and that its values are finite."
    ]
    if spec.audit.mode == AuditMode.NONE:
        return [*checked, "That no weight is further from its start than the recipe can move it."]
    blocks = Grid(spec).blocks
    folded = blocks if spec.audit.mode == AuditMode.FULL else min(blocks, SAMPLED_BLOCKS)
    tolerance = TOLERANCES[spec.recipe.precision]
    return [
        *checked,
        f"{min(spec.audit.steps, steps_done):,} of {steps_done:,} steps were recomputed in "
        f"{spec.recipe.precision}, and each tensor's gradient held to {tolerance.distance:g} of "
        f"its size ({tolerance.mean_distance:g} on average), "
        "or to that step's own rounding noise where that is larger.",
        f"{folded:,} of the adapter's {blocks:,} blocks were rebuilt from the logged gradients, "
        "bit for bit.",
    ]


def what_was_not_seen(spec: Spec, rules: Rules) -> list[str]:
    unseen = []
    if spec.audit.mode == AuditMode.NONE:
        unseen.append("How the adapter was made. A poisoned one passes, if it helps.")
    elif spec.audit.mode == AuditMode.SAMPLE:
        unseen.append(
            "Poison. This audit shows that the work was done, but one forged step, or a small edit "
            "to a few blocks, can pass it and move the adapter far. --audit full checks them all."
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
    return unseen
