"""From a request and its prepared rows to a spec, with every default resolved."""

import math
import secrets

from node.jobs.request import JobRequest
from node.worker.orders import Preparation
from protocol import pay
from protocol.errors import UserError
from protocol.jsonform import from_json, to_json
from protocol.model import ModelPin
from protocol.money import PPM
from protocol.rows import held_out_count
from protocol.rules import MAX_GROUPS
from protocol.sampling import default_audit_steps
from protocol.task import NANO, Audit, AuditMode, Bounds, Recipe, Spec

_WARMUP_SHARE = 0.05
# An open recipe's default bounds, as multiples of its steps and its learning rate.
_FEWEST_STEPS = 0.5
_LOWEST_RATE = 0.5
_HIGHEST_RATE = 5.0


def plan_spec(request: JobRequest, pin: ModelPin, prepared: Preparation, max_groups: int) -> Spec:
    training_rows = prepared.data.rows - held_out_count(prepared.data.rows)
    steps = request.steps or math.ceil(request.epochs * training_rows / request.batch_size)
    warmup_steps, bounds = request.warmup_steps, _bounds(request, steps)
    most_groups = min(max_groups, bounds.min_steps if bounds else steps)
    recipe = Recipe(
        rank=request.rank,
        alpha=request.alpha,
        target_modules=prepared.target_modules,
        learning_rate=request.learning_rate,
        schedule=request.schedule,
        warmup_steps=math.ceil(_WARMUP_SHARE * steps) if warmup_steps is None else warmup_steps,
        total_steps=steps,
        batch_size=request.batch_size,
        clip_norm=request.clip_norm,
        weight_decay=request.weight_decay,
        beta1=0.9,
        beta2=0.999,
        epsilon=1e-8,
        precision=request.precision,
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
        bounds=bounds,
    )
    try:
        return from_json(to_json(spec), Spec)  # As strictly as every peer will read it.
    except ValueError as error:
        raise UserError(f"The job's settings are out of range: {error}.") from error


def plan_reward(request: JobRequest, spec: Spec) -> pay.Reward:
    least, target = round(request.min_gain * PPM), round(request.target_gain * PPM)
    if least >= target:
        raise UserError(
            f"--min-gain ({request.min_gain * 100:g}%) must be below --target-gain "
            f"({request.target_gain * 100:g}%)."
        )
    if request.audit == AuditMode.NONE and least > pay.MIN_GAIN_PPM:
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
    lowest = lowest or min(_LOWEST_RATE * request.learning_rate, highest or math.inf)
    highest = highest or min(max(_HIGHEST_RATE * request.learning_rate, lowest), 10)
    if lowest > highest:
        raise UserError(f"--min-lr {lowest:g} is above --max-lr {highest:g}.")
    return Bounds(min_steps, max(1, round(lowest * NANO)), max(1, round(highest * NANO)))


def _audit(request: JobRequest, steps: int, max_groups: int) -> Audit:
    if request.audit_steps is not None and request.audit != AuditMode.SAMPLE:
        raise UserError(f"--audit-steps goes with --audit sample, not --audit {request.audit}.")
    match request.audit:
        case AuditMode.NONE:
            return Audit(AuditMode.NONE, 0, 1)
        case AuditMode.FULL:
            return Audit(AuditMode.FULL, steps, max(1, min(MAX_GROUPS, max_groups)))
        case AuditMode.SAMPLE:
            checked = max(default_audit_steps(steps), min(request.audit_steps or 0, steps))
            return Audit(AuditMode.SAMPLE, checked, 1)
