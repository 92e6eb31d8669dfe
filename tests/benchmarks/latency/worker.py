"""A worker that notes when it trains and checks. Starting and loading are not noted."""

import json
import os
import time
from pathlib import Path

from node.worker.serve import serve

_CHECKS = "check_form", "check_work", "check_delivery", "check_blocks", "check_step", "measure_rows"


def noted(kind, work):
    def run(*arguments):
        started = time.time()
        try:
            return work(*arguments)
        finally:
            with Path(os.environ["LATENCY_NOTES"]).open("a") as notes:
                notes.write(json.dumps([kind, os.getpid(), started, time.time()]) + "\n")

    return run


def make_dispatcher(device, threads):
    from node.worker import dispatch

    dispatch.WorkerDispatcher._train = noted("training", dispatch.WorkerDispatcher._train)
    for name in _CHECKS:
        setattr(dispatch, name, noted("checking", getattr(dispatch, name)))
    return dispatch.WorkerDispatcher(device, threads)


if __name__ == "__main__":
    serve(make_dispatcher)
