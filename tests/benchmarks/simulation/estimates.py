"""Figures over seeds, each with a 95% bootstrap interval."""

import numpy as np

# The product's constants and the baselines were tuned on seeds below 100.
FIRST_SEED = 1000
_RESAMPLES = 4000


def estimate(statistic, *columns, places=4):
    """`statistic` takes each column's mean. Seeds are resampled whole, so pairs stay together."""
    table = np.array(columns, dtype=float)
    picks = np.random.default_rng(0).integers(table.shape[1], size=(_RESAMPLES, table.shape[1]))
    interval = np.percentile(statistic(*table[:, picks].mean(axis=2)), [2.5, 97.5])
    value = float(statistic(*table.mean(axis=1)))
    return {"mean": round(value, places), "interval": interval.round(places).tolist()}


def mean_of(values, places=4):
    return estimate(lambda mean: mean, list(values), places=places)


def reduction(ours, theirs):
    return estimate(lambda a, b: 1 - a / b, list(ours), list(theirs))


def means_of(rows):
    """From one dictionary of figures for each seed."""
    return {key: mean_of(row[key] for row in rows) for key in rows[0]}


def show(figure, form=".2f"):
    low, high = figure["interval"]
    return f"{figure['mean']:{form}} ({low:{form}} to {high:{form}})"
