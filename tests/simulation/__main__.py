"""Replays simulated runs by name: `python -m tests.simulation 7 --trace`. See `cases.py`."""

import argparse
import json

from tests.simulation.runs import open_dispatcher, require_fixed_hashing, run_case, summary


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--trace", action="store_true", help="print all that happens")
    options = parser.parse_args()
    require_fixed_hashing()
    has_failed = False
    with open_dispatcher() as dispatcher:
        for name in options.cases:
            world = run_case(name, dispatcher, print if options.trace else None)
            print(json.dumps(summary(world)), flush=True)
            has_failed |= bool(world.faults_found)
    raise SystemExit(has_failed)


main()
