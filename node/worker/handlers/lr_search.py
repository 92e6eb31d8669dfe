"""Training under an open recipe: probe for a rate, then go on for as long as it pays."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from node.common.files import write_atomically
from node.store.gradient_log import GradientLog
from node.store.row_files import TrainingRows
from node.worker.compute.engine import Engine
from node.worker.handlers.adapters import start_weights
from node.worker.handlers.train import Training
from node.worker.messages import Assignment, StepDone
from protocol import early_stopping
from protocol.adapter import Vector
from protocol.codec import Record, decode, encode
from protocol.early_stopping import GainMeasurement, Incentive
from protocol.errors import LocalError, PeerError
from protocol.fold import Fold
from protocol.hashing import HashStream
from protocol.ledger import Commitment
from protocol.open_recipe import pinned
from protocol.rows import Row
from protocol.task import Spec
from protocol.tolerance import STOP_AT_DIVERGENCE

MakeTraining = Callable[[Engine, Assignment, TrainingRows, GradientLog], Training]


class _Notes(Record, frozen=True):
    """Kept beside the log, so that a restart makes the same choice, even at another price."""

    incentive: Incentive
    rate_nano: int
    losses_before: tuple[float, ...]
    readings: tuple[GainMeasurement, ...] = ()


class Choosing:
    def __init__(
        self,
        engine: Engine,
        assignment: Assignment,
        rows: TrainingRows,
        log_folder: Path,
        incentive: Incentive | None,
    ) -> None:
        self._engine = engine
        self._assignment = assignment
        self._spec = spec = assignment.spec
        self._rows = rows
        self._log_folder = log_folder
        self._notes_file = log_folder / "choice"
        if spec.bounds is None or incentive is None:
            raise LocalError("Choosing needs an open recipe and the trainer's incentive.")
        engine.require_runnable(rows.tree.rows.values())
        saved = self._saved_notes()
        incentive = saved.incentive if saved else incentive
        self._plan = early_stopping.plan_search(spec, spec.bounds, incentive)
        self._watched, unseen_steps = last_reached(spec, rows, self._plan.validation_rows)
        self._readings_at = early_stopping.measurement_steps(self._plan, unseen_steps)
        self._notes = saved or self._choose_rate(incentive)

    def run(self, training: MakeTraining, report: Callable[[StepDone], None]) -> Commitment:
        self._save(self._notes)
        rate_nano = self._notes.rate_nano
        spec = pinned(self._spec, self._spec.steps, rate_nano)
        assignment, log = replace(self._assignment, spec=spec), GradientLog(self._log_folder, spec)
        done = training(self._engine, assignment, self._rows, log).run(report, self._is_enough)
        # Past the fewest steps, a run that diverges has simply stopped, and has nothing to prove.
        steps = max(done.steps_done, self._spec.base_steps)
        return replace(done, chosen_steps=steps, chosen_rate_nano=rate_nano)

    def _choose_rate(self, incentive: Incentive) -> _Notes:
        start, rates = start_weights(self._engine.layout, self._assignment), self._plan.rates_nano
        before = tuple(self._engine.row_losses(start, self._watched)) if self._watched else ()
        if len(rates) == 1:
            return _Notes(incentive, rates[0], before)
        ends = probe(self._engine, self._spec, self._rows, start, rates, self._plan.probe_steps)
        gains = {
            rate: -math.inf if end is None else self._read(0, before, end).gain
            for rate, end in ends
        }
        return _Notes(incentive, early_stopping.pick_rate(gains), before)

    def _is_enough(self, steps: int, weights: Vector) -> bool:
        notes = self._notes
        if steps in self._readings_at and all(each.steps < steps for each in notes.readings):
            reading = self._read(steps, notes.losses_before, weights)
            self._save(replace(notes, readings=(*notes.readings, reading)))
        readings = [reading for reading in self._notes.readings if reading.steps <= steps]
        return steps in self._plan.stops and early_stopping.should_stop(
            self._spec, notes.incentive, readings, steps
        )

    def _read(self, steps: int, before: tuple[float, ...], weights: Vector) -> GainMeasurement:
        after = self._engine.row_losses(weights, self._watched)
        return early_stopping.measure_gain(self._spec, steps, before, after)

    def _save(self, notes: _Notes) -> None:
        write_atomically(self._notes_file, encode(notes))
        self._notes = notes

    def _saved_notes(self) -> _Notes | None:
        if not self._notes_file.exists() and not len(GradientLog(self._log_folder, self._spec)):
            return None
        try:
            return decode(self._notes_file.read_bytes(), _Notes)
        except (OSError, PeerError) as error:
            raise LocalError(
                f"Cannot read {self._notes_file}, which holds the log's learning rate: {error}"
            ) from error


def probe(
    engine: Engine,
    spec: Spec,
    rows: TrainingRows,
    start: Vector,
    rates_nano: tuple[int, ...],
    steps: int,
) -> Iterator[tuple[int, Vector | None]]:
    """Each rate, and the weights that a few unlogged steps reach with it, unless they diverge."""
    first = engine.step(start, rows.batch(0))
    for rate in rates_nano:
        fold = Fold(early_stopping.probe_recipe(spec.recipe, rate), spec.first_step, start)
        for step in range(steps):
            result = engine.step(fold.weights, rows.batch(step)) if step else first
            if result.divergence > STOP_AT_DIVERGENCE:
                yield rate, None
                break
            fold.apply(result.gradient)
        else:
            yield rate, fold.weights


def last_reached(spec: Spec, rows: TrainingRows, count: int) -> tuple[list[Row], int]:
    """A row of each of the prompts that training reaches last, and the steps that reach none."""
    if count == 0:
        return [], 0
    sizes = np.frombuffer(rows.groups, "<u4")
    prompt_of: list[int] = np.repeat(np.arange(len(sizes)), sizes).tolist()
    row_of = {prompt_of[index]: index for index in rows.split.training}
    reached_at: dict[int, int] = {}
    for step in range(spec.steps):
        for index in rows.split.batch(step):
            reached_at.setdefault(prompt_of[index], step)
        if len(reached_at) == len(row_of):
            break
    # The file may be sorted by topic, so ties are shuffled.
    order = HashStream("watched", spec.recipe.seed).permutation(len(sizes)).tolist()
    prompts = [prompt for prompt in order if prompt in row_of]
    prompts.sort(key=lambda prompt: -reached_at.get(prompt, spec.steps))
    prompts = prompts[: min(count, max(1, len(prompts) // 4))]
    watched = [rows.tree.rows[row_of[prompt]] for prompt in prompts]
    return watched, reached_at.get(prompts[-1], spec.steps)
