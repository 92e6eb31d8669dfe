"""From a request and its prepared rows to a spec, with every default resolved."""

import math
import secrets

from node.jobs.request import JobRequest
from node.worker.orders import Preparation
from protocol.errors import UserError
from protocol.jsonform import from_json, to_json
from protocol.model import ModelPin
from protocol.rows import held_out_count
from protocol.rules import MAX_GROUPS
from protocol.sampling import default_audit_steps
from protocol.task import Audit, AuditMode, Recipe, Spec

_WARMUP_SHARE = 0.05


def plan_spec(request: JobRequest, pin: ModelPin, prepared: Preparation, max_groups: int) -> Spec:
    training_rows = prepared.data.rows - held_out_count(prepared.data.rows)
    steps = request.steps or math.ceil(request.epochs * training_rows / request.batch_size)
    warmup_steps = request.warmup_steps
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
        audit=_audit(request, steps, max_groups),
    )
    try:
        return from_json(to_json(spec), Spec)  # As strictly as every peer will read it.
    except ValueError as error:
        raise UserError(f"The job's settings are out of range: {error}.") from error


def _audit(request: JobRequest, steps: int, max_groups: int) -> Audit:
    if request.audit_steps is not None and request.audit != AuditMode.SAMPLE:
        raise UserError(f"--audit-steps goes with --audit sample, not --audit {request.audit}.")
    match request.audit:
        case AuditMode.NONE:
            return Audit(AuditMode.NONE, 0, 1)
        case AuditMode.FULL:
            return Audit(AuditMode.FULL, steps, max(1, min(MAX_GROUPS, max_groups, steps)))
        case AuditMode.SAMPLE:
            checked = max(default_audit_steps(steps), min(request.audit_steps or 0, steps))
            return Audit(AuditMode.SAMPLE, checked, 1)
