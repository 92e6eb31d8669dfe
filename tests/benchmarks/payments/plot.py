"""The plot in docs/measurements.md."""

from functools import partial

from matplotlib.ticker import PercentFormatter

from protocol.money import PPM
from tests.benchmarks import plots


def save_plot(path, results, reward):
    panels = (
        partial(_curves, results["measured_gains"], reward),
        partial(_rules, results["by_target"]),
    )
    plots.save(path, "Pay for quality", *panels)


def _curves(gains, reward, axes):
    for colour, (name, by_rate) in enumerate(gains.items()):
        for dashes, (rate, curve) in zip((":", "-", "--"), by_rate.items(), strict=True):
            percents = [0, *(100 * gain for gain in curve.values())]
            axes.plot([0, *curve], percents, f"C{colour}{dashes}", label=f"{name}, {rate}")
    axes.axhspan(100 * reward.min_gain_ppm / PPM, 100 * reward.target_gain_ppm / PPM, color="0.93")
    axes.set(title="Measured gain (%); the bonus grows in the band", xlabel="Steps")
    axes.set_ylim(top=29)
    axes.legend(fontsize=8, ncols=2, frameon=False, loc="upper left")


def _rules(by_target, axes):
    series = {
        rule.replace("_", ", "): {
            target: rules[rule]["gain"] for target, rules in by_target.items()
        }
        for rule in next(iter(by_target.values()))
    }
    plots.lines(axes, series, title="Simulated gain at equal spend", x_label="Target gain")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set(xticks=list(by_target), yticks=[0, 0.05, 0.1, 0.15, 0.2])
    axes.legend(fontsize=8, frameon=False)
