"""What every benchmark shares: its data folder, its progress, its intervals and its last line."""

import json
import math
import os
import re
import sys
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M"
GSM8K = "gsm8k_train_first3000.jsonl"


def data_file(name):
    path = Path(os.environ.get("DATA", "")) / name
    if not path.is_file():
        sys.exit(
            f"{name} was not found. Pass DATA=folder; docs/measurements.md says where to get it."
        )
    return path


def add_size_options(parser, precisions):
    """Add the options that choose how much of a long benchmark of the audit is run."""
    parser.add_argument("--precision", nargs="+", choices=precisions, default=precisions)
    parser.add_argument(
        "--all-samples", action="store_true", help="do not trim the float32 and bfloat16 runs"
    )


def say(text):
    print(text, file=sys.stderr, flush=True)


def peak_rss_mb():
    """Not `ru_maxrss`, which starts from the parent's."""
    kilobytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return round(int(kilobytes) * 1024 / 1e6, 1)


def wilson_interval(hits, trials):
    """The 95% interval for a rate."""
    z, rate = 1.96, hits / trials
    centre = rate + z**2 / (2 * trials)
    spread = z * math.sqrt(rate * (1 - rate) / trials + z**2 / (4 * trials**2))
    return [round((centre + side * spread) / (1 + z**2 / trials), 4) for side in (-1, 1)]


def finish(results):
    print(json.dumps(results))
