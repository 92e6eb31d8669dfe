"""The processor time of each part of one real task, from its training to one verifier's vote."""

import shutil
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from node.common.files import read_frame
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
from tests.benchmarks.common import peak_rss_mb, say
from tests.benchmarks.network.transfer import cpu_to_send
from tests.workbench import InlineLogWriter

SEED = digest("audit benchmark")


class Stopwatch:
    """Each second of the process's threads goes to the innermost part that is running."""

    def __init__(self):
        self.seconds, self.calls = Counter(), Counter()
        self._running, self._since = [None], 0.0

    @contextmanager
    def part(self, name):
        self._book()
        self._running.append(name)
        self.calls[name] += 1
        try:
            yield
        finally:
            self._book()
            self._running.pop()

    @contextmanager
    def timing(self, name, *inner):
        """`inner` holds an owner, the name of its function, and the part that this is."""
        with ExitStack() as stack:
            for owner, function, part in inner:
                stack.enter_context(
                    patch.object(owner, function, self.part(part)(getattr(owner, function)))
                )
            stack.enter_context(self.part(name))
            yield

    def _book(self):
        now = time.process_time()
        self.seconds[self._running[-1]] += now - self._since
        self._since = now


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
    training_peak_mb = peak_rss_mb()
    say(f"Trained {spec.steps} steps in {watch.seconds['training']:.0f} s of processor time.")
    with watch.timing(
        "opening once",
        (opening_file, "_write_blocks", "opening blocks"),
        (opening_file, "_write_steps", "opening steps"),
        (GradientLog, "gradient", "refolding"),
        (Fold, "apply", "refolding"),
    ):
        path = bench.open(result, SEED)
    sending_s = cpu_to_send(path)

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

    tokens = [sum(row.length for row in bench.rows.batch(step)) for step in range(spec.steps)]
    checked = draw_steps(spec.steps, spec.audit.steps, SEED)
    measured = {
        "steps": spec.steps,
        "training_peak_mb": training_peak_mb,
        "checked": len(checked),
        "refolded": checked[-1],
        "tokens": sum(tokens),
        "checked_tokens": sum(tokens[step] for step in checked),
        "seconds": {name: each for name, each in watch.seconds.items() if name},
        "sending_s_a_byte": sending_s / path.stat().st_size,
        "log_bytes": (result.log._folder / "steps").stat().st_size,
        "adapter_bytes": 4 * spec.adapter_parameters,
        "opening_bytes": path.stat().st_size,
        "block_bytes": _block_bytes(path, spec),
        "forged_rejected": _forgeries_rejected(bench, engine, result.log),
    }
    shutil.rmtree(result.log._folder)
    return measured


def _block_bytes(path, spec):
    limit = opening.max_frame_bytes(spec)
    with path.open("rb") as file:
        read_frame(file, opening.OpeningHeader, limit)
        for _ in range(spec.steps):
            read_frame(file, opening.BlockOpening, limit)
        return file.tell()


def _forgeries_rejected(bench, engine, log):
    """A skipped step, logged as the one before it. Only where the slow path is cheap."""
    if bench.spec.recipe.batch_size > 1:
        return []
    steps = [10, 40]
    return [
        float_audit.check_step(
            engine, bench.spec.recipe, weights, log.gradient(step - 1), bench.rows.batch(step)
        ).share
        > 1
        for step, weights in zip(steps, log.weights_before(steps), strict=True)
    ]
