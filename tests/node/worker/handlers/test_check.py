import dataclasses
import io
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from node.common.files import frame, read_frame
from node.store.row_files import read_training_rows
from node.worker.handlers import float_audit
from node.worker.handlers.train import TrainingLoop
from protocol import tolerance
from protocol.adapter import write_adapter
from protocol.errors import PeerError
from protocol.hashing import content_hash, digest
from protocol.opening import BlockOpening, OpeningHeader, StepOpening, max_opening_bytes
from protocol.task import AuditMode, Precision
from protocol.votes import BOUND, Reason, Verdict
from protocol.witness import agree, witness_gap
from tests.adversaries import trainings
from tests.tiny import make_brittle_llama
from tests.workbench import Workbench

SEED = digest("test seed", 1)
SETTINGS = {"steps": 10, "learning_rate": 1e-2}


@pytest.fixture(scope="module")
def bench(llama, examples, tmp_path_factory):
    return Workbench(tmp_path_factory.mktemp("bench"), llama, examples, **SETTINGS)


@pytest.fixture(scope="module")
def engine(bench):
    return bench.engine()


@pytest.fixture(scope="module")
def honest(bench, engine):
    return bench.train(engine)


@pytest.mark.parametrize("precision", list(tolerance.TOLERANCES))
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_honest_work_passes_on_other_kernels_and_the_witnesses_agree(
    family, precision, request, examples, tmp_path
):
    model = request.getfixturevalue(family)
    bench = Workbench(tmp_path, model, examples, precision=precision, **SETTINGS)
    trainer, other = bench.engine(), bench.engine("eager")
    other.batcher.max_pass_tokens = 1
    result = bench.train(trainer)

    ballots = [bench.check(each, result, SEED).ballot for each in (trainer, other)]

    assert [ballot.verdict for ballot in ballots] == [Verdict.ACCEPTED] * 2
    assert ballots[0].loss_after < 0.9 * ballots[0].loss_before
    assert agree(*ballots, half_precision=precision == Precision.BFLOAT16)
    assert bench.open(result, SEED).stat().st_size <= max_opening_bytes(bench.spec)


def test_a_witness_is_tied_to_its_seeds(bench, engine, honest):
    first = bench.check(engine, honest, SEED).ballot
    on_appeal = bench.check(engine, honest, SEED, appeal_seed=digest("test seed", 2)).ballot

    assert on_appeal.witness == first.witness
    assert witness_gap(on_appeal.appeal_witness, first.witness) > 2400


@pytest.mark.parametrize(
    ("cheat", "verdict", "reason", "detail"),
    [
        (trainings.TruncatedAdapter, Verdict.MALFORMED, Reason.FORM, "not a safetensors file"),
        (trainings.SwappedAdapter, Verdict.FORGED, Reason.BLOCK, "adapter does not follow"),
        (trainings.SwappedMidway, Verdict.FORGED, Reason.BLOCK, "weights at step 6 do not follow"),
        (trainings.ReusedGradients, Verdict.FORGED, Reason.STEP, "times the bound away"),
        (trainings.ShortBatches, Verdict.FORGED, Reason.STEP, "gradient at step 1 is"),
        (trainings.FeignedDivergence, Verdict.FORGED, Reason.DIVERGENCE, "step 4 does not diverge"),
    ],
)
def test_a_cheat_is_rejected_with_its_reason(cheat, verdict, reason, detail, bench, engine):
    finding = bench.check(engine, bench.train(engine, cheat), SEED)

    assert (finding.ballot.verdict, finding.ballot.reason) == (verdict, reason)
    assert finding.ballot.distance > 2 * BOUND
    assert detail in finding.detail


def test_an_unclipped_gradient_is_caught_at_a_step_that_is_not_sampled(bench, engine):
    class Unclipped(TrainingLoop):
        def compute_step(self, step, weights):
            result = super().compute_step(step, weights)
            return dataclasses.replace(result, gradient=result.gradient * (100 if step == 9 else 1))

    finding = bench.check(engine, bench.train(engine, Unclipped), SEED)
    assert finding.detail == "the gradient at step 10 is not clipped"


def _frames(bench, path):
    file = io.BytesIO(path.read_bytes())
    kinds = [OpeningHeader] + [BlockOpening] * bench.spec.steps + [StepOpening] * 3
    return [read_frame(file, kind, 2**30) for kind in kinds]


def _flipped(data):
    return bytes([data[0] ^ 1]) + data[1:]


@pytest.mark.parametrize(
    ("position", "field"),
    [
        (0, "step_roots"),
        (0, "groups"),
        (4, "weight_hashes"),
        (4, "entry"),
        (4, "proof"),
        (-1, "weights"),
        (-1, "entry"),
    ],
)
@pytest.mark.parametrize("damage", [_flipped, lambda data: data[:-4]])
def test_a_trainer_cannot_trick_a_verifier_into_calling_honest_work_forged(
    position, field, damage, bench, engine, honest, tmp_path
):
    frames = _frames(bench, bench.open(honest, SEED))
    frames[position] = replace(
        frames[position], **{field: damage(getattr(frames[position], field))}
    )
    (tmp_path / "opening").write_bytes(b"".join(map(frame, frames)))

    with pytest.raises(PeerError):
        bench.check(engine, honest, SEED, opening=tmp_path / "opening")


def test_another_steps_rows_or_a_short_opening_count_as_withheld(bench, engine, honest, tmp_path):
    frames = _frames(bench, bench.open(honest, SEED))
    for damaged in (frames[:-1], [*frames[:-1], replace(frames[-1], rows=frames[-2].rows)]):
        (tmp_path / "opening").write_bytes(b"".join(map(frame, damaged)))
        with pytest.raises(PeerError):
            bench.check(engine, honest, SEED, opening=tmp_path / "opening")


def test_the_slow_path_clears_honest_noise_that_fails_the_fuzzy_match_and_still_convicts(
    bench, engine, honest, monkeypatch
):
    strict = dataclasses.replace(tolerance.TOLERANCES[Precision.FLOAT32], distance=2e-7)
    monkeypatch.setitem(tolerance.TOLERANCES, Precision.FLOAT32, strict)
    verifier = bench.engine("eager")
    verifier.batcher.max_pass_tokens = 1
    (weights,) = honest.log.weights_before([5])

    def check_of(gradient):
        recipe, rows = bench.spec.recipe, bench.rows.batch(5)
        return float_audit.check_step(verifier, recipe, weights, gradient, rows)

    cleared, convicted = check_of(honest.log.gradient(5)), check_of(honest.log.gradient(5) * 1.001)
    assert cleared.took_slow_path and cleared.share < 1
    assert convicted.took_slow_path and convicted.share > 1


def test_a_full_audit_finds_one_forged_step_in_the_group_that_holds_it(llama, examples, tmp_path):
    class OneForgedStep(TrainingLoop):
        def compute_step(self, step, weights):
            return super().compute_step(step - (step == 7), weights)

    bench = Workbench(tmp_path, llama, examples, groups=3, audit=AuditMode.FULL, **SETTINGS)
    engine = bench.engine()
    result = bench.train(engine, OneForgedStep)

    verdicts = [bench.check(engine, result, SEED, group).ballot.verdict for group in range(3)]
    assert verdicts == [Verdict.ACCEPTED, Verdict.ACCEPTED, Verdict.FORGED]


def test_without_an_audit_only_form_and_quality_are_checked(llama, examples, tmp_path):
    bench = Workbench(tmp_path, llama, examples, audit=AuditMode.NONE, **SETTINGS)
    engine = bench.engine()
    ballot = bench.check(engine, bench.train(engine, trainings.SwappedAdapter), SEED).ballot

    assert (ballot.verdict, ballot.witness) == (Verdict.ACCEPTED, 0)
    assert ballot.gain_ppm > 100_000


def test_held_out_rows_that_are_not_the_committed_ones_count_as_withheld(llama, examples, tmp_path):
    bench = Workbench(tmp_path, llama, examples, **SETTINGS)
    bench.held_out_file = tmp_path / "training"
    engine = bench.engine()
    ballot = bench.check(engine, bench.train(engine), SEED).ballot

    assert (ballot.verdict, ballot.loss_before) == (Verdict.ACCEPTED, 0)


def test_a_run_that_really_diverges_is_accepted_for_the_steps_before(examples, tmp_path):
    model = make_brittle_llama(tmp_path / "model")
    bench = Workbench(tmp_path, model, examples, steps=8, learning_rate=1.0)
    engine = bench.engine()
    result = bench.train(engine)

    assert result.commitment.steps_done == 1
    assert bench.check(bench.engine("eager"), result, SEED).ballot.verdict == Verdict.ACCEPTED


def test_a_start_that_overflows_only_once_rounded_convicts_no_trainer(llama, examples, tmp_path):
    bench = Workbench(tmp_path, llama, examples, steps=3, alpha=1e-36)
    engine, start = bench.engine(), tmp_path / "start"
    weights = np.zeros(engine.layout.size, np.float32)
    weights[-1] = np.finfo(np.float32).max
    start.write_bytes(write_adapter(engine.layout, weights))
    result = bench.train(engine, start_file=str(start))

    assert result.commitment.steps_done == 0
    assert bench.check(engine, result, SEED).ballot.verdict == Verdict.ACCEPTED


def test_training_resumes_from_a_torn_log_to_the_same_bits(bench, engine, honest):
    class Interrupted(TrainingLoop):
        def run(self, report):
            whole = super().run(report)
            steps = self.log._file
            steps.write_bytes(steps.read_bytes()[: steps.stat().st_size * 45 // 100])
            resumed = []
            assert super().run(resumed.append) == whole
            assert [step.steps_done for step in resumed] == [5, 6, 7, 8, 9, 10]
            return whole

    assert bench.train(engine, Interrupted).commitment == honest.commitment


def test_a_task_can_continue_from_another_tasks_adapter(llama, examples, tmp_path):
    bench = Workbench(tmp_path, llama, examples, **SETTINGS)
    engine, whole = bench.engine(), bench.spec
    bench.spec = replace(whole, steps=5)
    start = Path(bench.train(engine).assignment.adapter_file)
    bench.spec = replace(
        whole, steps=5, first_step=5, start_adapter=content_hash(start.read_bytes())
    )
    bench.rows = read_training_rows(tmp_path / "training", bench.spec, bench.split_seed)

    continued = bench.train(engine, start_file=str(start))
    restarted = bench.train(engine)
    restarted.log.save("start", continued.log.load("start"))  # So it opens the blocks asked for.
    restarted = dataclasses.replace(
        restarted, assignment=replace(restarted.assignment, start_file=str(start))
    )

    assert np.mean(continued.losses) < np.mean(restarted.losses)
    assert bench.check(engine, continued, SEED).ballot.verdict == Verdict.ACCEPTED
    assert bench.check(engine, restarted, SEED).ballot.verdict == Verdict.FORGED


def test_without_an_audit_another_tasks_adapter_is_out_of_reach(llama, examples, tmp_path):
    ours, theirs = (
        Workbench(
            tmp_path / str(seed), llama, examples, audit=AuditMode.NONE, seed=seed, **SETTINGS
        )
        for seed in (1, 2)
    )
    engine = ours.engine()
    result, replayed = ours.train(engine), theirs.train(engine).assignment.adapter_file
    Path(result.assignment.adapter_file).write_bytes(Path(replayed).read_bytes())

    finding = ours.check(engine, result, SEED)
    assert (finding.ballot.verdict, "cannot reach" in finding.detail) == (Verdict.MALFORMED, True)
