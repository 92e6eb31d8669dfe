"""The calculated odds against colluders, and the same from the real contracts' draws."""

from statistics import fmean, stdev

from msgspec.structs import replace

from protocol.hashing import HashStream, digest
from protocol.sampling import catch_chance
from protocol.v2.log import window_count
from protocol.v2.odds import catch_chance_despite, jury_odds, sampled_windows
from protocol.v2.rules import MAX_MARGIN, MAX_SEATS, PRODUCTION_RULES
from protocol.v2.sample import deal
from protocol.v2.votes import JuryOutcome
from tests.benchmarks.common import say, wilson_interval
from tests.benchmarks.court.jobs import SEATS, STEPS, plan_for
from tests.contracts.v2.job import FALSE, FORGERY, PASS, TRUE, Job
from tests.contracts.v2.network import RULES, temporary_network

COLLUDERS = {"20pct": 40, "33pct": 66}
SMALL_MARGIN = 2  # At which failures are common enough to count.
_FORGED, _SAMPLES_A_DRAW = STEPS // 10, 20


def juries(disputes):
    return _calculated() | {"real_draws": _real_draws(disputes)}


def _calculated():
    found = {}
    for name, colluders in COLLUDERS.items():
        odds = jury_odds(SEATS, colluders, PRODUCTION_RULES.margin)
        found[f"wrong_verdict_{name}"] = odds.wrong
        found[f"mean_jurors_{name}"] = round(odds.mean_jurors, 1)
        widest = jury_odds(SEATS, colluders, MAX_MARGIN)
        found[f"margin_{MAX_MARGIN}_{name}"] = vars(widest)
    return found


def _real_draws(disputes):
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


def catches(draws):
    """The chance that an honest seat redoes a forged step, in the smallest group for 1,000."""
    (spec,) = plan_for("135m").round_specs()
    alone = catch_chance(sampled_windows(spec, STEPS), _FORGED)

    def calculated(colluders, shares):
        sized = replace(spec, audit=replace(spec.audit, shares=shares))
        return round(catch_chance_despite(sized, SEATS, colluders, _FORGED, alone), 4)

    found = {"shares": spec.shares}
    with temporary_network(seats=SEATS) as net:
        job = Job(net, seats=spec.shares).assign().accept()
        groups = [_draw_group(job, delay) for delay in range(draws)]
    for name, colluders in COLLUDERS.items():
        rates = [_catch_rate(spec, *group, set(net.verifiers[:colluders])) for group in groups]
        found[f"caught_10pct_{name}_colluders"] = calculated(colluders, spec.shares)
        found[f"catches_{name}"] = {
            "by_shares": {shares: calculated(colluders, shares) for shares in (3, 8, MAX_SEATS)},
            "real_draws": round(fmean(rates), 4),
            "plus_or_minus": round(1.96 * stdev(rates) / draws**0.5, 4),
        }
    return found


def _draw_group(job, delay_blocks):
    with job.net.rewound():
        job.net.chain.mine(delay_blocks + 1, 1)
        job.commit().keep()
        return job.check.seed.to_bytes(32), job.holders


def _catch_rate(spec, seed, holders, colluders):
    caught = 0
    for sample in range(_SAMPLES_A_DRAW):
        forged = set(HashStream("forged steps", seed, sample).choose(range(1, STEPS), _FORGED))
        seeds = [digest("window", seed, sample, at) for at in range(window_count(spec))]
        shares = zip(holders, deal(spec, STEPS, seeds, diverged=False), strict=True)
        caught += any(forged & set(x.steps) for holder, x in shares if holder not in colluders)
    return caught / _SAMPLES_A_DRAW
