"""From a request and its prepared rows to a plan of tasks, with every default resolved."""

import math
import secrets
from bisect import bisect_left

from msgspec.structs import replace

from node.jobs.request import JobRequest
from node.worker.messages import Preparation
from protocol import pay
from protocol.errors import UserError
from protocol.exact import ARITHMETIC
from protocol.grid import Grid
from protocol.job_plan import MAX_TASKS, JobPlan
from protocol.jsonform import from_json, to_json
from protocol.market import trainer_disk_bytes
from protocol.model import ModelPin
from protocol.money import PPM
from protocol.rows import held_out_count
from protocol.rules import MAX_GROUPS, Rules, Tariff
from protocol.sampling import MIN_AUDIT_STEPS, default_audit_steps
from protocol.task import (
    MAX_STEPS,
    NANO,
    Audit,
    AuditMode,
    Bounds,
    Precision,
    Recipe,
    Spec,
    max_shards,
)
from protocol.v1 import pay as pay_v1

_WARMUP_SHARE = 0.05
_ROUND_STEPS = 100  # With several trainers, the most between two merges, unless --rounds says.
_FEW_ROUNDS, _SHORT_ROUND_STEPS = 4, 16  # One merge alone is little better than any one shard.
# An open recipe's default bounds, as multiples of its steps and its learning rate.
_FEWEST_STEPS = 0.5
_LOWEST_RATE = 0.5
_HIGHEST_RATE = 5.0


def plan_spec(request: JobRequest, pin: ModelPin, prepared: Preparation, max_groups: int) -> Spec:
    training_rows = prepared.data.rows - held_out_count(prepared.data.rows)
    rows_a_step = request.batch_size * request.trainers
    steps = request.steps or math.ceil(request.epochs * training_rows / rows_a_step)
    warmup_steps, bounds = request.warmup_steps, _bounds(request, steps)
    most_groups = min(max_groups, bounds.min_steps if bounds else steps)
    precision = Precision(request.precision)  # The quote has resolved "auto".
    recipe = Recipe(
        rank=prepared.rank or request.rank,
        alpha=prepared.alpha or request.alpha,
        target_modules=prepared.target_modules,
        learning_rate=request.peak_rate,
        schedule=request.schedule,
        warmup_steps=math.ceil(_WARMUP_SHARE * steps) if warmup_steps is None else warmup_steps,
        total_steps=steps,
        batch_size=request.batch_size,
        clip_norm=request.clip_norm,
        weight_decay=request.weight_decay,
        beta1=0.9,
        beta2=0.999,
        epsilon=1e-8,
        precision=precision,
        arithmetic=ARITHMETIC if precision == Precision.EXACT else None,
        seed=secrets.randbits(32) if request.seed is None else request.seed,
    )
    spec = Spec(
        version=1,
        model=pin,
        model_parameters=prepared.model_parameters,
        adapter_parameters=prepared.layout.size,
        layout_hash=prepared.layout.hash,
        data=prepared.data,
        recipe=recipe,
        steps=steps,
        audit=_audit(request, steps, most_groups),
        start_adapter=prepared.start_adapter,
        bounds=bounds,
    )
    try:
        return from_json(to_json(spec), Spec)  # As strictly as every peer will read it.
    except ValueError as error:
        raise UserError(f"The job's settings are out of range: {error}.") from error


def plan_job(request: JobRequest, whole: Spec) -> JobPlan:
    """Cut the job into the rounds asked for, or else the fewest that fit a trainer's disk."""
    trainers, steps = request.trainers, whole.steps
    most = min(steps, MAX_TASKS // trainers)
    if trainers > max_shards(whole.data):
        raise UserError(f"{whole.data.rows:,} rows are too few for --trainers {trainers}.")
    if trainers * steps > MAX_STEPS:
        raise UserError(f"A job may have {MAX_STEPS:,} steps, over all its trainers.")
    if request.rounds and request.rounds > most:
        raise UserError(
            f"--rounds can be at most {most:,} here: a round needs a step, and a job may have "
            f"{MAX_TASKS:,} tasks."
        )
    fewest = _fewest_rounds(request, replace(whole, bounds=None), most)
    if request.rounds and request.rounds < fewest:
        raise UserError(
            f"In {request.rounds:,} round(s), a task's log would pass {request.max_log_gb:g} GB. "
            f"Give --rounds {fewest} or more, or raise --max-log-gb."
        )
    merges = max(math.ceil(steps / _ROUND_STEPS), min(_FEW_ROUNDS, steps // _SHORT_ROUND_STEPS))
    usual = min(most, merges) if trainers > 1 else 1
    rounds = request.rounds or max(fewest, usual)
    if whole.bounds and rounds * trainers > 1:
        raise UserError(
            "An open recipe must be one task, as its trainer chooses where to stop. Pin the "
            "recipe, or use one trainer, one round and a --max-log-gb that holds all the steps."
        )
    return JobPlan(whole, rounds, trainers)


def with_openable_groups(request: JobRequest, whole: Spec, tariff: Tariff, rules: Rules) -> Spec:
    """Share the audit among fewer groups, if a trainer could not open to them all in time.

    Fewer groups each have more to check, and so are allowed longer.
    """
    while whole.audit.groups > 1:
        specs = plan_job(request, whole).round_specs()
        if all(
            pay_v1.can_open_in(x, tariff, pay_v1.ample_check_s(x, tariff, rules)) for x in specs
        ):
            break
        whole = replace(whole, audit=replace(whole.audit, groups=whole.audit.groups - 1))
    return whole


def _fewest_rounds(request: JobRequest, whole: Spec, most: int) -> int:
    def needed_gb(rounds: int) -> float:
        sizes = {(x.steps, x.audit): x for x in JobPlan(whole, rounds).round_specs()}
        return max(map(trainer_disk_bytes, sizes.values())) / 1e9

    if needed_gb(most) > request.max_log_gb:
        raise UserError(
            f"Even in {most:,} round(s), a trainer's log would take {needed_gb(most):.3g} GB. "
            "Raise --max-log-gb, or lower the steps or the rank."
        )
    if whole.version == 2:  # Its disk grows slowly with a task's steps, and then not at all.
        return 1 + bisect_left(
            range(1, most), True, key=lambda x: needed_gb(x) <= request.max_log_gb
        )
    least = math.ceil(whole.steps * Grid(whole).step_bytes / 1e9 / request.max_log_gb)
    counts = range(max(1, min(least, most)), most + 1)
    return next(rounds for rounds in counts if needed_gb(rounds) <= request.max_log_gb)


def plan_reward(request: JobRequest, spec: Spec) -> pay.Reward:
    least, target = round(request.min_gain * PPM), round(request.target_gain * PPM)
    if least >= target:
        raise UserError(
            f"--min-gain ({request.min_gain * 100:g}%) must be below --target-gain "
            f"({request.target_gain * 100:g}%)."
        )
    if request.audit_mode == AuditMode.NONE and least > pay.MIN_GAIN_PPM:
        raise UserError(
            "With --audit none, work below --min-gain goes unpaid, so trainers accept at most 1%."
        )
    default_ppm = pay.default_reward(spec).bonus_ppm
    bonus_ppm = default_ppm if request.bonus is None else round(request.bonus * PPM)
    return pay.Reward(bonus_ppm, least, target)


def _bounds(request: JobRequest, steps: int) -> Bounds | None:
    if not request.is_open:
        return None
    min_steps = request.min_steps or math.ceil(_FEWEST_STEPS * steps)
    if min_steps > steps:
        raise UserError(f"--min-steps {min_steps:,} is more than the job's {steps:,} steps.")
    lowest, highest = request.min_learning_rate, request.max_learning_rate
    lowest = lowest or min(_LOWEST_RATE * request.peak_rate, highest or math.inf)
    highest = highest or min(max(_HIGHEST_RATE * request.peak_rate, lowest), 10)
    if lowest > highest:
        raise UserError(f"--min-lr {lowest:g} is above --max-lr {highest:g}.")
    return Bounds(min_steps, max(1, round(lowest * NANO)), max(1, round(highest * NANO)))


def _audit(request: JobRequest, steps: int, max_groups: int) -> Audit:
    mode, trainers = request.audit_mode, request.trainers
    if request.audit_steps is not None and mode != AuditMode.SAMPLE:
        raise UserError(f"--audit-steps goes with --audit sample, not --audit {mode}.")
    if request.audit_copies is not None and mode == AuditMode.NONE:
        raise UserError("--audit-copies needs steps to check, and --audit none has none.")
    match mode:
        case AuditMode.NONE:
            return Audit(AuditMode.NONE, 0, 1)
        case AuditMode.FULL:
            return Audit(AuditMode.FULL, steps, max(1, min(MAX_GROUPS, max_groups)))
        case AuditMode.SAMPLE:
            of_the_job = max(default_audit_steps(steps * trainers), request.audit_steps or 0)
            checked = min(steps, max(math.ceil(of_the_job / trainers), MIN_AUDIT_STEPS))
            return Audit(AuditMode.SAMPLE, checked, 1)
