"""What chaining tasks costs in held-out gain: fresh optimiser moments, and each way to merge.

Real training of SmolLM2-135M on E2E rows, in one process. Every run sees as many rows.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch

from node.jobs.request import USUAL_RATE
from tests.benchmarks.chaining import candidates
from tests.benchmarks.chaining.runs import Runs
from tests.benchmarks.common import finish, say

TRAINERS, ROUNDS = 4, 2
TASK_STEPS = (32, 8)
MERGES = {
    "mean_of_factors": candidates.mean_of_factors,
    "refitted": candidates.refitted,
    "truncated": candidates.truncated,
    "stretched": candidates.stretched(0.5),
}


def measure(runs):
    whole = runs.gain(runs.run(runs.course())[0])
    found = {"one_task_gain": round(whole, 4), "fresh_moments_cost": {}, "merges": {}}
    for steps in TASK_STEPS:
        cut = runs.gain(runs.run(runs.course(runs.bench.spec.steps // steps))[0])
        found["fresh_moments_cost"][steps] = round(1 - cut / whole, 4)
        say(json.dumps(found))
    for name, merge in MERGES.items():
        errors = []

        def noting(layout, start, ends, merge=merge, errors=errors):
            merged = merge(layout, start, ends)
            errors.append(candidates.error_against_mean_update(layout, start, ends, merged))
            return merged

        gain = runs.gain(runs.run(runs.course(ROUNDS, TRAINERS), noting)[0])
        found["merges"][name] = {"gain": round(gain, 4), "error": round(max(errors), 4)}
        say(json.dumps(found))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=128)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    by_rate = {}
    for rate in (USUAL_RATE, TRAINERS * USUAL_RATE):
        with tempfile.TemporaryDirectory() as folder:
            settings = {"steps": options.steps, "batch_size": 2, "learning_rate": rate}
            by_rate[f"{rate:g}"] = measure(Runs(Path(folder), options.seed, **settings))
    worst = max(each["fresh_moments_cost"][TASK_STEPS[0]] for each in by_rate.values())
    finish({"fresh_moments_cost": worst, "steps": options.steps, "by_rate": by_rate})


if __name__ == "__main__":
    main()
