"""One run of a worker's training, until its log is on disk and its adapter is written."""

import tempfile
import time

from node.common.config import available_cores
from node.store.gradient_log import GradientLog
from node.worker.dispatch import WorkerDispatcher
from node.worker.handlers.train import TrainingLoop
from node.worker.messages import Packet, Train
from protocol.codec import encode
from tests.benchmarks.train.run import Run

run, began_at = Run(), []


class TimedTraining(TrainingLoop):
    def compute_step(self, step, weights):
        began_at.append(time.perf_counter())
        return super().compute_step(step, weights)


dispatcher = WorkerDispatcher(run.device, available_cores())
dispatcher.training_loop = TimedTraining
with tempfile.TemporaryDirectory(dir=run.folder) as log_folder:
    train_request = Train(run.assignment, str(run.folder / "training"), log_folder)
    dispatcher.handle(Packet("Train", encode(train_request)), lambda _step: None)
    seconds = time.perf_counter() - began_at[1]
    run.finish(GradientLog(run.folder / log_folder, run.spec).load("end"), seconds)
