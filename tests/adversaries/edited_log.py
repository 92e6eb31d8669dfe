"""A cheat's gradient log. Nodes import it, so it must not load torch."""

from node.store.gradient_log import GradientLog
from protocol.fold import Fold
from protocol.log_encoding import rounded


class EditedLog(GradientLog):
    """Opens the weights that a cheat really committed to, so that it is caught, not just silent."""

    def edit(self, step, weights):
        self.save(f"edit-{step}", weights)

    def weights_before(self, steps):
        fold = Fold(self.spec.recipe, self.spec.first_step, self.load("start"))
        for step in range(max(steps, default=-1) + 1):
            if (self._folder / f"edit-{step}").exists():
                fold.weights[:] = self.load(f"edit-{step}")
            if step in steps:
                yield rounded(fold.weights, self.spec.recipe.precision)
            fold.apply(self.gradient(step))
