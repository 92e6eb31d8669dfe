"""A task run in one process by the product's own preparing, training, opening and checking."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import torch
from msgspec.structs import replace

from node.jobs.plan import plan_spec
from node.jobs.request import JobRequest
from node.models.resolve import resolve_model
from node.store.gradient_log import GradientLog
from node.store.opening import write_opening
from node.store.row_files import read_training_rows, split_rows
from node.worker.compute.exact.engine import ExactEngine
from node.worker.compute.float_engine import FloatEngine
from node.worker.compute.lora_model import LoraModel
from node.worker.handlers.check import check_form, check_work
from node.worker.handlers.log_writer import LogWriter
from node.worker.handlers.lr_search import OpenRecipeTraining
from node.worker.handlers.prepare import prepare_job
from node.worker.handlers.train import TrainingLoop
from node.worker.messages import Assignment, CheckForm, CheckWork, Prepare
from protocol.hashing import digest
from protocol.ledger import Commitment
from protocol.open_recipe import as_trained
from protocol.task import AuditMode, Precision
from protocol.votes import Verdict
from tests.adversaries.edited_log import EditedLog


class InlineLogWriter(LogWriter):
    """For those who keep time: a thread would escape a virtual clock, or a stopwatch."""

    def submit(self, write):
        write()


@dataclass(frozen=True)
class Result:
    assignment: Assignment
    log: GradientLog
    commitment: Commitment
    losses: list[float]


class Workbench:
    """`settings` are those of a `JobRequest`. Its `seed` also stands in for the chain's."""

    def __init__(self, folder, model, data_file, groups=1, **settings):
        self.folder = Path(folder)
        self.model = resolve_model(str(model))
        request = JobRequest(str(data_file), str(model), **{"seed": 0} | settings)
        all_rows, training = self.folder / "rows", self.folder / "training"
        self.prepared = prepare_job(
            Prepare(
                str(self.model.folder),
                request.data_file,
                str(all_rows),
                request.max_length,
                request.train_on_prompt,
                request.skip_bad_rows,
                request.rank,
                request.target_modules,
            )
        )
        self.spec = plan_spec(request, self.model.pin, self.prepared, groups)
        self.split_seed = digest("workbench split", request.seed)
        self.held_out_file = self.folder / "held_out"
        split_rows(all_rows, self.split_seed, {self.spec: training}, self.held_out_file)
        self.rows = read_training_rows(training, self.spec, self.split_seed)
        self._runs = itertools.count()

    def engine(self, attention="sdpa", *, kernels=None, plan=None, threads=1):
        """`attention` is for a float engine, and `kernels` and `threads` for an exact one."""
        recipe, folder, cpu = self.spec.recipe, self.model.folder, torch.device("cpu")
        if recipe.precision == Precision.EXACT:
            engine = ExactEngine(folder, cpu, threads, kernels)
        else:
            engine = FloatEngine(LoraModel(folder, recipe.precision, cpu, attention))
        engine.batcher.forced_plan = plan
        engine.set_recipe(recipe)
        return engine

    def assignment(self, adapter_file, start_file=None):
        folder = str(self.model.folder)
        return Assignment(folder, self.spec, self.split_seed, start_file, str(adapter_file))

    def train(self, engine, training=TrainingLoop, start_file=None):
        folder = self.folder / f"run-{next(self._runs)}"
        assignment = self.assignment(folder / "adapter", start_file)
        log, steps = EditedLog(folder / "log", self.spec), []
        commitment = training(engine, assignment, self.rows, log).run(steps.append)
        return Result(assignment, log, commitment, [step.loss for step in steps])

    def choose(self, engine, incentive, training=TrainingLoop, folder=None):
        """Train under an open recipe. A used `folder` resumes."""
        folder = folder or self.folder / f"run-{next(self._runs)}"
        assignment, steps = self.assignment(folder / "adapter"), []
        search = OpenRecipeTraining(engine, assignment, self.rows, folder / "log", incentive)
        commitment = search.run(training, steps.append)
        return self.as_declared(Result(assignment, None, commitment, [s.loss for s in steps]))

    def as_declared(self, result, **choice):
        """The result as verifiers see it, with any change to what its trainer declares."""
        commitment = replace(result.commitment, **choice)
        spec = as_trained(self.spec, commitment)
        log = EditedLog(Path(result.assignment.adapter_file).with_name("log"), spec)
        return Result(replace(result.assignment, spec=spec), log, commitment, result.losses)

    def open(self, result, seed, group=0):
        path = self.folder / "opening"
        write_opening(path, result.log, self.rows, group, seed)
        return path

    def check(self, engine, result, seed, group=0, opening=None, appeal_seed=None):
        """One verifier's finding."""
        form = check_form(engine, CheckForm(result.assignment))
        if form.ballot.verdict != Verdict.ACCEPTED:
            return form
        if self.spec.audit.mode != AuditMode.NONE:
            opening = str(opening or self.open(result, seed, group))
        held_out = str(self.held_out_file) if group == 0 else None
        request = CheckWork(
            result.assignment, result.commitment, group, seed, appeal_seed, opening, held_out
        )
        return check_work(engine, request)
