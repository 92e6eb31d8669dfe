"""The plots in docs/measurements.md. Every figure is a mean with its 95% interval."""

import matplotlib.style
from matplotlib.figure import Figure

_DPI = 80


def lines(axes, series, *, title, x_label):
    """`series` maps a label to its figures by x."""
    for label, points in series.items():
        means, errors = _means_and_errors(points.values())
        axes.errorbar(list(points), means, errors, label=label, marker="o", markersize=3, capsize=2)
    axes.set(title=title, xlabel=x_label)


def bars(axes, series, *, title):
    """`series` maps a label to its figures by group."""
    width = 0.8 / len(series)
    for at, (label, groups) in enumerate(series.items()):
        means, errors = _means_and_errors(groups.values())
        places = [group + (at - (len(series) - 1) / 2) * width for group in range(len(groups))]
        axes.bar(places, means, width, yerr=errors, label=label, capsize=2)
    axes.set_xticks(range(len(groups)), list(groups))
    axes.set(title=title)


def _means_and_errors(figures):
    means = [each["mean"] for each in figures]
    return means, [
        [abs(each["interval"][side] - each["mean"]) for each in figures] for side in (0, 1)
    ]


def save(path, title, *panels):
    """Each panel is a function that draws on its axes."""
    with matplotlib.style.context(["tableau-colorblind10", {"axes.titlesize": 11}]):
        figure = Figure(figsize=(4.4 * len(panels), 3.9), layout="constrained")
        for panel, axes in zip(panels, figure.subplots(1, len(panels)), strict=True):
            panel(axes)
            axes.spines[["top", "right"]].set_visible(False)
        figure.suptitle(title)
        figure.savefig(path, dpi=_DPI, metadata={"Software": None})
