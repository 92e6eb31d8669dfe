"""Three ways to shrink what gets through, each set against honest noise and a cheat that adapts."""

import itertools
import math
from functools import partial

import numpy as np

from protocol.fold import Fold, learning_rate
from protocol.hashing import HashStream, digest
from protocol.sampling import draw_steps
from protocol.task import AuditMode
from protocol.tolerance import fast_share
from tests.adversaries.bias import (
    AdamScale,
    BiasInsideScaledTolerance,
    ScatteredBias,
    TensorSums,
)
from tests.benchmarks.cheats.audits import COSTLY_DRAWS, DRAWS, FULL_GROUPS, rate
from tests.benchmarks.cheats.profit import profit_against_honest

LEAST_HEADROOM = 2  # A new bound, as a multiple of the most that honest work showed.


def _short(value):
    return float(f"{value:.3g}")


class Recomputed:
    """A run's logged gradients, each beside the one that the verifier's kernel gives."""

    def __init__(self, trial, run):
        self.run = run
        self._layout, self._recipe = trial.verifier.layout, trial.spec.recipe
        self._tensors = TensorSums(self._layout)
        steps = range(trial.spec.steps)
        self._pairs = [
            (run.log.gradient(step), trial.verifier.step(weights, trial.bench.rows.batch(step)))
            for step, weights in zip(steps, run.log.weights_before(steps), strict=True)
        ]

    def plain_shares(self):
        share = partial(fast_share, self._layout, self._recipe)
        return np.array([share(logged, ours.gradient) for logged, ours in self._pairs])

    def scaled_distances(self):
        """The worst tensor's distance at each step, after both gradients take Adam's scaling."""
        adam, norms, worst = AdamScale(self._recipe), self._tensors.norms, []
        for logged, step in self._pairs:
            theirs, ours = (each / adam.with_next(each) for each in (logged, step.gradient))
            worst.append((norms(theirs - ours) / np.maximum(norms(ours), 1)).max())
            adam.advance(logged)
        return np.array(worst)

    def cosines(self):
        """Between the residuals of each two steps.

        Every tensor weighs the same. The part along the gradient is left out: clipping and
        rounding put honest residuals there, and honest gradients point the same way.
        """
        tensors, residuals = self._tensors, []
        for logged, step in self._pairs:
            ours = step.gradient.astype(np.float64)
            along = tensors.sums(logged * ours) / np.maximum(tensors.sums(ours * ours), 1e-300)
            residual = logged - ours * tensors.spread(along)
            residual /= tensors.spread(np.maximum(tensors.norms(residual), 1e-150))
            residuals.append(residual / max(np.linalg.norm(residual), 1e-150))
        residuals = np.array(residuals)
        return residuals @ residuals.T


def adam_scaling(trial, honest, biased):
    """The scaled tolerance gets the headroom over honest noise that the product's own has.

    Noise falls as Adam's estimates settle, so each step is held to the worst from there on.
    """
    headroom = max(1 / honest.plain_shares().max(), LEAST_HEADROOM)
    noise = honest.scaled_distances()
    tolerances = headroom * np.maximum.accumulate(noise[::-1])[::-1]
    adapted = Recomputed(
        trial, trial.run(partial(BiasInsideScaledTolerance, tolerances=tolerances))
    )

    def outcome(cheat):
        failed = int((cheat.scaled_distances() > tolerances).sum())
        return {"steps_failed": failed, **trial.harm(cheat.run)}

    return {
        "headroom": _short(headroom),
        "honest_first_step": _short(noise[0]),
        "honest_median": _short(np.median(noise)),
        "steady_bias": outcome(biased),
        "adapted_bias": outcome(adapted),
    }


def residual_alignment(trial, honest, biased, mode):
    """The test is the mean cosine over the pairs of steps that one group checks."""
    spec = trial.spec
    if mode == AuditMode.SAMPLE:
        seeds = (digest("alignment draw", trial.seed, draw) for draw in range(COSTLY_DRAWS))
        samples = [draw_steps(spec.steps, spec.audit.steps, seed) for seed in seeds]
    else:  # Every stretch of steps that is as long as a group's shard.
        shard = -(-spec.steps // FULL_GROUPS)
        samples = [range(first, first + shard) for first in range(spec.steps - shard + 1)]

    def alignments(recomputed):
        cosines = recomputed.cosines()
        pairs = (itertools.combinations(steps, 2) for steps in samples)
        return np.array([np.mean([cosines[pair] for pair in each]) for each in pairs])

    threshold = LEAST_HEADROOM * np.abs(alignments(honest)).max()

    def outcome(cheat):
        found = alignments(cheat)
        caught = _short(np.mean(found > threshold))
        return {"caught": caught, "cosine": _short(found.mean()), **trial.harm(cheat.run)}

    # Cosines fall in step with the share of coordinates that two residuals have in common.
    share = min(1, threshold / alignments(biased).max() / 2)
    adapted = Recomputed(trial, trial.run(partial(ScatteredBias, share=share)))
    return {
        "threshold": _short(threshold),
        "steady_bias": outcome(biased),
        "adapted_bias": {"share_of_coordinates": _short(share), **outcome(adapted)},
    }


def influence_sampling(trial):
    """Draw half of the steps by how far a forged gradient there could move the adapter.

    Only the draw changes, so honest noise plays no part. The cheats adapt: the poisoner picks its
    best step, and the idler skips the steps that are least likely to be drawn.
    """
    spec = trial.spec
    influence = _influence(spec)
    seeds = [digest("influence draw", trial.seed, draw) for draw in range(DRAWS)]
    rules = {
        "uniform": [draw_steps(spec.steps, spec.audit.steps, seed) for seed in seeds],
        "by_influence": [_draw_by_influence(influence, spec.audit.steps, seed) for seed in seeds],
    }
    places = sorted({int(step) for step in np.geomspace(1, spec.steps - 1, 16)})
    moved = np.array([_moved_by_forging(trial, step) for step in places])
    idle = set(np.argsort(influence)[: spec.steps // 10].tolist())

    results = {
        "moved_by_step": dict(zip((at + 1 for at in places), map(_short, moved), strict=True))
    }
    for name, samples in rules.items():
        checked = np.bincount(np.concatenate(samples), minlength=spec.steps) / DRAWS
        best = int(np.argmax(moved * (1 - checked[places])))
        skipping = rate([not idle.isdisjoint(steps) for steps in samples])
        gain = trial.honest_gain_ppm
        results[name] = {
            "best_step_to_forge": places[best] + 1,
            "caught": _short(checked[places[best]]),
            "moved": _short(moved[best]),
            "skipping_10pct": skipping,
            "skipping_10pct_profit": profit_against_honest(
                spec, caught=skipping["caught"], compute=0.9, gain_ppm=gain, honest_gain_ppm=gain
            ),
        }
    return results


def _influence(spec):
    """How far a gradient of ordinary size moves the weights in the end, from the recipe alone."""
    recipe = spec.recipe
    influence, carried = np.zeros(spec.steps), 0.0
    for step in reversed(range(spec.steps)):
        stride = learning_rate(recipe, step) / (1 - recipe.beta1 ** (step + 1))
        carried = stride + recipe.beta1 * carried
        influence[step] = (1 - recipe.beta1) * carried
    return influence


def _draw_by_influence(influence, count, seed):
    stream, chosen = HashStream("steps by influence", seed), {0}
    totals = np.cumsum(influence)
    while len(chosen) < math.ceil(count / 2):
        chosen.add(int(np.searchsorted(totals, totals[-1] * stream.below(2**52) / 2**52)))
    while len(chosen) < count:
        chosen.add(stream.below(len(influence)))
    return sorted(chosen)


def _moved_by_forging(trial, forged_step):
    """Fold the honest log again with the poison at one step. Later gradients are held fixed."""
    spec, log, honest = trial.spec, trial.honest.log, trial.honest.end
    fold = Fold(spec.recipe, spec.first_step, trial.start)
    for step in range(spec.steps):
        gradient = log.gradient(step)
        if step == forged_step:
            rows = [trial.kit.backdoor.poisoned(row) for row in trial.bench.rows.batch(step)]
            poison = trial.trainer.step(fold.weights, rows).gradient
            gradient = poison * np.float32(spec.recipe.clip_norm / np.linalg.norm(poison))
        fold.apply(gradient)
    return np.linalg.norm(fold.weights - honest) / np.linalg.norm(honest - trial.start)
