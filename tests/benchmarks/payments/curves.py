"""Effort-to-quality curves, from real training by the product's own loop."""

import json
import random
import tempfile
from pathlib import Path

import torch
import transformers
from msgspec.structs import replace

from node.store.gradient_log import GradientLog
from node.worker.handlers.adapters import start_weights
from node.worker.handlers.lr_search import probe_rates, validation_rows
from node.worker.handlers.train import TrainingLoop
from protocol.jsonform import to_json
from protocol.open_recipe import pinned
from tests.benchmarks.common import data_file, say
from tests.benchmarks.payments.jobs import CHECKPOINTS, RATES_NANO, STEPS
from tests.workbench import Workbench

MODEL = "distilbert/distilgpt2"
PROBE_STEPS = (1, 2)  # All that the stock trainer affords on a task this short.
SCORED_ROWS = 32
_TEXTS = 600  # Enough rows for 48 to be held out, as in any larger job.
_TOKENS = 16


def _some(texts):
    whole = sorted({text.strip() for text in texts if len(text.split()) >= _TOKENS})
    return [{"text": text} for text in random.Random(0).sample(whole, _TEXTS)]


def _wikitext():
    return _some(data_file("wikitext2_valid.txt").read_text().splitlines())


def _gsm8k():
    lines = data_file("gsm8k_train_first3000.jsonl").read_text().splitlines()
    return _some(json.loads(line)["question"] for line in lines)


DATA_SETS = {"WikiText-2": _wikitext, "GSM8K": _gsm8k}


def measure_curves():
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    data_sets = {name: read() for name, read in DATA_SETS.items()}
    return {name: _measure_job(name, rows) for name, rows in data_sets.items()}


def _measure_job(name, texts):
    """Every loss is a row's own, on rows that no step trains on, so that they can be resampled."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "data.jsonl"
        file.write_text("".join(json.dumps(row) + "\n" for row in texts))
        size = {"steps": STEPS, "batch_size": 4, "max_length": _TOKENS}
        bench = Workbench(folder, MODEL, file, precision="float32", **size)
        engine = bench.engine()
        scored, unseen_steps = validation_rows(bench.spec, bench.rows, SCORED_ROWS)
        assert unseen_steps == STEPS
        start = start_weights(engine.layout, bench.assignment("unused"))
        job = {"spec": to_json(bench.spec), "before": engine.row_losses(start, scored)}
        job["probes"] = [
            [rate, steps, None if end is None else engine.row_losses(end, scored)]
            for steps in PROBE_STEPS
            for rate, end in probe_rates(engine, bench.spec, bench.rows, start, RATES_NANO, steps)
        ]
        job["runs"] = []
        for rate in RATES_NANO:
            losses = _train(bench, engine, rate, scored)
            job["runs"].append([rate, losses])
            gains = (f"{1 - sum(each) / sum(job['before']):.1%}" for each in losses)
            say(f"{name} at {rate / 1e9:.1e}: {' '.join(gains)}")
    return job


def _train(bench, engine, rate_nano, scored):
    losses = []

    def score(steps, weights):
        if steps in CHECKPOINTS:
            losses.append(engine.row_losses(weights, scored))
        return False

    with tempfile.TemporaryDirectory() as folder:
        spec = pinned(bench.spec, STEPS, rate_nano)
        assignment = replace(bench.assignment(Path(folder) / "adapter"), spec=spec)
        log = GradientLog(Path(folder), spec)
        TrainingLoop(engine, assignment, bench.rows, log).run(lambda _: None, score)
        score(len(log), log.load("end"))
    assert len(losses) == len(CHECKPOINTS), "the run diverged"
    return losses
