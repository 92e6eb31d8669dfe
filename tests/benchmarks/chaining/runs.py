"""A job's tasks, run one after another in one process by the product's own training."""

import json
import random
import shutil
import time

import numpy as np
from msgspec.structs import replace

from node.store.gradient_log import GradientLog
from node.store.row_files import TrainingRows, read_held_out_rows
from node.worker.handlers.train import TrainingLoop
from node.worker.messages import Assignment
from protocol.adapter import initial_weights, read_adapter, write_adapter
from protocol.job_plan import JobPlan
from protocol.rows import Split
from tests.benchmarks.cheats.rows import SMOL, descriptions
from tests.workbench import InlineLogWriter, Workbench

ROWS = 960  # The fewest that hold out the most rows, 48.


class _Training(TrainingLoop):
    log_writer = InlineLogWriter


def write_restaurants(path, seed):
    chosen = random.Random(seed).sample(descriptions()[:2000], ROWS)
    rows = ({"prompt": prompt, "completion": completion} for prompt, completion in chosen)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


class Runs:
    """Every run has the same rows, held-out rows and start. `steps` are those of all trainers."""

    def __init__(self, folder, seed, model=SMOL, **settings):
        folder.mkdir(parents=True, exist_ok=True)
        data = write_restaurants(folder / "rows.jsonl", seed)
        settings = {"precision": "float32"} | settings
        self.bench = bench = Workbench(folder, model, data, seed=seed, **settings)
        self.engine = bench.engine()
        self.layout = self.engine.layout
        self.start = initial_weights(self.layout, seed)
        self._held_out = read_held_out_rows(bench.held_out_file, bench.spec, bench.split_seed)
        self._trained = {}
        self.loss_before = self.engine.loss(self.start, self._held_out)

    def gain(self, weights):
        return 1 - self.engine.loss(weights, self._held_out) / self.loss_before

    def course(self, rounds=1, trainers=1):
        spec = self.bench.spec
        steps = spec.steps // trainers
        warmup_steps = -(-spec.recipe.warmup_steps // trainers)
        recipe = replace(spec.recipe, total_steps=steps, warmup_steps=warmup_steps)
        audit = replace(spec.audit, steps=min(spec.audit.steps, steps))
        return JobPlan(replace(spec, steps=steps, recipe=recipe, audit=audit), rounds, trainers)

    def run(self, course, merge=None):
        """The last adapter, and the seconds that it would take with a machine for each trainer."""
        weights, seconds = self.start, 0.0
        for round_ in range(course.rounds):
            pieces = [course.task_spec(round_, shard) for shard in range(course.trainers)]
            ends, times = zip(*(self._train(piece, weights) for piece in pieces), strict=True)
            weights = merge(self.layout, weights, ends) if merge else ends[0]
            seconds += max(times)
        return weights, seconds

    def _train(self, spec, start):
        """Candidates for the merge share their first round."""
        if not np.array_equal(start, self.start):
            return self._train_anew(spec, start)
        if spec not in self._trained:
            self._trained[spec] = self._train_anew(spec, start)
        return self._trained[spec]

    def _train_anew(self, spec, start):
        bench, folder = self.bench, self.bench.folder / "task"
        folder.mkdir()
        (folder / "start").write_bytes(write_adapter(self.layout, start))
        files = str(folder / "start"), str(folder / "end")
        assignment = Assignment(str(bench.model.folder), spec, bench.split_seed, *files)
        split = Split(spec, bench.rows.groups, bench.split_seed)
        rows = TrainingRows(bench.rows.groups, split, bench.rows.tree)
        began = time.process_time()
        _Training(self.engine, assignment, rows, GradientLog(folder / "log", spec)).run(
            lambda _: None
        )
        seconds = time.process_time() - began
        end = read_adapter(self.layout, (folder / "end").read_bytes())
        shutil.rmtree(folder)
        return end, seconds
