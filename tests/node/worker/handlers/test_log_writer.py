import threading

import pytest

from node.store.gradient_log import GradientLog
from node.worker.handlers.train import TrainingLoop
from tests.workbench import Workbench


def test_a_step_is_stored_while_the_next_is_computed_and_reported_only_then(
    llama, examples, tmp_path
):
    bench = Workbench(tmp_path, llama, examples, steps=3)
    second_step_began, stored_when_reported = threading.Event(), []

    class SlowLog(GradientLog):
        def append(self, weights, entry, witness):
            assert second_step_began.wait(60)
            super().append(weights, entry, witness)

    class WatchedTraining(TrainingLoop):
        def compute_step(self, step, weights):
            if step == 1:
                second_step_began.set()
            return super().compute_step(step, weights)

    log = SlowLog(tmp_path / "log", bench.spec)
    training = WatchedTraining(bench.engine(), bench.assignment(tmp_path / "out"), bench.rows, log)
    commitment = training.run(lambda _step: stored_when_reported.append(len(log)))

    assert stored_when_reported == [1, 2, 3]
    assert commitment == bench.train(bench.engine()).commitment


@pytest.mark.parametrize("failing_step", [1, 2])
def test_a_step_that_cannot_be_stored_stops_the_training(failing_step, llama, examples, tmp_path):
    bench = Workbench(tmp_path, llama, examples, steps=3)
    appends = iter(range(3))

    class FillingLog(GradientLog):
        def append(self, weights, entry, witness):
            if next(appends) == failing_step:
                raise OSError("No space left on device")
            super().append(weights, entry, witness)

    log = FillingLog(tmp_path / "log", bench.spec)
    training = TrainingLoop(bench.engine(), bench.assignment(tmp_path / "out"), bench.rows, log)
    with pytest.raises(OSError, match="No space"):
        training.run(lambda _step: None)

    assert len(log) == failing_step
    assert not (tmp_path / "out").exists()
