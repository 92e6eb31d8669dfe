"""A process that trains in one configuration, through the worker's own loop and log."""

import os
import platform
import signal
from contextlib import ExitStack
from pathlib import Path

import torch

from node.store.gradient_log import GradientLog
from node.store.row_files import read_training_rows
from node.worker.compute.devices import pick_device
from node.worker.compute.exact.engine import ExactEngine
from node.worker.distributed.leader import Leader
from node.worker.handlers.train import TrainingLoop
from tests.benchmarks.common import finish
from tests.benchmarks.exact.configuration import REFERENCE, received_work
from tests.benchmarks.exact.reference import ReferenceEngine


def main():
    configuration, assignment, rows_file = received_work()
    spec, threads, losses = assignment.spec, configuration.threads, []
    torch.set_num_threads(threads)
    if configuration.backend == REFERENCE:
        engine, backend = ReferenceEngine(assignment.model_folder, spec.recipe), REFERENCE
    else:
        engine = ExactEngine(
            Path(assignment.model_folder), pick_device(configuration.device), threads
        )
        engine.set_recipe(spec.recipe)
        engine.batcher.forced_plan, backend = configuration.plan, engine.kernels.name

    def report(done):
        losses.append(done.loss)
        if len(log) == configuration.killed_at:
            os.kill(os.getpid(), signal.SIGKILL)

    log = GradientLog(Path(assignment.adapter_file).with_name("log"), spec)
    rows = read_training_rows(rows_file, spec, assignment.split_seed)
    with ExitStack() as stack:
        if configuration.processes > 1:
            leader = Leader(configuration.processes, engine.device, threads)
            stack.callback(leader.stop_helpers)
            stack.enter_context(leader.sharing_batches(engine, assignment))
        commitment = TrainingLoop(engine, assignment, rows, log).run(report)
    finish(
        {
            "hash": commitment.adapter_hash.hex(),
            "steps": commitment.steps_done,
            "backend": backend,
            "machine": platform.machine(),
            "losses": losses,
        }
    )


if __name__ == "__main__":
    main()
