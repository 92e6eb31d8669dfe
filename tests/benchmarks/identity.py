"""Simulated: what do new names, rings, slander and turning gain, with the defences off and on?"""

import argparse
import statistics
from pathlib import Path

from protocol.money import COIN
from tests.benchmarks import plots
from tests.benchmarks.common import finish, say
from tests.benchmarks.simulation import attacks
from tests.benchmarks.simulation.estimates import FIRST_SEED, mean_of, means_of, show
from tests.benchmarks.simulation.work import STEPS, work_of

DEFENCES = {"off": False, "on": True}
FAILURE_PERCENT = (10, 25, 50)  # Beyond these, lost bonds outweigh pay under any name.
LONGEST_WAIT_TASKS = 6000
# Each attack, how many tasks it runs for, and its settings.
ATTACKS = {
    "resetters": (attacks.resetting, 1000, {}),
    "100_names": (attacks.many_names, 200, {}),
    "100_names_at_cold_start": (attacks.many_names, 100, {"joins_at": 0}),
    "ring_without_praise": (attacks.ring, 200, {"praises": False}),
    "ring": (attacks.ring, 200, {}),
    "ring_with_insider": (attacks.ring, 200, {"insider": True}),
    "no_slander": (attacks.slander, 100, {}),
    "slander_by_lapses": (attacks.slander, 100, {"lie": "lapses"}),
    "slander_by_speeds": (attacks.slander, 100, {"lie": "speeds"}),
}
NEWCOMERS = {"alone": {}, "with_100_names": {"sybils": attacks.SYBILS}}
COMPARED_TASKS = 300
TURNCOAT_TASKS = 400


def tariff_price_coins():
    return statistics.fmean(work_of("requester", steps).fair_price_wei for steps in STEPS) / COIN


def _told(label, figures):
    line = ", ".join(f"{key} {show(figure, '.4g')}" for key, figure in figures.items())
    say(f"{label}: {line}")
    return figures


def off_and_on(name, seeds):
    attack, tasks, settings = ATTACKS[name]
    return {
        state: _told(
            f"{name}, defences {state}",
            means_of([attack(seed, tasks, defended=defended, **settings) for seed in seeds]),
        )
        for state, defended in DEFENCES.items()
    }


def reset_or_keep(seeds, percent, defended):
    """The same five trainers, taking a new name after each failure or keeping the first."""
    rows = []
    for seed in seeds:
        reset, kept = (
            attacks.resetting(
                seed, COMPARED_TASKS, defended=defended, fails=percent / 100, resets=r
            )
            for r in (True, False)
        )
        advantage = reset["profit"] - kept["profit"]
        rows.append({**reset, "profit_keeping_name": kept["profit"], "advantage": advantage})
    figures = _told(f"failing {percent}%, defences {'on' if defended else 'off'}", means_of(rows))
    fees = figures["entry_fees"]["mean"]
    return figures | {
        "profitable_above_coins": break_even_coins(figures["earned"]["mean"], fees),
        "beats_keeping_above_coins": break_even_coins(figures["advantage"]["mean"] + fees, fees),
    }


def break_even_coins(gain_before_fees, fees):
    """The tariff price of a task at which the gain covers the fees. None if there is no gain.

    Pay and bonds grow with the price, choices do not depend on its scale, and the fee is fixed.
    """
    return (
        round(tariff_price_coins() * fees / gain_before_fees, 2) if gain_before_fees > 0 else None
    )


def turncoat(seeds, defended):
    """Only the runs in which it was hired often enough to turn say what turning gains."""
    runs = [attacks.turning(seed, TURNCOAT_TASKS, defended=defended) for seed in seeds]
    turned = [run for run in runs if run["failed_attempts"]]
    figures = _told(f"turncoat, defences {'on' if defended else 'off'}", means_of(turned or runs))
    return figures | {"seeds_in_which_it_turned": len(turned)}


def newcomer(seeds, name, defended):
    """One that is still waiting at the end counts as hired then."""
    waits = [
        attacks.newcomer_wait(seed, LONGEST_WAIT_TASKS, defended=defended, **NEWCOMERS[name])
        for seed in seeds
    ]
    capped = [wait or LONGEST_WAIT_TASKS for wait in waits]
    figures = mean_of(capped, 1) | {"median": statistics.median(capped), "never": waits.count(None)}
    say(f"newcomer, {name}, defences {'on' if defended else 'off'}: {figures}")
    return figures


def measure(seeds):
    results = {name: off_and_on(name, seeds) for name in ATTACKS}
    rates = {
        state: {percent: reset_or_keep(seeds, percent, defended) for percent in FAILURE_PERCENT}
        for state, defended in DEFENCES.items()
    }
    waits = {
        name: {state: newcomer(seeds, name, defended) for state, defended in DEFENCES.items()}
        for name in NEWCOMERS
    }
    return {
        "simulated": True,
        "seeds": len(seeds),
        "reset_profit": results["resetters"]["on"]["profit"]["mean"],
        "reset_task_share": results["resetters"]["on"]["task_share"]["mean"],
        "newcomer_tasks_to_first_job": waits["alone"]["on"]["mean"],
        "newcomer_tasks_to_first_job_with_100_names": waits["with_100_names"]["on"]["mean"],
        "tariff_price_coins": round(tariff_price_coins(), 4),
        **results,
        "turncoat": {state: turncoat(seeds, defended) for state, defended in DEFENCES.items()},
        "resetting_by_percent_failed": rates,
        "newcomer": waits,
    }


def plot(results, path):
    def shares(title, key, labels):
        def panel(axes):
            series = {
                f"defences {state}": {label: results[name][state][key] for name, label in labels}
                for state in DEFENCES
            }
            plots.bars(axes, series, title=title)
            axes.yaxis.set_major_formatter("{x:.0%}")
            axes.set_ylim(0, 1.15)
            axes.legend(fontsize=8, frameon=False, loc="upper left", ncols=2)

        return panel

    def advantage(axes):
        series = {
            f"defences {state}": {percent: each["advantage"] for percent, each in rates.items()}
            for state, rates in results["resetting_by_percent_failed"].items()
        }
        title = "Resetting less keeping the name, coins"
        plots.lines(axes, series, title=title, x_label="Tasks failed, %")
        axes.axhline(0, color="grey", linewidth=0.5)

    cheats = [
        ("resetters", "resetters"),
        ("100_names", "100\nnames"),
        ("ring", "ring"),
        ("ring_with_insider", "ring with\ninsider"),
    ]
    victims = [
        ("no_slander", "no slander"),
        ("slander_by_lapses", "unprovable\nlapses"),
        ("slander_by_speeds", "false\nspeeds"),
    ]
    plots.save(
        path,
        f"Simulated: 20 honest trainers, {results['seeds']} seeds",
        shares("Tasks that cheats win", "task_share", cheats),
        shares("Tasks that slander's victims win", "victims_share", victims),
        advantage,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--plot", type=Path, metavar="FILE")
    options = parser.parse_args()
    results = measure(range(options.first_seed, options.first_seed + options.seeds))
    if options.plot:
        plot(results, options.plot)
    finish(results)


if __name__ == "__main__":
    main()
