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
from protocol.v2 import collusion
from protocol.v2.claims import CLEAR
from protocol.v2.odds import sampled_windows
from protocol.v2.rules import RulesV2
from protocol.v2.sample import all_checked_steps
from protocol.versions import AnyRules
from protocol.votes import Verdict

FORGED_SHARES = (0.01, 0.1, 0.5)
_REJECTIONS = (Verdict.FORGED, Verdict.MALFORMED, Verdict.WITHHELD, Verdict.UNDRAWN)
_HIDDEN_BY_TOLERANCE = {
    Precision.FLOAT32: (
        "A steady nudge to the gradients that stays within the tolerance at every step."
    ),
    Precision.BFLOAT16: (
        "Small changes to a step. In bfloat16 the tolerance shows a skipped step, but hides a "
        "row left out of a large batch, a changed token or a steady bias, which is enough for "
        "a backdoor."
    ),
}
Audited = Sequence[tuple[Spec, int]]  # A job's tasks, each with the steps that it did.


def catch_chances(tasks: Audited) -> dict[str, float]:
    """Map a share of forged steps, rounded up to a whole step, to the chance of a catch."""
    sizes = [size for spec, steps_done in tasks for size in _samples(spec, steps_done)]
    steps = sum(steps_done for _, steps_done in tasks)
    return {f"{x:.0%}": catch_chance(sizes, math.ceil(x * steps)) for x in FORGED_SHARES}


def _samples(spec: Spec, steps_done: int) -> list[tuple[int, int]]:
    if spec.version == 2:
        return sampled_windows(spec, steps_done)
    return [(steps_done, spec.audit.steps)]


def recomputed_steps(spec: Spec, steps_done: int) -> int:
    if spec.version == 2:
        return all_checked_steps(spec, steps_done)
    return min(spec.audit.steps, steps_done)


def forgery_chance(share: float, rules: Rules, *, is_dissent_heard: bool = True) -> float:
    """Return the chance that cheats, `share` of a large pool, get forged work past one group.

    The trainer appeals a rejection. An acceptance is appealed only if an honest seat was outvoted,
    and then only if `is_dissent_heard`.
    """
    group, appeal = rules.group_size, rules.appeal_size

    def drawn(count: int, seats: int) -> float:
        return math.comb(seats, count) * share**count * (1 - share) ** (seats - count)

    unopposed = group if is_dissent_heard else group // 2 + 1
    return sum(
        drawn(first, group) * drawn(later, appeal)
        for first in range(group + 1)
        for later in range(appeal + 1)
        if first >= unopposed or 2 * (first + later) > group + appeal
    )


def what_was_checked(tasks: Audited) -> list[str]:
    spec, steps = tasks[0][0], sum(steps_done for _, steps_done in tasks)
    recomputed = sum(recomputed_steps(*each) for each in tasks)
    each_task = f" in each of {len(tasks):,} tasks" if len(tasks) > 1 else ""
    if spec.version == 2 and (windows := sum(len(_samples(*each)) for each in tasks)) > 1:
        each_task = f" in each of the log's {windows:,} windows"
    checked = [
        "The adapter's hash, tensor names, shapes and types, and that its values are finite."
    ]
    if any(each.first_step for each, _ in tasks):
        checked.append("That each task began with the adapter that the round before ended with.")
    if any(each.start_moments for each, _ in tasks):
        checked.append("That the moments that each task handed on obey Adam's bound.")
    if spec.shard:
        checked.append("That only accepted adapters were merged. Anyone can repeat the merge.")
    if spec.audit.mode == AuditMode.NONE:
        return [*checked, "That no weight is further from its start than training can move it."]
    blocks = Grid(spec).blocks
    folded = blocks if spec.audit.mode == AuditMode.FULL else min(blocks, SAMPLED_BLOCKS)
    return [
        *checked,
        f"{recomputed:,} of {steps:,} steps were {_how_steps_matched(spec)}",
        f"The adapter's weights are cut into {blocks:,} slices. For {folded:,} of them{each_task}, "
        "the optimiser was run again on the trainer's logged gradients, and had to give exactly "
        "the same weights.",
    ]


def _how_steps_matched(spec: Spec) -> str:
    precision = spec.recipe.precision
    if precision == Precision.EXACT:
        return (
            "recomputed in exact arithmetic. The trainer's gradient had to equal the recomputed "
            "one bit for bit, so in those steps even one changed token or one dropped row shows."
        )
    tolerance, percent = TOLERANCES[precision], 100 * (CLEAR if spec.version == 2 else 1)
    return (
        f"recomputed in {precision}. The trainer's gradient may differ from the recomputed one by "
        f"{percent * tolerance.distance:g}% in any tensor and "
        f"{percent * tolerance.mean_distance:g}% on average, or by that step's own rounding noise "
        "where that is larger."
    )


def what_was_not_seen(history: JobHistory, rules: AnyRules) -> list[str]:
    tasks = history.audited
    spec, unseen = tasks[0][0], _rejected_trainer_warnings(history)
    if spec.start_adapter is not None:
        unseen.append(
            "How the adapter that the job began with was made. Its hash is "
            f"{spec.start_adapter.hex()}."
        )
    if spec.audit.mode == AuditMode.NONE:
        unseen.append(
            "How the adapter was made. One with a backdoor passes, if it lowers the loss."
        )
        if any(each.first_step for each, _ in tasks):
            unseen.append(
                "Whether a round after the first lowered the loss, or was trained at all."
            )
    elif spec.audit.mode == AuditMode.SAMPLE:
        unseen.append(
            "Poisoning, such as a backdoor. This audit shows that the work was done, but one faked "
            "step, or a small edit to a few slices, can pass it and change the adapter a lot. "
            "--audit full checks every step and slice."
        )
        if spec.recipe.precision == Precision.EXACT:
            unseen.append(
                "The steps that were not sampled. Exact arithmetic makes the check of a step "
                "certain, but says nothing of the others."
            )
        least = min((catch_chances([each])["10%"] for each in tasks if each[1]), default=1)
        if len(tasks) > 1 and least < 1:
            unseen.append(
                "Cheating in one task alone. The chances above are that some task is caught, and "
                "only that one is trained again. A task with a tenth of its steps faked is "
                f"accepted up to {math.ceil(100 * (1 - least))}% of the time."
            )
    if spec.audit.mode != AuditMode.NONE and spec.recipe.precision in _HIDDEN_BY_TOLERANCE:
        unseen.append(_HIDDEN_BY_TOLERANCE[spec.recipe.precision])

    if isinstance(rules, RulesV2):
        return [*unseen, *collusion.in_words(history, rules)]
    return [*unseen, *_colluding_groups(tasks, rules)]


def _colluding_groups(tasks: Audited, rules: Rules) -> list[str]:
    shares, unseen = (0.1, 0.2), []
    heard = [forgery_chance(share, rules) for share in shares]
    unheard = [forgery_chance(share, rules, is_dissent_heard=False) for share in shares]
    unseen.append(
        f"Verifiers who cheat together. A group of {rules.group_size} is picked at random, and "
        f"{rules.appeal_size} more if someone appeals. If 10% of this model's verifiers collude, "
        f"they pass faked work {heard[0]:.1%} of the time; if 20% do, {heard[1]:.1%}. Where nobody "
        f"appeals for an outvoted verifier, that is {unheard[0]:.1%} and {unheard[1]:.1%}."
    )
    if (groups := sum(each.audit.groups for each, _ in tasks)) > 1:
        some = [1 - (1 - chance) ** groups for chance in heard]
        unseen.append(
            f"Collusion in any one of the job's {groups:,} groups, which is enough. It succeeds "
            f"{some[0]:.1%} of the time if 10% of the verifiers collude, and {some[1]:.1%} if 20% "
            "do."
        )
    return unseen


def _rejected_trainer_warnings(history: JobHistory) -> list[str]:
    """Warn of each trainer that was ever rejected: a forger can withhold what would convict it."""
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
