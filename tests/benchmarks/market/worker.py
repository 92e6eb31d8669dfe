"""A worker that waits for one of the machine's few turns, and delivers junk when it is to."""

import itertools
import os
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from node.worker.serve import serve
from tests.benchmarks.market.faults import fault_in

WORKERS_AT_ONCE = 4


@contextmanager
def turn():
    for number in itertools.cycle(range(WORKERS_AT_ONCE)):
        lock = FileLock(Path(os.environ["MARKET_FOLDER"]) / f"turn-{number}")
        with suppress(Timeout):
            lock.acquire(timeout=0)
            break
        time.sleep(0.1)
    try:
        yield
    finally:
        lock.release()


def make_dispatcher(device, threads):
    with turn():
        from node.worker.dispatch import WorkerDispatcher
        from tests.adversaries import trainings

    junk = [trainings.TruncatedAdapter, trainings.SwappedAdapter, trainings.ReusedGradients]

    class SharedDispatcher(WorkerDispatcher):
        def handle(self, packet, report):
            with turn():
                return super().handle(packet, report)

        def training_loop(self, engine, assignment, rows, log):
            folder = Path(assignment.adapter_file).parent
            task_id = bytes.fromhex(folder.name)
            is_junk = fault_in(folder.parents[1], task_id) == "junk"
            kind = junk[task_id[0] % len(junk)] if is_junk else trainings.TrainingLoop
            return kind(engine, assignment, rows, log)

    return SharedDispatcher(device, threads)


if __name__ == "__main__":
    serve(make_dispatcher)
