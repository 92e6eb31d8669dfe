"""Version 2 of the contracts: the odds on a jury, the gas, and a search for a robbery.

The contracts are real. The parties are scripted, since no node uses them yet.
"""

import argparse
import tempfile
from pathlib import Path

from msgspec.structs import replace

from bootstrap.chain.folder import open_store
from protocol.v2.odds import jury_odds
from protocol.v2.rules import MAX_MARGIN, PRODUCTION_RULES
from protocol.v2.votes import JuryOutcome
from tests.benchmarks.common import finish, say, wilson_interval
from tests.contracts.in_process import InProcessChain
from tests.contracts.v2 import gas
from tests.contracts.v2.job import FALSE, FORGERY, PASS, TRUE, Job
from tests.contracts.v2.network import RULES, NetworkV2, temporary_network
from tests.contracts.v2.search import search

SEATS = 200
COLLUDERS = {"20pct": 40, "33pct": 66}
SMALL_MARGIN = 2  # At which failures are common enough to count.


def calculated():
    found = {}
    for name, colluders in COLLUDERS.items():
        odds = jury_odds(SEATS, colluders, PRODUCTION_RULES.margin)
        found[f"wrong_verdict_{name}"] = odds.wrong
        found[f"mean_jurors_{name}"] = round(odds.mean_jurors, 1)
        widest = jury_odds(SEATS, colluders, MAX_MARGIN)
        found[f"margin_{MAX_MARGIN}_{name}"] = vars(widest)
    return found


def real_draws(disputes):
    found = {}
    with temporary_network(rules=replace(RULES, margin=SMALL_MARGIN), seats=SEATS) as net:
        job = Job(net).train()
        for share, ballot in enumerate([FORGERY, PASS, PASS]):
            job.commit_vote(share, ballot)
        job.reveal_vote(0, FORGERY).reveal_vote(1, PASS)
        for name, colluders in COLLUDERS.items():
            juries = [_hear(job, set(net.verifiers[:colluders]), x) for x in range(disputes)]
            wrong = sum(case.outcome != JuryOutcome.UPHELD for case in juries)
            found[name] = {
                "disputes": disputes,
                "wrong": wrong / disputes,
                "interval": wilson_interval(wrong, disputes),
                "mean_jurors": sum(len(case.jurors) for case in juries) / disputes,
                "calculated": vars(jury_odds(SEATS, colluders, SMALL_MARGIN)),
            }
            say(f"{name}: {found[name]}")
    return found


def _hear(job, colluders, delay_blocks):
    """The last reveal opens the dispute, so its block decides the jury's seed."""
    with job.net.rewound():
        job.net.chain.mine(delay_blocks + 1, 1)
        job.reveal_vote(2, PASS)
        job.judge(TRUE, dict.fromkeys(colluders, FALSE))
        return job.case


def gas_used():
    rules = replace(RULES, margin=PRODUCTION_RULES.margin)
    with tempfile.TemporaryDirectory() as name, open_store(Path(name)) as store:
        net = NetworkV2(InProcessChain(Path(name), store), rules, SEATS)
        found = {
            "three_seats": gas.undisputed(net),
            "sixteen_seats": gas.undisputed(net, seats=16),
            "three_seats_five_windows": gas.undisputed(net, windows=5),
        }
        net.gas.clear()
        disputed = Job(net).train().vote(FORGERY, PASS).judge(TRUE).settle()
        found["three_seats_and_ten_jurors"] = gas.collected(net, disputed)
    tasks = {f"gas_{name}": used.total() - used["withdraw"] for name, used in found.items()}
    collected = {name: used.total() for name, used in found.items()}
    return tasks | {"gas_with_pay_collected": collected, "gas_by_call": found}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--disputes", type=int, default=600, help="for each share of colluders")
    parser.add_argument("--episodes", type=int, default=400)
    parser.add_argument("--seed", type=int, default=1000, help="the first episode's")
    options = parser.parse_args()

    results = calculated() | gas_used() | {"real_draws": real_draws(options.disputes)}
    with temporary_network() as net:  # A robbery ends the benchmark with its seed.
        seen = search(net, range(options.seed, options.seed + options.episodes))
    finish(results | {"search": {"episodes": options.episodes, "seen": dict(sorted(seen.items()))}})


if __name__ == "__main__":
    main()
