"""A measured job, from which held-out and watched rows can be drawn again."""

import numpy as np
from msgspec.structs import replace

from protocol.jsonform import from_json
from protocol.rows import held_out_count
from protocol.task import Spec
from protocol.votes import Ballot, Reason, Verdict, loss_to_ballot

STEPS = 32
CHECKPOINTS = (2, 4, 8, 12, 16, 22, STEPS)
RATES_NANO = (200_000, 1_000_000, 5_000_000)


def _by_step(losses):
    """Each row's loss after every step, by straight lines between the checkpoints."""
    rows = np.transpose(losses)
    return np.transpose([np.interp(range(STEPS + 1), (0, *CHECKPOINTS), row) for row in rows])


class Job:
    def __init__(self, measured, bounds):
        self.spec = replace(from_json(measured["spec"], Spec), bounds=bounds)
        self.before = np.array(measured["before"])
        self.probes = {(rate, steps): losses for rate, steps, losses in measured["probes"]}
        self.losses = {rate: _by_step([self.before, *run]) for rate, run in measured["runs"]}
        self.choices = [
            (rate, steps)
            for steps in range(bounds.min_steps, self.spec.steps + 1)
            for rate in self.losses
            if bounds.min_rate_nano <= rate <= bounds.max_rate_nano
        ]
        self.steps = np.array([steps for _, steps in self.choices])
        self._after = np.array([self.losses[rate][steps] for rate, steps in self.choices])

    def curve(self, rate):
        return 1 - self.losses[rate].sum(axis=1) / self.before.sum()

    def draw_rows(self, chance, count):
        return chance.integers(len(self.before), size=count)

    def draw_gains_ppm(self, chance, draws):
        """For each draw of held-out rows, the gain that a ballot would carry for every choice."""
        gains = []
        for _ in range(draws):
            rows = self.draw_rows(chance, held_out_count(self.spec.data.rows))
            before = loss_to_ballot(self.before[rows].mean())
            losses = map(loss_to_ballot, self._after[:, rows].mean(axis=1).tolist())
            ballots = (Ballot(Verdict.ACCEPTED, Reason.PASSED, 0, before, loss) for loss in losses)
            gains.append([ballot.gain_ppm for ballot in ballots])
        return np.array(gains)
