"""Does pay for quality buy quality? Simulated trainers, on curves from real training."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from protocol import pay
from protocol.money import PPM
from protocol.task import Bounds
from tests.benchmarks.common import finish, say
from tests.benchmarks.payments import stock
from tests.benchmarks.payments.jobs import CHECKPOINTS, RATES_NANO, STEPS, Job
from tests.benchmarks.payments.market import Market
from tests.benchmarks.payments.plot import save_plot
from tests.benchmarks.simulation.estimates import FIRST_SEED, estimate, mean_of, show

BOUNDS = Bounds(STEPS // 8, min(RATES_NANO), max(RATES_NANO))
# Each is tried beside the default, with all else at its default.
BONUSES_PPM = (PPM, 3 * PPM)
TARGETS_PPM = (150_000, 200_000, 250_000, 300_000)


def load_curves(path):
    if path and path.exists():
        return json.loads(path.read_text())
    from tests.benchmarks.payments.curves import measure_curves  # It loads torch.

    curves = measure_curves()
    if path:
        path.write_text(json.dumps(curves))
    return curves


def over_seeds(seeds):
    """`seeds` holds, for each seed, one dictionary of figures for each job."""
    keys = seeds[0][0]
    return {key: mean_of(np.mean([job[key] for job in jobs]) for jobs in seeds) for key in keys}


def by_rule(seeds):
    return {
        rule: over_seeds([[job[rule] for job in jobs] for jobs in seeds]) for rule in seeds[0][0]
    }


def shares_of_best(seeds):
    totals = {key: [sum(job[key] for job in jobs) for jobs in seeds] for key in seeds[0][0]}
    best = totals.pop("best")
    return {key: estimate(np.divide, profits, best) for key, profits in totals.items()}


def simulate(jobs, seeds, default):
    bonuses = [*(replace(default, bonus_ppm=each) for each in BONUSES_PPM), default]
    targets = [default, *(replace(default, target_gain_ppm=each) for each in TARGETS_PPM)]
    outcomes = {reward: [] for reward in bonuses + targets}
    profits = {reward: [] for reward in targets[::2]}
    for seed in seeds:
        chance = np.random.default_rng(seed)
        markets = [Market(job, chance) for job in jobs.values()]
        for reward, so_far in outcomes.items():
            so_far.append([market.compare(reward) for market in markets])
        for reward, so_far in profits.items():
            so_far.append([stock.profits(market, reward, chance) for market in markets])
    return {
        "rules": by_rule(outcomes[default]),
        "by_job": {
            name: by_rule([[each[at]] for each in outcomes[default]])
            for at, name in enumerate(jobs)
        },
        "by_bonus": {each.bonus_ppm / PPM: by_rule(outcomes[each]) for each in bonuses},
        "by_target": {each.target_gain_ppm / PPM: by_rule(outcomes[each]) for each in targets},
        "share_of_best_profit_by_target": {
            each.target_gain_ppm / PPM: shares_of_best(profits[each]) for each in profits
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--curves", type=Path, help="keeps the measured curves for the next run")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    if options.seeds < 2:
        parser.error("an interval needs at least 2 seeds")

    jobs = {name: Job(curves, BOUNDS) for name, curves in load_curves(options.curves).items()}
    default = pay.default_reward(next(iter(jobs.values())).spec)
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    results = simulate(jobs, seeds, default)
    results["measured_gains"] = {
        name: {
            f"{rate / 1e9:g}": {steps: round(job.curve(rate)[steps], 4) for steps in CHECKPOINTS}
            for rate in RATES_NANO
        }
        for name, job in jobs.items()
    }
    for rule, figures in results["rules"].items():
        say(f"{rule} (simulated): quality {show(figures['quality'], '.3f')}")
    if options.plot:
        save_plot(options.plot, results, default)
    rules = ("flat", "threshold", "proportional")
    headline = {f"quality_{rule}": results["rules"][rule]["quality"]["mean"] for rule in rules}
    finish(headline | {"simulated": True, "seeds": options.seeds} | results)


main()
