"""Tasks and jobs as the JSON that commands print."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from node.jobs.book import Choice, Job, JobState
from node.jobs.story import why_chosen
from protocol import assurance, pay
from protocol.choice import as_trained
from protocol.errors import PeerError
from protocol.jsonform import to_json
from protocol.ledger import Task
from protocol.messages import Report
from protocol.money import PPM, format_coins
from protocol.reputation import Score
from protocol.rows import held_out_count
from protocol.rules import Rules, Tariff
from protocol.task import NANO, Spec
from protocol.votes import BOUND, Ballot, Reason, Verdict, median_ballot

Json = dict[str, Any]
Reports = Mapping[tuple[int, str], Report]

_REASONS: dict[int, str] = {
    Reason.PASSED: "every check passed",
    Reason.FORM: "the adapter's file is malformed",
    Reason.BLOCK: "the adapter is not the fold of the log",
    Reason.STEP: "a logged gradient does not match its step",
    Reason.DIVERGENCE: "the step that is said to diverge does not",
    Reason.NOT_OPENED: "the trainer did not hand over what it had committed to",
    Reason.UNFAIR_TERMS: "the task cannot be checked on its terms",
    Reason.OWN_FAILURE: "the verifier's own machine failed",
}


def amount(name: str, amount_wei: int) -> Json:
    """Both forms, since many JSON readers round large integers."""
    return {name: format_coins(amount_wei), f"{name}_wei": amount_wei}


def summarise_job(
    job: Job,
    tasks: Sequence[Task],
    choices: Sequence[Choice],
    reports: Reports,
    tariff: Tariff,
    rules: Rules,
) -> Json:
    """`tasks` are those of the job that are on chain, in order."""
    task = tasks[-1] if tasks and tasks[-1].id == job.task else None
    spec, reward = trained_spec(job.spec, task), pay.reward_of(job.terms)
    estimate = pay.estimate(job.spec, tariff, rules, reward)
    under_way = job.state in (JobState.RUNNING, JobState.CANCELLING)
    return {
        "job": job.id,
        "state": job.state,
        "phase": task.phase.name.lower() if task and under_way else None,
        "model": spec.model.hub_name or job.model_folder,
        "data_file": job.data_file,
        "shape": job.shape,
        "notes": job.notes,
        "rows": spec.data.rows,
        "held_out_rows": held_out_count(spec.data.rows),
        "steps": spec.steps,
        "tokens": pay.training_tokens(spec),
        "recipe": to_json(spec.recipe),
        "audit": to_json(spec.audit),
        "catch_chance": assurance.catch_chances(spec, spec.steps),
        # In tokens through a billion parameters, as trainers' speeds are.
        "training_work": pay.training_work(spec, spec.steps) / 1e9,
        "checking_work": pay.checking_work(spec) / 1e9,
        "train_deadline_s": job.terms.train_s,
        "progress": None,
        "evaluation": to_json(job.evaluation),
        "why_not_evaluated": job.why_not_evaluated,
        "bounds": _bounds(job.spec),
        "bonus": reward.bonus_ppm / PPM,
        "min_gain": reward.min_gain_ppm / PPM,
        "target_gain": reward.target_gain_ppm / PPM,
        "max_attempts": job.attempts,
        "allowed_trainers": job.allowed_trainers,
        "denied_trainers": job.denied_trainers,
        "choices": list(map(_choice, choices)),
        "earlier_tasks": [summarise_task(each, {}) for each in tasks if each is not task],
        **amount("estimate", estimate.total_wei),
        **amount("budget", job.terms.budget_wei),
        "gas_used": job.gas_used,
        **(summarise_task(task, reports) if task else {"verdict": None}),
    }


def trained_spec(spec: Spec, task: Task | None) -> Spec:
    """With the trainer's choice, once it has declared one that is allowed."""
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


def _bounds(spec: Spec) -> Json | None:
    if spec.bounds is None:
        return None
    return {
        "min_steps": spec.bounds.min_steps,
        "max_steps": spec.steps,
        "min_learning_rate": spec.bounds.min_rate_nano / NANO,
        "max_learning_rate": spec.bounds.max_rate_nano / NANO,
    }


def _choice(choice: Choice) -> Json:
    return {
        "task": to_json(choice.task),
        "trainer": choice.trainer,
        "why": why_chosen(choice),
        "trial": choice.is_trial,
        "bids": choice.bids,
        "load": choice.load,
        **summarise_score(choice.score),
        **amount("price", choice.price_wei),
        **amount("cheapest", choice.cheapest_wei),
    }


def summarise_task(task: Task, reports: Reports) -> Json:
    votes = _votes(task, reports)
    median = median_ballot(task.checks[0].ballots) if task.checks else None
    if task.outcome not in (Verdict.ACCEPTED, Verdict.UNHELPFUL):
        median = None
    return {
        "task": to_json(task.id),
        "requester": task.terms.requester,
        "trainer": task.trainer,
        "verdict": task.outcome and task.outcome.summary,
        "outcome": to_json(task.outcome),
        "reason": _reason(task, votes),
        "steps_done": task.commitment and task.commitment.steps_done,
        **_losses(median),
        "quality": task.quality_ppm / PPM if task.outcome == Verdict.ACCEPTED else None,
        "attempts": to_json(task.attempts),
        "appeals": [check.appellant for check in task.checks if check.appellant],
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


def _reason(task: Task, votes: list[Json]) -> str | None:
    if task.outcome is None:
        return None
    agreeing = [vote["reason"] for vote in votes if vote["vote"] == to_json(task.outcome)]
    if task.outcome == Verdict.ACCEPTED or not agreeing:
        return task.outcome.meaning
    return f"{task.outcome.meaning}: {max(agreeing, key=agreeing.count)}"


def role_in(task: Task, address: str) -> str:
    if address == task.terms.requester:
        return "requester"
    if address == task.trainer or any(address == each.trainer for each in task.attempts):
        return "trainer"
    return "verifier" if task.involves(address) else "nobody"
