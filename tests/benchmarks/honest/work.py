"""What one machine does: train, or audit while its step checks are noted."""

import itertools
from dataclasses import dataclass
from functools import cache
from unittest.mock import patch

import torch
import transformers

from node.store.row_files import read_training_rows
from node.worker.compute.devices import pick_device
from node.worker.compute.exact.engine import ExactEngine
from node.worker.compute.exact.selection import candidates
from node.worker.compute.float_engine import FloatEngine
from node.worker.compute.fused import products
from node.worker.compute.lora_model import LoraModel
from node.worker.handlers import float_audit
from node.worker.handlers.exact_audit import ExactAudit
from node.worker.messages import Finding
from protocol.tolerance import tensor_distances
from tests.workbench import Workbench


class TravellingWorkbench(Workbench):
    """The rows cannot be pickled, so each process reads them again."""

    def __getstate__(self):
        return vars(self) | {"rows": None, "_runs": None}

    def __setstate__(self, state):
        vars(self).update(state, _runs=itertools.count())
        self.rows = read_training_rows(self.folder / "training", self.spec, self.split_seed)


@dataclass(frozen=True)
class Audit:
    finding: Finding
    shares: list[float]
    slow_steps: int
    tensor_distance: float  # The largest, between the log and this machine's own gradient.
    mean_distance: float
    instruction_set: str


def train(machine, bench):
    return bench.train(_engine(machine, bench))


def audit(machine, bench, result, seed):
    return (_exact_audit if machine.exact_backend else _float_audit)(machine, bench, result, seed)


def _exact_audit(machine, bench, result, seed):
    compare_step, shares = ExactAudit.compare_step, []

    def noting_comparison(*arguments):
        comparison = compare_step(*arguments)
        shares.append(comparison.share)
        return comparison

    with patch.object(ExactAudit, "compare_step", noting_comparison):
        finding = bench.check(_engine(machine, bench), result, seed)
    distance = max(shares, default=0.0)  # Zero, or infinite if any bit differs.
    return Audit(finding, shares, 0, distance, distance, f"exact, {machine.exact_backend}")


def _float_audit(machine, bench, result, seed):
    check_step, fast_share = float_audit.check_step, float_audit.fast_share
    checks, largest, means = [], [0.0], [0.0]

    def noting_check(*arguments):
        checks.append(check_step(*arguments))
        return checks[-1]

    def noting_distances(*arguments):
        distances = tensor_distances(*arguments)
        if distances.any():
            largest.append(float(distances.max()))
            means.append(float(distances[distances > 0].mean()))
        return fast_share(*arguments)

    with patch.multiple(float_audit, check_step=noting_check, fast_share=noting_distances):
        finding = bench.check(_engine(machine, bench), result, seed)
    return Audit(
        finding,
        [each.share for each in checks],
        sum(each.took_slow_path for each in checks),
        max(largest),
        max(means),
        "CUDA" if machine.kernels == "cuda" else torch.backends.cpu.get_cpu_capability(),
    )


def check_with_a_row_missing(machine, bench, result):
    """The control: a bound wide enough for anything would convict nobody either."""
    engine, step = _engine(machine, bench), len(result.log) - 1
    (weights,), rows = result.log.weights_before([step]), bench.rows.batch(step)
    forged = engine.step(weights, rows[:-1]).gradient
    if machine.exact_backend:
        return ExactAudit(engine, []).compare_step(step, weights, forged, rows).share
    return float_audit.check_step(engine, bench.spec.recipe, weights, forged, rows).share


def _engine(machine, bench):
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(machine.threads)
    if machine.kernels in ("avx2", "scalar"):  # As off x86, and so that their MKL settings count.
        products._HAS_ONEDNN = False
    device = pick_device("cuda" if machine.kernels == "cuda" else "cpu")
    folder, precision = bench.model.folder, bench.spec.recipe.precision
    if machine.exact_backend:
        kernels = _exact_kernels(device, machine.threads, machine.exact_backend)
        engine = ExactEngine(folder, device, machine.threads, kernels)
    else:
        engine = FloatEngine(LoraModel(folder, precision, device, machine.attention))
    engine.batcher.max_pass_tokens = machine.micro_batch_tokens
    engine.set_recipe(bench.spec.recipe)
    return engine


@cache
def _exact_kernels(device, threads, backend):
    return candidates(device, threads)[backend]()
