"""Exact tasks, through the product's own training, opening and checking."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch

from node.worker.compute.exact.base_files import BaseFiles
from node.worker.compute.exact.portable import PortableKernels
from node.worker.handlers.train import TrainingLoop
from node.worker.memory_estimate import MicroBatchPlan
from node.worker.messages import Incentive
from protocol.adapter import initial_weights, write_adapter
from protocol.exact.reference import ReferenceModel
from protocol.exact.step import finish_step
from protocol.fold import Fold
from protocol.hashing import content_hash, digest
from protocol.log_encoding import rounded
from protocol.opening import max_opening_bytes
from protocol.votes import MAX_DISTANCE, Reason, Verdict
from protocol.witness import agree, witness_gap
from tests.adversaries import trainings
from tests.tiny import make_brittle_llama
from tests.workbench import Workbench

SEED = digest("test seed", 1)
SETTINGS = {"precision": "exact", "steps": 5, "batch_size": 4, "learning_rate": 1e-2}
ROW_BY_ROW = MicroBatchPlan(1, recomputes=True)


@pytest.fixture(scope="module")
def bench(llama, examples, tmp_path_factory):
    return Workbench(tmp_path_factory.mktemp("bench"), llama, examples, **SETTINGS)


@pytest.fixture(scope="module")
def engine(bench):
    return bench.engine()


@pytest.fixture(scope="module")
def honest(bench, engine):
    return bench.train(engine)


def other_machine(bench):
    """An engine on the slowest back end, with the plan that needs the least memory."""
    return bench.engine(kernels=PortableKernels(torch.device("cpu")), plan=ROW_BY_ROW)


def start_file_with(bench, layout, tensor_suffix, value):
    """A start adapter in which the first number of one tensor is `value`."""
    weights = initial_weights(layout, 0)
    span = next(span for tensor, span in layout.spans() if tensor.name.endswith(tensor_suffix))
    weights[span.start] = value
    path = bench.folder / "start"
    path.write_bytes(write_adapter(layout, weights))
    return str(path)


def test_training_equals_a_plain_loop_over_the_reference(bench, honest):
    recipe, files = bench.spec.recipe, BaseFiles(bench.model.folder)
    model, layout = ReferenceModel(files.architecture, files.tensor), bench.prepared.layout
    fold, losses = Fold(recipe, 0, initial_weights(layout, recipe.seed)), []
    for rows in map(bench.rows.batch, range(bench.spec.steps)):
        labels = sum(int(row.labelled.sum()) for row in rows)
        weights = rounded(fold.weights, recipe.precision)
        model.set_adapter(layout, weights, recipe.alpha / recipe.rank)
        sums = model.gradient(rows, labels)
        step = finish_step(sums, labels, recipe.clip_norm, files.architecture.vocabulary)
        fold.apply(rounded(step.gradient, recipe.precision))
        losses.append(step.loss)

    assert honest.commitment.adapter_hash == content_hash(write_adapter(layout, fold.weights))
    assert honest.losses == losses


def test_a_run_that_is_resumed_on_another_machine_gives_the_same_adapter(bench, engine, honest):
    class Moved(TrainingLoop):
        def run(self, report):
            super().run(lambda _step: None, should_stop=lambda step, _weights: step == 3)
            self.engine = other_machine(bench)
            return super().run(report)

    resumed = bench.train(engine, Moved)
    assert (resumed.commitment, resumed.losses) == (honest.commitment, honest.losses[3:])


def test_honest_work_gets_one_ballot_from_every_verifier(bench, engine, honest):
    (finding,) = {bench.check(each, honest, SEED) for each in (engine, other_machine(bench))}

    assert (finding.ballot.verdict, finding.ballot.distance) == (Verdict.ACCEPTED, 0)
    assert finding.ballot.loss_after < 0.95 * finding.ballot.loss_before
    assert finding.detail.endswith("all matching bit for bit")
    assert bench.open(honest, SEED).stat().st_size <= max_opening_bytes(bench.spec)


@pytest.mark.parametrize(
    ("cheat", "reason", "detail"),
    [
        (trainings.ChangedToken, Reason.STEP, "gradient at step 1 differs"),
        (trainings.FlippedBit, Reason.STEP, "layers.1.self_attn.v_proj.lora_B.weight"),
        (trainings.SwappedAdapter, Reason.BLOCK, "adapter does not follow"),
        (trainings.FeignedDivergence, Reason.DIVERGENCE, "step 4 does not diverge"),
    ],
)
def test_a_cheat_is_rejected_with_its_reason(cheat, reason, detail, bench, engine):
    finding = bench.check(engine, bench.train(engine, cheat), SEED)

    assert (finding.ballot.verdict, finding.ballot.reason) == (Verdict.FORGED, reason)
    assert finding.ballot.distance == MAX_DISTANCE
    assert detail in finding.detail


def test_a_witness_is_tied_to_its_seed_and_to_the_backward_pass(bench, engine, honest, monkeypatch):
    first = bench.check(engine, honest, SEED).ballot
    on_appeal = bench.check(engine, honest, SEED, appeal_seed=digest("test seed", 2)).ballot
    monkeypatch.setattr("node.worker.compute.exact.model.row_witness", lambda _: bytes(32))
    lazy = bench.check(engine, honest, SEED).ballot

    assert on_appeal.witness == first.witness
    assert witness_gap(on_appeal.appeal_witness, first.witness) > 2400
    assert lazy.verdict == Verdict.ACCEPTED
    assert not agree(lazy, first, half_precision=False)


def test_one_row_dropped_from_64_is_caught(llama, examples, tmp_path):
    bench = Workbench(tmp_path, llama, examples, **SETTINGS | {"steps": 1, "batch_size": 64})
    engine = bench.engine()
    finding = bench.check(engine, bench.train(engine, trainings.ShortBatches), SEED)

    assert (finding.ballot.verdict, finding.ballot.reason) == (Verdict.FORGED, Reason.STEP)


def test_minus_zero_in_place_of_zero_is_caught(bench, engine):
    class MinusZero(TrainingLoop):
        def compute_step(self, step, weights):
            result = super().compute_step(step, weights)
            gradient = np.where(result.gradient == 0, np.float32(-0.0), result.gradient)
            return dataclasses.replace(result, gradient=gradient)

    finding = bench.check(engine, bench.train(engine, MinusZero), SEED)
    assert finding.detail.endswith(f"first in {engine.layout.tensors[0].name}")


def test_a_diverging_job_ends_at_one_step_everywhere_and_may_not_go_on(examples, tmp_path):
    model = make_brittle_llama(tmp_path / "model")
    bench = Workbench(tmp_path, model, examples, **SETTINGS | {"steps": 3, "learning_rate": 1.0})
    engine, other = bench.engine(), other_machine(bench)
    result = bench.train(engine)

    assert result.commitment.steps_done == 1
    assert bench.train(other).commitment == result.commitment
    assert bench.check(other, result, SEED).ballot.verdict == Verdict.ACCEPTED

    finding = bench.check(engine, bench.train(engine, trainings.IgnoredDivergence), SEED)
    assert (finding.ballot.verdict, finding.ballot.reason) == (Verdict.FORGED, Reason.DIVERGENCE)
    assert finding.detail.startswith("step 2 diverges")


@pytest.mark.parametrize(
    ("alpha", "tensor", "value", "steps_done"),
    [
        (32, "lora_A.weight", 1e30, 0),
        (32, "lora_A.weight", np.finfo(np.float32).max, 0),
        (1e-36, "lora_B.weight", np.finfo(np.float32).max, 2),  # It rounds to infinity.
    ],
)
def test_an_overflowing_job_ends_alike_everywhere_and_convicts_nobody(
    alpha, tensor, value, steps_done, llama, examples, tmp_path
):
    settings = SETTINGS | {"steps": 2, "batch_size": 2, "alpha": alpha}
    bench = Workbench(tmp_path, llama, examples, **settings)
    engines = bench.engine(), other_machine(bench)
    start = start_file_with(bench, engines[0].layout, tensor, value)
    results = [bench.train(each, start_file=start) for each in engines]
    (finding,) = {bench.check(each, results[0], SEED) for each in engines}

    assert results[0].commitment == results[1].commitment
    assert results[0].commitment.steps_done == steps_done
    assert finding.ballot.verdict == Verdict.ACCEPTED


def test_an_open_recipe_chooses_its_rate_and_steps_and_passes(llama, examples, tmp_path):
    bounds = {"min_steps": 6, "min_learning_rate": 1e-5, "max_learning_rate": 1e-2}
    bench = Workbench(tmp_path, llama, examples, precision="exact", steps=20, **bounds)
    engine = bench.engine()
    incentive = Incentive(step_wei=100, bonus_wei=10_000, min_gain_ppm=0, target_gain_ppm=20_000)
    result = bench.choose(engine, incentive)
    resumed = bench.choose(engine, incentive, folder=Path(result.assignment.adapter_file).parent)

    assert (result.commitment.chosen_rate_nano, result.commitment.chosen_steps) == (10**7, 6)
    assert resumed.commitment == result.commitment
    assert bench.check(engine, result, SEED).ballot.verdict == Verdict.ACCEPTED
