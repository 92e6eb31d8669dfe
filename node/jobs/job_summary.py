"""A job as the JSON that commands print."""

from collections.abc import Sequence

from node.common.summaries import Json, ReportsOf, amount, summarise_score, trained_spec
from node.jobs.events import why_chosen
from node.jobs.folder import checkpoints_bytes
from node.jobs.outcome import summarise_audit, summarise_outcome
from node.jobs.records import Job, TrainerChoice
from protocol import audit_claims, market, pay
from protocol.job_history import AnyTaskReceipt, JobHistory
from protocol.job_plan import Slot
from protocol.jsonform import to_json
from protocol.market import trainer_disk_bytes
from protocol.money import PPM
from protocol.rows import held_out_count
from protocol.rules import Tariff
from protocol.task import NANO, Spec
from protocol.versions import AnyRules


def summarise_job(
    job: Job,
    history: JobHistory,
    choices: Sequence[TrainerChoice],
    reports_of: ReportsOf,
    tariff: Tariff,
    rules: AnyRules,
) -> Json:
    plan, reward, part = job.plan, job.quote.reward, _leading_part(job, history)
    task, under_way = part.state if part else None, job.is_live
    spec = trained_spec(job.spec, task)
    specs = [spec] if plan.tasks == 1 else plan.round_specs()
    pricing = market.pricing_for(rules, tariff, job.quote.base_fee_wei)
    estimate = market.estimate_job(plan, pricing, reward, job.quote.check_turns)
    # Version 2 samples an open recipe's windows as if it would run to its end.
    sampled = (
        [(job.spec, spec.steps)]
        if spec.version == 2 and job.spec.bounds
        else [(x, x.steps) for x in specs]
    )
    outcome = summarise_outcome(history, part, reports_of, is_live=under_way)
    if measured := job.result.merged_held_out:
        outcome |= {"loss_before": measured.loss_before, "loss_after": measured.loss_after}
    return {
        "job": job.id,
        "state": job.state,
        "market_version": spec.version,
        "phase": task.phase.name.lower() if task and under_way else None,
        "model": spec.model.hub_name or job.options.model_folder,
        "data_file": job.options.data_file,
        "shape": job.quote.shape,
        "notes": job.quote.notes,
        "rows": spec.data.rows,
        "held_out_rows": held_out_count(spec.data.rows),
        "steps": spec.steps,
        "tokens": plan.trainers * sum(map(pay.training_tokens, specs)),
        "recipe": to_json(spec.recipe),
        "precision": spec.recipe.precision,
        "why_precision": job.quote.why_precision,
        "start_adapter": to_json(spec.start_adapter),
        "audit": summarise_audit(sampled * plan.trainers),
        "catch_chance": audit_claims.catch_chances(sampled * plan.trainers),
        # In tokens through a billion parameters, as trainers' speeds are.
        "training_work": pay.training_work(spec, spec.steps) / 1e9,
        "checking_work": sum(map(market.checking_work, specs)) / 1e9,
        "train_deadline_s": pay.train_s(plan.task_spec(plan.rounds - 1), tariff),
        "log_bytes": trainer_disk_bytes(plan.task_spec(plan.rounds - 1)),
        "checkpoints_bytes": checkpoints_bytes(plan),
        "progress": None,
        "evaluation": to_json(job.result.evaluation),
        "why_not_evaluated": job.result.why_not_evaluated,
        "bounds": _bounds(job.spec),
        "bonus": reward.bonus_ppm / PPM,
        "min_gain": reward.min_gain_ppm / PPM,
        "target_gain": reward.target_gain_ppm / PPM,
        "max_attempts": job.options.attempts,
        "allowed_trainers": job.options.allowed_trainers,
        "denied_trainers": job.options.denied_trainers,
        "choices": list(map(_choice, choices)),
        **amount("estimate", estimate.total_wei),
        **amount("budget", job.quote.budget_wei),
        "gas_used": job.result.gas_used,
        "why_stopped": job.progress.why_stopped if job.rounds else None,
        **outcome,
    }


def _leading_part(job: Job, history: JobHistory) -> AnyTaskReceipt | None:
    """The task that the job waits for, or else the one that it ended with."""
    if not job.is_live:
        return history.last
    slots = [Slot(len(job.rounds), shard) for shard in range(job.plan.trainers)]
    latest = [tries[-1] for slot in slots if (tries := history.tasks_in(slot))]
    if len(history.tasks) < len(job.postings) and all(x.state.outcome for x in latest):
        return None
    return min(latest, key=lambda part: part.state.phase) if latest else history.last


def _bounds(spec: Spec) -> Json | None:
    if spec.bounds is None:
        return None
    return {
        "min_steps": spec.bounds.min_steps,
        "max_steps": spec.steps,
        "min_learning_rate": spec.bounds.min_rate_nano / NANO,
        "max_learning_rate": spec.bounds.max_rate_nano / NANO,
    }


def _choice(choice: TrainerChoice) -> Json:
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
