"""Simulated: how much time does each way of picking bids lose to unreliable trainers?"""

import argparse
import statistics
from pathlib import Path

from protocol.money import COIN
from tests.benchmarks import plots
from tests.benchmarks.common import finish, say
from tests.benchmarks.simulation import policies
from tests.benchmarks.simulation.estimates import FIRST_SEED, means_of, reduction, show
from tests.benchmarks.simulation.market import Market
from tests.benchmarks.simulation.trainers import population

OURS, BASELINE = "peertune", "round-robin"
POLICIES = {
    OURS: policies.Peertune,
    BASELINE: policies.RoundRobin,
    "random": policies.Random,
    "cheapest-first": policies.CheapestFirst,
    "UCB1": policies.Ucb,
    "tuned UCB": policies.TunedUcb,
}
UNRELIABLE_PERCENT = (0, 25, 50, 70)
HEADLINE_PERCENT = 50
VARIANTS = {"reliable_fail_2_percent": {"slips": 0.02}, "unreliable_undercut": {"undercut": True}}
LATE_TASKS = 50


def figures_of(report):
    return {
        "completion": len(report.deliveries) / report.jobs,
        "failed_attempts": len(report.failures),
        "failed_hours": report.failed_s / 3600,
        "price_coins": statistics.fmean(hire.price_wei for hire in report.deliveries) / COIN,
        "minutes_per_task": report.job_seconds / report.jobs / 60,
    }


def compare(seeds, tasks, after_ours=None, **mix):
    """Every policy meets the same trainers and the same tasks."""
    rows = {name: [] for name in POLICIES}
    for seed in seeds:
        for name, policy in POLICIES.items():
            market = Market(population(seed, **mix), seed)
            rows[name].append(figures_of(market.run(policy(seed), tasks)))
            if name == OURS and after_ours:
                after_ours(market, seed)
    return summarise(rows, BASELINE)


def summarise(rows, baseline):
    results = {name: means_of(each) for name, each in rows.items()}
    lost = {name: [row["failed_hours"] for row in each] for name, each in rows.items()}
    for name, figures in results.items():
        line = ", ".join(f"{key} {show(figure, '.4g')}" for key, figure in figures.items())
        if name != baseline and any(lost[baseline]):
            figures["failed_time_reduction"] = reduction(lost[name], lost[baseline])
            line += f", reduction {show(figures['failed_time_reduction'], '.1%')}"
        say(f"  {name}: {line}")
    return results


def join_late(first, seed, *, pulls, anchors=()):
    """A second requester meets the trainers that `first`, a finished market, has seen."""
    market = Market(population(seed, unreliable=HEADLINE_PERCENT / 100), seed)
    market.resume_after(first)
    policy = policies.Peertune([seed, 1], "latecomer", anchors)
    for evidence in first.history if pulls else ():
        policy.hear(evidence)
    return figures_of(market.run(policy, LATE_TASKS))


def measure(seeds, tasks):
    ways = {
        "alone": {"pulls": False},
        "shared": {"pulls": True},
        "shared, anchored": {"pulls": True, "anchors": ["requester"]},
    }
    late = {name: [] for name in ways}

    def latecomers(market, seed):
        for name, way in ways.items():
            late[name].append(join_late(market, seed, **way))

    sweep, variants = {}, {}
    for percent in UNRELIABLE_PERCENT:
        say(f"{percent}% unreliable")
        after = latecomers if percent == HEADLINE_PERCENT else None
        sweep[percent] = compare(seeds, tasks, after, unreliable=percent / 100)
    for name, variant in VARIANTS.items():
        say(f"{HEADLINE_PERCENT}% unreliable, {name.replace('_', ' ')}")
        variants[name] = compare(seeds, tasks, unreliable=HEADLINE_PERCENT / 100, **variant)
    say(f"A second requester's first {LATE_TASKS} tasks")
    ours = sweep[HEADLINE_PERCENT][OURS]
    return {
        "simulated": True,
        "seeds": len(seeds),
        "tasks": tasks,
        "completion": ours["completion"]["mean"],
        "failed_time_reduction": ours["failed_time_reduction"]["mean"],
        "failed_time_reduction_interval": ours["failed_time_reduction"]["interval"],
        "by_percent_unreliable": sweep,
        **variants,
        "late_requester": summarise(late, "alone"),
    }


def plot(results, path):
    def across(key, title, **scale):
        def panel(axes):
            sweep = results["by_percent_unreliable"]
            series = {name: {at: sweep[at][name][key] for at in sweep} for name in POLICIES}
            plots.lines(axes, series, title=title, x_label="Unreliable trainers, %")
            if scale:
                axes.set_yscale(**scale)
                axes.set_ylim(bottom=0)
            else:
                axes.legend(fontsize=8, frameon=False)

        return panel

    def late(axes):
        hours = {name: each["failed_hours"] for name, each in results["late_requester"].items()}
        plots.bars(
            axes, {OURS: hours}, title=f"Hours lost in a latecomer's first {LATE_TASKS} tasks"
        )

    plots.save(
        path,
        f"Simulated: 20 trainers, {results['tasks']:,} tasks, {results['seeds']} seeds",
        across("failed_hours", "Hours lost to failed attempts", value="symlog", linthresh=1),
        across("minutes_per_task", "Minutes a task"),
        late,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--tasks", type=int, default=1000)
    parser.add_argument("--plot", type=Path, metavar="FILE")
    options = parser.parse_args()
    results = measure(range(options.first_seed, options.first_seed + options.seeds), options.tasks)
    if options.plot:
        plot(results, options.plot)
    finish(results)


if __name__ == "__main__":
    main()
