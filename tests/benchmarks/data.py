"""How long `peertune check` takes, and in how much memory, as a file grows.

The rows are GSM8K's with each digit drawn afresh, so hardly any row or sum comes twice.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from tests.benchmarks.common import data_file, finish, say

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NUMBER = re.compile(r"[0-9]+")


def write_rows(path, count):
    lines = data_file("gsm8k_train_first3000.jsonl").read_text().splitlines()
    chance = random.Random(0)

    def redraw(match):
        return str(chance.randrange(10 ** (len(match[0]) - 1), 10 ** len(match[0])))

    with path.open("w") as file:
        for row in islice(cycle(map(json.loads, lines)), count):
            file.write(json.dumps({key: _NUMBER.sub(redraw, text) for key, text in row.items()}))
            file.write("\n")


def measure(folder, count, model):
    path = folder / "rows.jsonl"
    write_rows(path, count)
    command = ["-m", "node", "check", path, "--model", model, "--home", folder / "home", "--json"]
    started = time.monotonic()
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    wall_s = time.monotonic() - started
    if status or (found := json.loads(output))["rows"] != count:
        sys.exit(f"The check failed, or lost rows: {output[:500]}")
    return {
        "rows": count,
        "file_mb": round(path.stat().st_size / 1e6),
        "tokens": found["tokens"],
        "wall_s": round(wall_s, 1),
        "cpu_s": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_mb": round(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        for count in options.rows:
            runs.append(measure(Path(folder), count, options.model))
            say(json.dumps(runs[-1]))
    growth = {key: round(runs[-1][key] / runs[0][key], 2) for key in runs[0] if runs[0][key]}
    finish({"model": options.model, "cores": os.cpu_count(), "runs": runs, "growth": growth})


if __name__ == "__main__":
    main()
