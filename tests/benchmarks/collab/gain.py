"""Four trainers against one, on as many rows. Real training of SmolLM2-135M, task after task."""

import json
import tempfile
from pathlib import Path

from node.jobs.request import JobRequest
from tests.benchmarks.common import say

TRAINERS, STEPS, BATCH_SIZE = 4, 256, 2
ONE_RATE, SHARED_RATE = (JobRequest("", "", trainers=count).peak_rate for count in (1, TRAINERS))


def train(seed, rate, trainers, rounds=None):
    """With no `rounds`, the product's default."""
    import torch

    from node.jobs.plan import plan_job
    from tests.benchmarks.chaining.candidates import mean_of_factors
    from tests.benchmarks.chaining.runs import Runs

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        runs = Runs(Path(folder), seed, steps=STEPS, batch_size=BATCH_SIZE, learning_rate=rate)
        request = JobRequest("", "", trainers=trainers, rounds=rounds)
        course = plan_job(request, runs.course(trainers=trainers).whole)
        found = {"trainers": trainers, "rounds": course.rounds, "rate": rate}

        def merge(layout, start, ends):
            if len(ends) > 1 and course.rounds == 1:  # What merging adds to a single shard.
                found["gain_of_each_shard"] = [round(runs.gain(end), 4) for end in ends]
            return mean_of_factors(layout, start, ends)

        weights, seconds = runs.run(course, merge)
        found |= {"gain": round(runs.gain(weights), 4), "training_s": round(seconds, 1)}
    say(json.dumps(found))
    return found


def begin(pool, seed):
    """One trainer is tried at its own default rate and at the four's, and the better one counts."""
    shared = ((SHARED_RATE, TRAINERS), (SHARED_RATE, TRAINERS, 1))
    alone = ((ONE_RATE, 1), (SHARED_RATE, 1))
    running = [pool.submit(train, seed, *each) for each in (*shared, *alone)]

    def results():
        by_default, in_one_round, *alone = runs = [each.result() for each in running]
        best = max(alone, key=lambda run: run["gain"])
        return {
            "gain_ratio": round(by_default["gain"] / best["gain"], 3),
            "gain_ratio_one_round": round(in_one_round["gain"] / best["gain"], 3),
            "training_time_saved": round(1 - by_default["training_s"] / best["training_s"], 3),
            "gain_runs": runs,
        }

    return results
