"""Exact training: one adapter everywhere, and its accuracy, speed and audit.

Only the part "speed" needs a machine that is otherwise idle.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
import transformers

from node.common.config import available_cores
from tests.benchmarks.common import data_file, finish, say
from tests.benchmarks.exact import accuracy, agreement, gain, small_cheats, speed
from tests.benchmarks.exact.tasks import TEST_ROWS, TRAINING_ROWS

PARTS = {
    "speed": speed.measure,
    "agreement": agreement.measure_tiny,
    "agreement-smollm2": agreement.measure_smol,
    "gradient": accuracy.measure_smol,
    "gradient-7b": accuracy.measure_wide,
    "gain": gain.measure,
    "cheats": small_cheats.measure,
}
SIZES = {
    "--timed-steps": (3, "speed: in each run"),
    "--turns": (2, "speed: the runs of each contender"),
    "--steps": (200, "agreement"),
    "--smol-steps": (5, "agreement-smollm2"),
    "--trained-steps": (10, "gradient: for the trained adapter"),
    "--wide-layers": (3, "gradient-7b"),
    "--seeds": (3, "gain"),
    "--gain-steps": (12, "gain"),
    "--test-rows": (16, "gain"),
    "--tiny-trials": (20, "cheats"),
    "--smol-trials": (1, "cheats"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="speed")
    parser.add_argument(
        "--with-bfloat16", action="store_true", help="gradient: slow without its instructions"
    )
    for flag, (default, part) in SIZES.items():
        parser.add_argument(flag, type=int, default=default, help=f"{part} (default: {default})")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    for name in (TRAINING_ROWS, TEST_ROWS, "e2e_devset.csv"):
        data_file(name)  # A missing file should stop the run before it has taken any time.
    torch.set_num_threads(available_cores())
    transformers.logging.disable_progress_bar()

    results, seconds = {}, {}
    for name in options.parts:
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            found = PARTS[name](Path(folder), options)
        seconds[name] = round(time.monotonic() - started)
        say(f"{name}, in {seconds[name]} s: {json.dumps(found)}")
        results |= found
    finish(results | {"seconds": seconds})


if __name__ == "__main__":
    main()
