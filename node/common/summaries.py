"""Tasks, scores and amounts as the JSON that commands print."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from node.common import summaries_v2
from protocol.errors import PeerError
from protocol.jsonform import to_json
from protocol.ledger import Task
from protocol.money import PPM, format_coins
from protocol.open_recipe import as_trained
from protocol.receipt import AnyReport
from protocol.reputation import Score
from protocol.task import Spec
from protocol.v2.state import TaskV2
from protocol.versions import AnyTask
from protocol.votes import BOUND, Ballot, Reason, Verdict, median_ballot

Json = dict[str, Any]
Reports = Mapping[tuple[int, str], AnyReport]
ReportsOf = Callable[[bytes], Reports]  # By task.

_REASONS: dict[int, str] = {
    Reason.PASSED: "every check passed",
    Reason.FORM: "the adapter's file is malformed",
    Reason.BLOCK: "the adapter does not follow from the logged gradients",
    Reason.STEP: "a logged gradient does not match the recomputed one",
    Reason.DIVERGENCE: "the trainer stopped early at a step that does not diverge",
    Reason.NOT_OPENED: "the trainer did not hand over what it had committed to",
    Reason.UNFAIR_TERMS: "the task's terms do not allow a proper check",
    Reason.OWN_FAILURE: "the verifier's own machine failed",
}


def amount(name: str, amount_wei: int) -> Json:
    """Give an amount as text in coins, and in wei. Many JSON readers round large integers."""
    return {name: format_coins(amount_wei), f"{name}_wei": amount_wei}


def median_losses(task: AnyTask) -> Json:
    is_measured = task.outcome in (Verdict.ACCEPTED, Verdict.UNHELPFUL)
    if isinstance(task, TaskV2):
        return summaries_v2.losses(task.check.passed.values() if task.check and is_measured else ())
    return _losses(median_ballot(task.checks[0].ballots) if is_measured and task.checks else None)


def trained_spec(spec: Spec, task: AnyTask | None) -> Spec:
    """Fill in the trainer's steps and rate, once it has declared ones that are allowed."""
    with suppress(PeerError):
        return as_trained(spec, task.commitment) if task and task.commitment else spec
    return spec


def summarise_score(score: Score) -> Json:
    standing = "proven" if score.is_proven else "new" if score.is_untried else "unproven"
    return {
        "score": score.mean,
        "uncertainty": score.deviation,
        "standing": standing,
        "successes": score.successes,
        "failures": score.failures,
        # Tokens a second, had the model a billion parameters.
        "speed": score.work_per_s and score.work_per_s / 1e9,
    }


def summarise_task(task: AnyTask, reports: Reports) -> Json:
    if isinstance(task, TaskV2):
        votes, appeals = summaries_v2.votes(task, reports), []
    else:
        votes, appeals = _votes(task, reports), [x.appellant for x in task.checks if x.appellant]
    return {
        "task": to_json(task.id),
        "requester": task.terms.requester,
        "trainer": task.trainer,
        "verdict": task.outcome and task.outcome.summary,
        "outcome": to_json(task.outcome),
        "reason": _reason(task, votes),
        "steps_done": task.commitment and task.commitment.steps_done,
        **median_losses(task),
        "quality": task.quality_ppm / PPM if task.outcome == Verdict.ACCEPTED else None,
        "attempts": to_json(task.attempts),
        "appeals": appeals,
        "disputes": summaries_v2.disputes(task) if isinstance(task, TaskV2) else [],
        "votes": votes,
        "deposits": [
            {"from": each.payer, "role": role_in(task, each.payer), "kind": each.kind}
            | amount("amount", each.amount_wei)
            for each in task.deposits
        ],
        "payments": [
            {"to": each.payee, "role": role_in(task, each.payee), "purpose": to_json(each.purpose)}
            | amount("amount", each.amount_wei)
            for each in task.payments
        ],
    }


def _votes(task: Task, reports: Reports) -> list[Json]:
    votes = []
    for group, check in enumerate(task.checks):
        for seat in check.seats:
            ballot, report = seat.ballot, reports.get((group, seat.holder))
            stated = ballot and _REASONS.get(ballot.reason, "no known reason was given")
            votes.append(
                {
                    "verifier": seat.holder,
                    "group": group,
                    "on_appeal": seat.on_appeal,
                    "vote": ballot and to_json(ballot.verdict),
                    "reason": " ".join(report.detail.split()) if report else stated,
                    "distance": ballot.distance / BOUND if ballot and ballot.is_measured else None,
                    **_losses(ballot),
                    "judgement": to_json(seat.judgement),
                    "signed": report is not None,
                }
            )
    return votes


def _losses(ballot: Ballot | None) -> Json:
    if ballot is None or ballot.loss_before == 0:
        return {"loss_before": None, "loss_after": None}
    return {"loss_before": ballot.loss_before / PPM, "loss_after": ballot.loss_after / PPM}


def _reason(task: AnyTask, votes: list[Json]) -> str | None:
    if task.outcome is None:
        return None
    agreeing = [vote["reason"] for vote in votes if vote["vote"] == to_json(task.outcome)]
    if task.outcome == Verdict.ACCEPTED or not agreeing:
        return task.outcome.meaning
    return f"{task.outcome.meaning}: {max(agreeing, key=agreeing.count)}"


def role_in(task: AnyTask, address: str) -> str:
    if address == task.terms.requester:
        return "requester"
    if address == task.trainer or any(address == each.trainer for each in task.attempts):
        return "trainer"
    return "verifier" if task.involves(address) else "nobody"
