"""Four trainers against one, on as many rows. Real training of SmolLM2-135M, task after task."""

import json
import tempfile
from pathlib import Path

from node.jobs.request import JobRequest
from tests.benchmarks.common import say

TRAINERS, ROUNDS, STEPS, BATCH_SIZE = 4, 4, 256, 2
ONE_RATE, SHARED_RATE = (JobRequest("", "", trainers=count).peak_rate for count in (1, TRAINERS))


def train(rate, trainers):
    import torch

    from tests.benchmarks.chaining.candidates import mean_of_factors
    from tests.benchmarks.chaining.runs import Runs

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        runs = Runs(Path(folder), 1, steps=STEPS, batch_size=BATCH_SIZE, learning_rate=rate)
        course = runs.course(ROUNDS, trainers) if trainers > 1 else runs.course()
        weights, seconds = runs.run(course, mean_of_factors)
        found = {"trainers": trainers, "rate": rate, "gain": round(runs.gain(weights), 4)}
    say(json.dumps(found))
    return found | {"training_s": round(seconds, 1)}


def begin(pool):
    """One trainer is tried at its own default rate and at the four's, and the better one counts."""
    asked = ((SHARED_RATE, TRAINERS), (ONE_RATE, 1), (SHARED_RATE, 1))
    running = [pool.submit(train, *each) for each in asked]

    def results():
        shared, *alone = (each.result() for each in running)
        best = max(alone, key=lambda run: run["gain"])
        return {
            "gain_ratio": round(shared["gain"] / best["gain"], 3),
            "training_time_saved": round(1 - shared["training_s"] / best["training_s"], 3),
            "gain_runs": [shared, *alone],
        }

    return results
