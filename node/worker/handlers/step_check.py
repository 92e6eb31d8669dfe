"""Version 2's check of one step, and of the witness that a seat stated for it."""

import math
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from node.store.evidence_files import read_step
from node.worker.compute.engine import Engine
from node.worker.compute.float_engine import FloatEngine
from node.worker.handlers import float_audit
from node.worker.handlers.adapters import start_weights
from node.worker.handlers.log_checks import committed_adapter, read_summary
from node.worker.handlers.step_audit import false_divergence
from node.worker.messages import Checked, CheckStep
from protocol.adapter import Vector
from protocol.grid import Grid
from protocol.log_encoding import from_entry, rounded, to_entry
from protocol.opening import ForgeryError, require_reachable
from protocol.rows import Row, Split
from protocol.task import Precision
from protocol.v2.claims import CLEAR
from protocol.v2.evidence import StepEvidence, committed_batch
from protocol.v2.log import LogSummary, exact_witness, witness_hash
from protocol.v2.pay import witness_tolerance
from protocol.witness import project_rows, step_weight, step_witness, witness_gap

# A stated witness is held to this many times the gap between honest machines, or between probes.
_WITNESS_FACTOR, _NOISE_FACTOR = 1.5, 4
_WITNESS_PROBES = 4


def check_step(engine: Engine, request: CheckStep) -> Checked:
    """Raises `PeerError` if the evidence is not what was committed."""
    assignment, summary, step = request.assignment, read_summary(request.summary_file), request.step
    spec, evidence = assignment.spec, read_step(Path(request.evidence_file))
    split = Split(spec, summary.groups, assignment.split_seed)
    rows = committed_batch(spec, summary, split, step, evidence)
    try:
        if any(map(engine.cannot_run, rows)):
            raise ForgeryError(f"step {step + 1} has a row that the model cannot run")
        if step == len(summary.step_roots):
            return _check_divergence(engine, request, rows)
        if isinstance(engine, FloatEngine):
            return _check_in_floats(engine, request, evidence, rows)
        return _check_exactly(engine, request, summary, evidence, rows)
    except ForgeryError as error:
        return Checked(math.inf, str(error))


def _check_exactly(
    engine: Engine,
    request: CheckStep,
    summary: LogSummary,
    evidence: StepEvidence,
    rows: Sequence[Row],
) -> Checked:
    spec, step = request.assignment.spec, request.step
    weights = from_entry(evidence.weights, Precision.EXACT)
    start = start_weights(engine.layout, request.assignment)
    require_reachable(spec, step, weights, np.zeros(1, np.float32), start)
    ours = engine.step(weights, rows)
    entry = to_entry(ours.gradient, Precision.EXACT)
    witness, fault = exact_witness(ours.gradient), ""
    if ours.diverges:
        fault = f"step {step + 1} diverges, so the training should have ended before it"
    elif b"".join(Grid(spec).hash_blocks(entry)) != evidence.gradient:
        fault = f"the gradient at step {step + 1} differs from the recomputed one"
    elif witness_hash(witness) != summary.witness_hashes[step]:
        fault = f"the witness of step {step + 1} is not its gradient's"
    return Checked(
        distance=math.inf if fault else 0.0,
        fault=fault,
        witness=witness,
        jury_witness=exact_witness(ours.gradient, request.jury_seed) if request.jury_seed else 0,
        stated_distance=0.0 if request.stated_witness in (None, witness) else math.inf,
    )


def _check_in_floats(
    engine: FloatEngine, request: CheckStep, evidence: StepEvidence, rows: Sequence[Row]
) -> Checked:
    spec, step, stated = request.assignment.spec, request.step, request.stated_witness
    recipe = spec.recipe
    weights, logged = (
        from_entry(x, recipe.precision) for x in (evidence.weights, evidence.gradient)
    )
    require_reachable(spec, step, weights, logged, start_weights(engine.layout, request.assignment))
    found = float_audit.check_step(engine, recipe, weights, logged, rows)
    witness = step_witness(project_rows(b"", rows, found.input_gradients))

    jury_witness, stated_distance = 0, 0.0
    if request.jury_seed or stated is not None:
        weight = step_weight(engine.model.adapter_strength(weights))
        sums = project_rows(request.jury_seed or b"", rows, found.input_gradients)
        jury_witness = step_witness(sums, weight)
        # Once an adapter outgrows the model, honest backward passes stop agreeing.
        if stated is not None and weight == 1:
            stated_distance = _witness_distance(engine, request, weights, rows, witness, stated)
    fault = f"the gradient at step {step + 1} is {found.share:,.1f} times the bound away"
    return Checked(found.share, fault, witness, jury_witness, stated_distance)


def _witness_distance(
    engine: FloatEngine,
    request: CheckStep,
    weights: Vector,
    rows: Sequence[Row],
    ours: int,
    stated: int,
) -> float:
    """Judge a stated witness, allowing for how far rounding moves this very step's."""
    spec, gap = request.assignment.spec, witness_gap(ours, stated)
    bound = _WITNESS_FACTOR * witness_tolerance(spec)
    for probe in islice(
        float_audit.probes(engine, spec.recipe, weights, rows),
        _WITNESS_PROBES * (gap > bound / CLEAR),
    ):
        bound = max(bound, _NOISE_FACTOR * witness_gap(ours, probe.witness))
    return gap / bound


def _check_divergence(engine: Engine, request: CheckStep, rows: Sequence[Row]) -> Checked:
    recipe = request.assignment.spec.recipe
    weights = rounded(committed_adapter(engine, request.assignment), recipe.precision)
    if isinstance(engine, FloatEngine):
        distance = float_audit.check_divergence(engine, recipe, weights, rows)
    else:
        distance = 0.0 if engine.step(weights, rows).diverges else math.inf
    return Checked(distance, false_divergence(request.step, distance).fault)
