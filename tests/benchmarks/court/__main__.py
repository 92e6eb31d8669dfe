"""Version 2 of the market: attacks on the real roles, the odds, the costs, and a random search."""

import argparse

from tests.benchmarks.common import finish
from tests.benchmarks.court import attacks, costs, odds
from tests.contracts.v2.network import temporary_network
from tests.contracts.v2.search import search
from tests.simulation.runs import require_fixed_hashing

PARTS = ("attacks", "odds", "costs", "search")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--disputes", type=int, default=600, help="for each share of colluders")
    parser.add_argument("--episodes", type=int, default=400)
    parser.add_argument("--seed", type=int, default=1000, help="the first episode's")
    options = parser.parse_args()

    require_fixed_hashing()
    results = {}
    if "costs" in options.part:
        results |= costs.gas_used() | costs.fee_share()
    if "attacks" in options.part:
        results |= attacks.measure()
    if "odds" in options.part:
        results |= odds.juries(options.disputes) | odds.catches(options.disputes)
    if "search" in options.part:
        with temporary_network() as net:  # A robbery ends the benchmark with its seed.
            seen = search(net, range(options.seed, options.seed + options.episodes))
        results["search"] = {"episodes": options.episodes, "seen": dict(sorted(seen.items()))}
    finish(results)


if __name__ == "__main__":
    main()
