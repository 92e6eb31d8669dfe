"""Training under an open recipe: a learning-rate search, then early stopping."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from node.common.files import write_atomically
from node.store.gradient_log import GradientLog
from node.store.row_files import TrainingRows
from node.store.windowed_log import open_log
from node.worker.compute.engine import Engine
from node.worker.handlers.adapters import start_weights
from node.worker.handlers.train import TrainingLoop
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

MakeTrainingLoop = Callable[[Engine, Assignment, TrainingRows, GradientLog], TrainingLoop]


class _SearchState(Record, frozen=True):
    """The chosen rate, and the validation gains so far.

    It is stored beside the log, so that a restart makes the same choice, even at another price. Its
    field names are part of that file's format.
    """

    incentive: Incentive
    rate_nano: int
    losses_before: tuple[float, ...]
    readings: tuple[GainMeasurement, ...] = ()


class OpenRecipeTraining:
    """A training whose learning rate and number of steps are the trainer's to choose.

    Constructing it probes for the rate, unless one was saved. `run` then trains for as long as the
    expected bonus pays for the steps.
    """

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
        self._state_file = log_folder / "choice"
        if spec.bounds is None or incentive is None:
            raise LocalError("The search needs an open recipe and the trainer's incentive.")
        engine.require_runnable(rows.tree.rows.values())
        saved = self._load_state()
        incentive = saved.incentive if saved else incentive
        self._plan = early_stopping.plan_search(spec, spec.bounds, incentive)
        self._validation_rows, unseen_steps = validation_rows(
            spec, rows, self._plan.validation_rows
        )
        self._measure_at = early_stopping.measurement_steps(self._plan, unseen_steps)
        self._state = saved or self._choose_rate(incentive)

    def run(self, make_loop: MakeTrainingLoop, report: Callable[[StepDone], None]) -> Commitment:
        self._save(self._state)
        rate_nano = self._state.rate_nano
        spec = pinned(self._spec, self._spec.steps, rate_nano)
        assignment, log = replace(self._assignment, spec=spec), open_log(self._log_folder, spec)
        done = make_loop(self._engine, assignment, self._rows, log).run(report, self._should_stop)
        # Past the fewest steps, a run that diverges has simply stopped, and has nothing to prove.
        steps = max(done.steps_done, self._spec.base_steps)
        return replace(done, chosen_steps=steps, chosen_rate_nano=rate_nano)

    def _choose_rate(self, incentive: Incentive) -> _SearchState:
        start, rates = start_weights(self._engine.layout, self._assignment), self._plan.rates_nano
        before: tuple[float, ...] = ()
        if self._validation_rows:
            before = tuple(self._engine.row_losses(start, self._validation_rows))
        if len(rates) == 1:
            return _SearchState(incentive, rates[0], before)
        ends = probe_rates(
            self._engine, self._spec, self._rows, start, rates, self._plan.probe_steps
        )
        gains = {
            rate: -math.inf if end is None else self._measure(0, before, end).gain
            for rate, end in ends
        }
        return _SearchState(incentive, early_stopping.pick_rate(gains), before)

    def _should_stop(self, steps: int, weights: Vector) -> bool:
        state = self._state
        if steps in self._measure_at and all(each.steps < steps for each in state.readings):
            measurement = self._measure(steps, state.losses_before, weights)
            self._save(replace(state, readings=(*state.readings, measurement)))
        readings = [each for each in self._state.readings if each.steps <= steps]
        return steps in self._plan.stops and early_stopping.should_stop(
            self._spec, state.incentive, readings, steps
        )

    def _measure(self, steps: int, before: tuple[float, ...], weights: Vector) -> GainMeasurement:
        after = self._engine.row_losses(weights, self._validation_rows)
        return early_stopping.measure_gain(self._spec, steps, before, after)

    def _save(self, state: _SearchState) -> None:
        write_atomically(self._state_file, encode(state))
        self._state = state

    def _load_state(self) -> _SearchState | None:
        if not self._state_file.exists() and not len(open_log(self._log_folder, self._spec)):
            return None
        try:
            return decode(self._state_file.read_bytes(), _SearchState)
        except (OSError, PeerError) as error:
            raise LocalError(
                f"Cannot read {self._state_file}, which holds the log's learning rate: {error}"
            ) from error


def probe_rates(
    engine: Engine,
    spec: Spec,
    rows: TrainingRows,
    start: Vector,
    rates_nano: tuple[int, ...],
    steps: int,
) -> Iterator[tuple[int, Vector | None]]:
    """Yield each rate, and the weights that a few unlogged steps reach: None if they diverge."""
    first = engine.step(start, rows.batch(0))
    for rate in rates_nano:
        fold = Fold(early_stopping.probe_recipe(spec.recipe, rate), spec.first_step, start)
        for step in range(steps):
            result = engine.step(fold.weights, rows.batch(step)) if step else first
            if result.diverges:
                yield rate, None
                break
            fold.apply(result.gradient)
        else:
            yield rate, fold.weights


def validation_rows(spec: Spec, rows: TrainingRows, count: int) -> tuple[list[Row], int]:
    """Pick a row of each of the prompts that training reaches last.

    Also returns the number of steps that reach none of them.
    """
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
    chosen = [rows.tree.rows[row_of[prompt]] for prompt in prompts]
    return chosen, reached_at.get(prompts[-1], spec.steps)
