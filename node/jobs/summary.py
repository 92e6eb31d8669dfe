"""Tasks and jobs as the JSON that commands print."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from node.jobs.book import Choice, Job
from node.jobs.story import WHY_LEFT_OUT, why_chosen
from protocol import assurance, pay
from protocol.choice import as_trained
from protocol.chronicle import Chronicle, TaskReceipt
from protocol.errors import PeerError
from protocol.jsonform import to_json
from protocol.ledger import Task
from protocol.messages import Report
from protocol.money import PPM, format_coins
from protocol.opening import trainer_disk_bytes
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
    chronicle: Chronicle,
    choices: Sequence[Choice],
    reports: Reports,
    tariff: Tariff,
    rules: Rules,
) -> Json:
    """`reports` are those of the chronicle's last task."""
    course, reward, part = job.course, job.reward, _leading_part(job, chronicle)
    task, under_way = part.state if part else None, job.is_live
    spec = trained_spec(job.spec, task)
    pieces = [spec] if course.tasks == 1 else course.pieces()
    estimate = pay.estimate_course(course, tariff, rules, reward)
    outcome = summarise_outcome(chronicle, part, reports, is_live=under_way)
    if measured := job.merged_held_out:
        outcome |= {"loss_before": measured.loss_before, "loss_after": measured.loss_after}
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
        "tokens": course.trainers * sum(map(pay.training_tokens, pieces)),
        "recipe": to_json(spec.recipe),
        "start_adapter": to_json(spec.start_adapter),
        "audit": summarise_audit(pieces * course.trainers),
        "catch_chance": assurance.catch_chances([(x, x.steps) for x in pieces] * course.trainers),
        # In tokens through a billion parameters, as trainers' speeds are.
        "training_work": pay.training_work(spec, spec.steps) / 1e9,
        "checking_work": sum(map(pay.checking_work, pieces)) / 1e9,
        "train_deadline_s": pay.train_s(course.piece(course.rounds - 1), tariff),
        "log_bytes": trainer_disk_bytes(course.piece(course.rounds - 1)),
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
        **amount("estimate", estimate.total_wei),
        **amount("budget", job.budget_wei),
        "gas_used": job.gas_used,
        "why_stopped": job.why_stopped if job.rounds else None,
        **outcome,
    }


def _leading_part(job: Job, chronicle: Chronicle) -> TaskReceipt | None:
    """The task that the job waits for, or else the one that it ended with."""
    if not job.is_live:
        return chronicle.last
    places = [(len(job.rounds), shard) for shard in range(job.course.trainers)]
    latest = [tries[-1] for place in places if (tries := chronicle.tries(place))]
    if len(chronicle.parts) < len(job.postings) and all(x.state.outcome for x in latest):
        return None
    return min(latest, key=lambda part: part.state.phase) if latest else chronicle.last


def summarise_audit(tasks: Sequence[Spec]) -> Json:
    """The steps are those of all the tasks, and the groups those of each."""
    return dict(to_json(tasks[0].audit), steps=sum(spec.audit.steps for spec in tasks))


def summarise_outcome(
    chronicle: Chronicle, part: TaskReceipt | None, reports: Reports, *, is_live: bool = False
) -> Json:
    """The leading task's summary, but with the whole job's verdict, steps and losses."""
    course, task = chronicle.course, part and part.state
    summary = summarise_task(task, reports) if task else {"verdict": None}
    if course.tasks > 1:
        summary |= {"steps_done": chronicle.steps_done, **losses_of(chronicle), "quality": None}
        if is_live:
            summary |= {"verdict": None, "outcome": None, "reason": None}
        elif task and task.outcome == Verdict.ACCEPTED and not chronicle.rounds:
            summary |= {"verdict": "unmerged", "reason": "no contribution could be merged"}
    cost_wei = -sum(x.state.net_wei(x.state.terms.requester) for x in chronicle.parts)
    begun = min(len(chronicle.rounds) + 1, course.rounds)
    return summary | {
        "trainers": course.trainers,
        "planned_rounds": course.rounds,
        "complete": chronicle.is_complete,
        "rounds": [
            _round(chronicle, round_, is_live=is_live)
            for round_ in range(begun)
            if any(chronicle.tries((round_, shard)) for shard in range(course.trainers))
        ],
        "earlier_tasks": [summarise_task(x.state, {}) for x in chronicle.parts if x is not part],
        "cost_wei": cost_wei,
    }


def _round(chronicle: Chronicle, round_: int, *, is_live: bool) -> Json:
    has_adapter = round_ < len(chronicle.rounds)
    shards = []
    for place in ((round_, shard) for shard in range(chronicle.course.trainers)):
        task = tries[-1].state if (tries := chronicle.tries(place)) else None
        fate = chronicle.fate(place, is_live=is_live)
        shards.append(
            {
                "shard": place[1] + 1,
                "task": task and to_json(task.id),
                "trainer": task and task.trainer,
                "fate": fate,
                "why_left_out": WHY_LEFT_OUT.get(fate),
                "failed": [{"trainer": x, "how": how} for x, how in chronicle.replaced(place)],
            }
        )
    return {
        "round": round_ + 1,
        "checkpoint": to_json(chronicle.rounds[round_].adapter) if has_adapter else None,
        "step": chronicle.steps_after(round_) if has_adapter else None,
        "loss": loss_after_round(chronicle, round_) if has_adapter else None,
        "shards": shards,
    }


def loss_after_round(chronicle: Chronicle, round_: int) -> float | None:
    """On the held-out rows. Verifiers first see a merged adapter as the next round's start."""
    if len(used := chronicle.used(round_)) == 1:
        return _first_loss(used, "loss_after")
    is_last = round_ + 1 == len(chronicle.rounds)
    return None if is_last else _first_loss(chronicle.used(round_ + 1), "loss_before")


def losses_of(chronicle: Chronicle) -> Json:
    """At the job's start and of its adapter, as verifiers measured them: both, or neither."""
    before = after = None
    if chronicle.rounds:
        before = _first_loss(chronicle.used(0), "loss_before")
        after = loss_after_round(chronicle, len(chronicle.rounds) - 1)
    if before is None or after is None:
        before = after = None
    return {"loss_before": before, "loss_after": after}


def _first_loss(parts: Sequence[TaskReceipt], name: str) -> float | None:
    losses = (_median_losses(part.state)[name] for part in parts)
    return next((loss for loss in losses if loss is not None), None)


def _median_losses(task: Task) -> Json:
    is_measured = task.outcome in (Verdict.ACCEPTED, Verdict.UNHELPFUL)
    return _losses(median_ballot(task.checks[0].ballots) if is_measured and task.checks else None)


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
    return {
        "task": to_json(task.id),
        "requester": task.terms.requester,
        "trainer": task.trainer,
        "verdict": task.outcome and task.outcome.summary,
        "outcome": to_json(task.outcome),
        "reason": _reason(task, votes),
        "steps_done": task.commitment and task.commitment.steps_done,
        **_median_losses(task),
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
