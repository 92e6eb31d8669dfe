"""Collaborative jobs: a backdoor with and without the audit, the gain, and a round's latency.

The first two are real. The latency is simulated, from costs that are measured in the same run.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from tests.benchmarks.common import finish, say

PARTS = ("backdoor", "gain", "latency")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--costs", type=Path, help="an earlier run's JSON, to simulate from again")
    parser.add_argument("--seed", type=int, default=1, help="of the gain's rows and start")
    options = parser.parse_args()
    from tests.benchmarks.collab import backdoor, costs, gain, latency

    results = {}
    if "backdoor" in options.only:
        results |= backdoor.measure()
        say(json.dumps(results))
    if "latency" in options.only:
        earlier = options.costs and json.loads(options.costs.read_text())["simulated"]["costs"]
        measured = costs.Costs(**earlier) if earlier else costs.measure()
    # Neither is timed by the wall's clock, so they can share the cores.
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        gains = gain.begin(pool, options.seed) if "gain" in options.only else dict
        latencies = latency.begin(pool, measured) if "latency" in options.only else dict
        results |= gains() | latencies()
    finish(results)


if __name__ == "__main__":
    main()
