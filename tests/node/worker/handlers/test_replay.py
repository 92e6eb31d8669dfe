import pytest
from msgspec.structs import replace

from node.worker.handlers.replay import replay_task
from node.worker.handlers.train import TrainingLoop
from node.worker.messages import Mismatch, Replay, Replayed
from protocol.task import Precision
from tests.adversaries import trainings
from tests.tiny import make_brittle_llama
from tests.workbench import Workbench

SETTINGS = {"steps": 5, "batch_size": 2, "rank": 2, "precision": Precision.EXACT}


@pytest.fixture(scope="module")
def bench(llama, examples, tmp_path_factory):
    return Workbench(tmp_path_factory.mktemp("bench"), llama, examples, **SETTINGS)


def replay(bench, training, folder, *, with_roots=True):
    """Return the outcome, and how many steps the replay reported."""
    engine, steps = bench.engine(), []
    result = bench.train(engine, training)
    roots = bench.folder / "roots"
    roots.write_bytes(b"".join(result.log.roots()))
    assignment = replace(result.assignment, adapter_file=str(folder / "adapter"))
    rows = str(bench.folder / "training")
    request = Replay(assignment, rows, result.commitment, str(roots) if with_roots else None)
    return replay_task(engine, request, steps.append), len(steps)


@pytest.mark.parametrize("with_roots", [True, False])
def test_honest_work_matches_and_no_log_is_written(with_roots, bench, tmp_path):
    assert replay(bench, TrainingLoop, tmp_path, with_roots=with_roots) == (Replayed(5, None), 5)
    assert [path.name for path in tmp_path.iterdir()] == ["adapter"]


@pytest.mark.parametrize(
    ("training", "with_roots", "expected", "steps_reported"),
    [
        (trainings.ChangedToken, True, Replayed(0, Mismatch.STEP), 0),
        (trainings.ForgedLastStep, True, Replayed(4, Mismatch.STEP), 4),
        (trainings.ForgedLastStep, False, Replayed(0, Mismatch.LOG), 5),
        (trainings.FeignedDivergence, False, Replayed(3, Mismatch.STOPPED_EARLY), 3),
        (trainings.SwappedAdapter, False, Replayed(5, Mismatch.ADAPTER), 5),
    ],
)
def test_it_stops_at_the_first_difference(
    training, with_roots, expected, steps_reported, bench, tmp_path
):
    assert replay(bench, training, tmp_path, with_roots=with_roots) == (expected, steps_reported)


def test_a_trainer_that_goes_on_with_a_step_that_diverges_is_named(examples, tmp_path):
    bench = Workbench(
        tmp_path, make_brittle_llama(tmp_path / "model"), examples, learning_rate=1.0, **SETTINGS
    )
    honest, _ = replay(bench, TrainingLoop, tmp_path)
    found, _ = replay(bench, trainings.IgnoredDivergence, tmp_path)

    assert honest == Replayed(1, None)
    assert found == Replayed(1, Mismatch.PASSED_DIVERGENCE)
