"""The real roles in simulation: random faults by seed, and a fault at every effect of one job."""

import argparse
import sys
import time
from collections import Counter

from tests.benchmarks.common import finish, say
from tests.simulation.cases import AT_AN_EFFECT
from tests.simulation.runs import open_dispatcher, require_fixed_hashing, run_case, sweep

SWEEPS = {
    "requester": ("job", "requester"),
    "trainer": ("job", "trainer"),
    "verifier": ("job", "verifier-0"),
    "juror": ("appeal", "verifier-6", "JurorVote"),
    "windows": ("windows", "trainer-0", "accept"),
    "rounds": ("shards", "requester", "post"),
}


def main():
    parser = argparse.ArgumentParser(prog="make bench-roles", description=__doc__)
    parser.add_argument("--seeds", type=int, default=40, help="how many runs with random faults")
    parser.add_argument("--first-seed", type=int, default=0, help="also the sweep's seed")
    parser.add_argument("--sweep", nargs="*", choices=SWEEPS, default=list(SWEEPS)[:-2])
    parser.add_argument(
        "--faults", nargs="+", choices=AT_AN_EFFECT, default=["before", "after", "full"]
    )
    options = parser.parse_args()
    require_fixed_hashing()
    started, first = time.monotonic(), options.first_seed
    with open_dispatcher() as dispatcher:
        seeds = map(str, range(first, first + options.seeds))
        parts = {"random": _tally("random", list(seeds), dispatcher)}
        for part in options.sweep:
            names = sweep(dispatcher, first, options.faults, *SWEEPS[part])
            parts[part] = _tally(part, names, dispatcher)
    failed = [name for part in parts.values() for name in part.pop("failed")]
    runs = sum(part["runs"] for part in parts.values())
    took = {"seconds": round(time.monotonic() - started), "cpu_s": round(time.process_time())}
    finish({"simulated": True, "runs": runs, "failed": failed, **took, **parts})
    sys.exit(bool(failed))


def _tally(part, names, dispatcher):
    say(f"{part}: {len(names)} runs")
    totals, faults, messages, failed = Counter(), Counter(), Counter(), []
    for name in names:
        world = run_case(name, dispatcher)
        if world.faults_found:
            failed.append(name)
        mined = [transaction.name for transaction in world.chain.mined.values()]
        totals.update(world.jobs, virtual_s=round(world.seconds), transactions=len(mined))
        totals.update(jurors=mined.count("reveal_finding"), long_outages=len(world.long_away))
        faults += world.struck
        messages += world.links.counts
    return {"runs": len(names), **totals, "faults": faults, "network": messages, "failed": failed}


if __name__ == "__main__":
    main()
