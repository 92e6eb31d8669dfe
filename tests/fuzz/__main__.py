"""`make fuzz`: the default suite's targets, for longer and on a fresh seed."""

import argparse
import faulthandler
import heapq
import secrets
import sys
import time
import traceback
from collections import Counter

from tests.fuzz.cases import FuzzError, run_case
from tests.fuzz.targets import RECORD_TARGETS, TARGETS

_CASE_TIMEOUT_S = 120
# There are many records, and they share two decoders.
_RECORD_SHARE = 0.05


def main():
    parser = argparse.ArgumentParser(prog="make fuzz", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=secrets.randbits(32))
    parser.add_argument("--target", default="", help="a target's name, or how names begin")
    parser.add_argument("--case", type=int, help="run only the case with this number")
    options = parser.parse_args()
    targets = [each for each in TARGETS if each.name == options.target]
    targets = targets or [each for each in TARGETS if each.name.startswith(options.target)]
    if not targets:
        parser.error(f"no target's name begins with {options.target!r}")
    print(f"Seed {options.seed}, {len(targets)} targets", flush=True)
    faulthandler.enable()

    # The target that has had the least of its share of the time goes next, until it fails.
    queue = [(0.0, index, options.case or 0) for index in range(len(targets))]
    outcomes, failed = Counter(), []
    end_s = time.monotonic() + 60 * options.minutes
    while queue and time.monotonic() < end_s:
        spent_s, index, number = heapq.heappop(queue)
        target, start_s = targets[index], time.monotonic()
        faulthandler.dump_traceback_later(_CASE_TIMEOUT_S, exit=True)
        try:
            outcomes += run_case(target, options.seed, number)
        except FuzzError:
            traceback.print_exc()
            failed.append(target.name)
            continue
        if options.case is None:
            share = _RECORD_SHARE if target in RECORD_TARGETS else 1
            spent_s += (time.monotonic() - start_s) / share
            heapq.heappush(queue, (spent_s, index, number + 1))
    faulthandler.cancel_dump_traceback_later()

    print(
        f"Seed {options.seed}: {outcomes.total():,} damaged inputs, "
        f"{outcomes['refused']:,} refused. Failed targets: {', '.join(failed) or 'none'}."
    )
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
