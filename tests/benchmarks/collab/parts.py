"""The processor time of each part of a version 1 task, from its training to one vote."""

import tempfile
from unittest.mock import patch

import torch

from node.common.config import available_cores
from node.store import opening as opening_file
from node.store.gradient_log import GradientLog
from node.worker.compute.float_engine import FloatEngine
from node.worker.handlers import check, float_audit, train
from node.worker.messages import CheckForm, CheckWork
from protocol import opening
from protocol.fold import Fold
from protocol.hashing import digest
from protocol.sampling import draw_steps
from protocol.votes import Verdict
from tests.benchmarks.common import GSM8K, MODEL, data_file, finish, say
from tests.benchmarks.stopwatch import Stopwatch
from tests.workbench import InlineLogWriter, Workbench

SEED = digest("audit benchmark")
_TIMED_STEPS = 5


class _Training(train.TrainingLoop):
    log_writer = InlineLogWriter


def measure(bench):
    watch, spec = Stopwatch(), bench.spec
    with watch.timing("loading"):
        engine = bench.engine()
    with watch.timing(
        "logging",
        (FloatEngine, "step", "training"),
        (
            Fold,
            "apply",
            "training",
        ),  # An unverified trainer needs an optimiser, a start and a file.
        (train, "start_weights", "training's ends"),
        (train, "write_adapter", "training's ends"),
    ):
        result = bench.train(engine, _Training)
    say(f"Trained {spec.steps} steps in {watch.seconds['training']:.0f} s of processor time.")
    with watch.timing(
        "opening once",
        (opening_file, "_write_blocks", "opening blocks"),
        (opening_file, "_write_steps", "opening steps"),
        (GradientLog, "gradient", "refolding"),
        (Fold, "apply", "refolding"),
    ):
        path = bench.open(result, SEED)

    order = CheckWork(
        result.assignment, result.commitment, 0, SEED, None, str(path), str(bench.held_out_file)
    )
    with watch.timing("checking once"):
        check.check_form(engine, CheckForm(result.assignment))
    step, check_step = FloatEngine.step, float_audit.check_step

    def check_then_train(engine, recipe, weights, logged, rows):
        """The machine's speed drifts, so each check is timed beside a plain step on its rows."""
        checked = check_step(engine, recipe, weights, logged, rows)
        with watch.part("steps beside checks"):
            step(engine, weights, rows)
        return checked

    with (
        patch.object(float_audit, "check_step", check_then_train),
        watch.timing(
            "checking around steps",
            (FloatEngine, "step", "redoing steps"),
            (opening, "check_blocks", "checking blocks"),
            (check._Checks, "quality", "held-out loss"),
            (check._Checks, "__init__", "checking once"),
            (check, "draw_sample", "checking once"),
        ),
    ):
        finding = check.check_work(engine, order)
    if finding.ballot.verdict != Verdict.ACCEPTED:
        raise RuntimeError(f"Honest work was not accepted: {finding.detail}")
    say(finding.detail)

    checked = draw_steps(spec.steps, spec.audit.steps, SEED)
    return {
        "steps": spec.steps,
        "checked": len(checked),
        "refolded": checked[-1],
        "seconds": {name: each for name, each in watch.seconds.items() if name},
        "adapter_bytes": 4 * spec.adapter_parameters,
    }


if __name__ == "__main__":
    torch.set_num_threads(available_cores())
    with tempfile.TemporaryDirectory() as folder:
        data = data_file(GSM8K)
        finish(measure(Workbench(folder, MODEL, data, precision="float32", steps=_TIMED_STEPS)))
