"""What colluders in a job's real pool could have done, as a receipt states it."""

import math
from dataclasses import dataclass

from protocol.job_history import JobHistory, TaskReceiptV2
from protocol.sampling import catch_chance
from protocol.task import AuditMode
from protocol.v2.odds import catch_chance_despite, jury_odds, sampled_windows
from protocol.v2.rules import RulesV2

_COLLUDING_SHARES = (0.2, 0.33)


@dataclass(frozen=True)
class CollusionOdds:
    """The odds for the job's weakest task, had so many of its pool's seats colluded."""

    seats: int
    colluders: int
    wrong_verdict: float  # Of one dispute.
    catch_chance_10pct: float  # That an honest seat recomputes one of a tenth of the steps.
    catch_chance_one_step: float


def collusion_odds(history: JobHistory, rules: RulesV2) -> list[CollusionOdds]:
    """List the odds for a fifth of the smallest pool and for a third, or at least one seat."""
    used = (part for round_ in range(len(history.rounds)) for part in history.used(round_))
    parts = [x for x in used if isinstance(x, TaskReceiptV2) and x.pool_seats and x.steps_done]
    if not parts:
        return []
    seats = min(part.pool_seats for part in parts)
    sizes = {(x.spec.steps, x.spec.audit, x.steps_done): x for x in parts}.values()

    def caught(colluders: int, forged_share: float) -> float:
        chances = []
        for part in sizes:
            forged = max(1, math.ceil(forged_share * part.steps_done))
            alone = catch_chance(sampled_windows(part.spec, part.steps_done), forged)
            chances.append(catch_chance_despite(part.spec, seats, colluders, forged, alone))
        return min(chances)

    counts = sorted({max(1, round(share * seats)) for share in _COLLUDING_SHARES})
    return [
        CollusionOdds(
            seats, x, jury_odds(seats, x, rules.margin).wrong, caught(x, 0.1), caught(x, 0)
        )
        for x in counts
    ]


def in_words(history: JobHistory, rules: RulesV2) -> list[str]:
    odds, mode = collusion_odds(history, rules), history.plan.whole.audit.mode
    if not odds:
        return []
    seats = odds[0].seats
    text = (
        "Verifiers who cheat together. Each checks its own share of the work, and a jury hears any "
        f"objection. They were drawn from a pool of {seats:,}."
    )
    for each in odds:
        wins = (
            f"win {each.wrong_verdict:.2g} of the disputes"
            if each.wrong_verdict
            else "win no dispute"
        )
        text += f" With {each.colluders:,} of them colluding, the cheats {wins}"
        if mode != AuditMode.NONE:
            text += (
                ", a task with a tenth of its steps faked is caught "
                f"{_percent(each.catch_chance_10pct)} of the time, and one faked step "
                f"{_percent(each.catch_chance_one_step)}"
            )
        text += "."
    return [
        f"{text} With {-(-seats // 2):,}, they can decide or block any dispute. Only a replay of "
        "your own needs no trust: `peertune verify --replay`, for an exact job."
    ]


def _percent(chance: float) -> str:
    return f"{math.floor(round(1000 * chance, 6)) / 10:g}%"
