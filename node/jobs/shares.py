"""A job's plan on a version 2 network: its windows, its shares, and the rounds that those need."""

from msgspec.structs import replace

from node.jobs.plan import plan_job, plan_reward
from node.jobs.request import JobRequest
from protocol.errors import UserError
from protocol.job_plan import MAX_TASKS, JobPlan, even_window
from protocol.task import Audit, AuditMode, Spec
from protocol.v2.evidence import log_disk_bytes
from protocol.v2.pay import PricingV2

# A longer window takes more of the trainer's disk, and a shorter one more gas.
WINDOW_STEPS = (200, 100, 64, 32)
_FEW_CHECKS = 4  # In one window.
_COLLABORATIVE_COPIES = 3  # One forged step in one shard can poison a merge.


def plan_shares(request: JobRequest, whole: Spec, pricing: PricingV2, verifiers: int) -> JobPlan:
    """Turn a job's spec into a version 2 plan, for a pool of so many verifiers."""
    is_shared = request.trainers > 1 and whole.audit.mode == AuditMode.FULL
    copies = request.audit_copies or min(_COLLABORATIVE_COPIES if is_shared else 1, verifiers)
    audit = replace(whole.audit, shares=max(copies, pricing.rules.min_seats), copies=copies)
    if audit.mode == AuditMode.SAMPLE and request.audit_steps is None:
        # Colluders hide the steps that they are dealt, so a tenth more are checked.
        audit = replace(audit, steps=audit.steps + audit.steps // 10)
    for longest in WINDOW_STEPS:
        windowed = replace(audit, window_steps=_window_steps(whole.steps, audit, longest))
        whole = replace(whole, version=2, audit=windowed)
        if audit.mode == AuditMode.FULL or log_disk_bytes(whole) <= request.max_log_gb * 1e9:
            break

    plan, most = plan_job(request, whole), min(whole.steps, MAX_TASKS // request.trainers)
    while True:
        largest = max(plan.round_specs(), key=lambda spec: (spec.steps, spec.audit.steps))
        audit = replace(whole.audit, shares=pricing.group_size(largest, verifiers))
        plan = replace(plan, whole=replace(whole, audit=audit))
        largest = replace(largest, audit=replace(largest.audit, shares=audit.shares))
        terms = pricing.terms(
            largest, "", 0, recheck=request.recheck, reward=plan_reward(request, whole)
        )
        # If the rounds are fixed, the quote says what is wrong.
        is_fixed = request.rounds or whole.bounds or plan.rounds == most
        if is_fixed or pricing.fault_in_terms(terms, largest) is None:
            return plan
        plan = replace(plan, rounds=min(most, plan.rounds + -(-plan.rounds // 4)))


def _window_steps(steps: int, audit: Audit, longest: int) -> int:
    """Give each window as many checks as the next, or a forger would pick those with fewer."""
    checks = longest * audit.steps // steps
    if audit.mode == AuditMode.SAMPLE and steps > longest and 1 <= checks <= _FEW_CHECKS:
        return -(-checks * steps // audit.steps)
    return even_window(steps, longest)


def require_distinct_copies(whole: Spec, verifiers: int) -> None:
    if whole.copies > verifiers:
        raise UserError(
            f"--audit-copies {whole.copies} needs as many verifiers, and this model has "
            f"{verifiers}. Nothing was spent."
        )
