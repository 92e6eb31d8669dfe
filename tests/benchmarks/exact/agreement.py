"""Does one task give one adapter, however and wherever it is trained?"""

import json
import pickle
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from node.common.config import available_cores
from node.worker.compute.exact.cpu.targets import instruction_sets
from node.worker.compute.exact.selection import BACKEND_VARIABLE, candidates
from node.worker.environment import training_environment
from node.worker.memory_estimate import MicroBatchPlan
from tests.benchmarks.common import say
from tests.benchmarks.exact.arm import NoArmError, arm_python
from tests.benchmarks.exact.configuration import REFERENCE, Configuration
from tests.benchmarks.exact.tasks import (
    TINY_RECIPE,
    make_ragged_llama,
    smol_task,
    write_mixed_rows,
)
from tests.workbench import Workbench

ROWS_A_STEP = 2  # Emulation and the reference are slow.
BRIEF_STEPS = 5  # For what is too slow to take all the steps.
_AVX2_LIBRARIES = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
_SCALAR_LIBRARIES = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE"}


def measure_tiny(folder, options):
    model, data = make_ragged_llama(folder / "model"), write_mixed_rows(folder / "data.jsonl", 400)

    def task(name, steps):
        settings = TINY_RECIPE | {"steps": steps, "batch_size": ROWS_A_STEP}
        return Workbench(folder / name, model, data, **settings)

    whole, brief = _tiny_configurations(options.steps), {REFERENCE: Configuration(REFERENCE)}
    try:
        arm_python()
    except NoArmError as error:
        arm = f"skipped: {error}"
    else:
        arm = "emulated by qemu-user"
        whole = {"ARM, neon": Configuration("neon", is_arm=True)} | whole
        brief["ARM, reference"] = Configuration(REFERENCE, is_arm=True)

    found = compare(task("whole", options.steps), whole)
    return {key: found[key] for key in ("configurations", "steps", "distinct_hashes")} | {
        "arm": arm,
        "gpu": torch.cuda.get_device_name() if _on_gpu() else "skipped: torch finds no GPU",
        "tiny": found,
        "tiny_briefly": compare(task("brief", BRIEF_STEPS), brief),
    }


def measure_smol(folder, options):
    sets = instruction_sets()
    configurations = {name: Configuration(name) for name in (REFERENCE, "portable")}
    configurations[f"{sets[0]}, 2 threads"] = Configuration(sets[0], threads=2)
    if len(sets) > 1:
        other = "avx2" if "avx2" in sets[1:] else sets[1]
        configurations[f"{other}, recomputed"] = Configuration(other, plan=MicroBatchPlan(1, True))
    bench = smol_task(folder, steps=options.smol_steps, batch_size=ROWS_A_STEP)
    return {"smollm2": compare(bench, configurations | _on_gpu())}


def _tiny_configurations(steps):
    best, slowest = instruction_sets()[0], instruction_sets()[-1]
    return {
        REFERENCE: Configuration(REFERENCE),
        "portable": Configuration("portable"),
        "portable, AVX2 libraries, 2 threads": Configuration(
            "portable", threads=2, environment=_AVX2_LIBRARIES
        ),
        "portable, scalar libraries": Configuration("portable", environment=_SCALAR_LIBRARIES),
        **{name: Configuration(name) for name in instruction_sets()},
        f"{best}, 2 threads": Configuration(best, threads=2),
        f"{best}, 5 threads": Configuration(best, threads=5),
        f"{best}, one row a pass": Configuration(best, plan=MicroBatchPlan(1)),
        f"{best}, recomputed": Configuration(best, plan=MicroBatchPlan(4096, recomputes=True)),
        f"{best}, 2 processes": Configuration(best, processes=2),
        f"{best}, killed and resumed on {slowest}": Configuration(
            best, killed_at=steps // 2, resumed_by=Configuration(slowest)
        ),
    } | _on_gpu()


def _on_gpu():
    names = candidates(torch.device("cuda"), 1) if torch.cuda.is_available() else ()
    return {f"GPU, {name}": Configuration(name, device="cuda") for name in names}


def compare(bench, configurations):
    """Train in each configuration. They start in order, so the slowest should come first."""

    def train(name):
        started = time.monotonic()
        with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
            run = _train_apart(bench, configurations[name], Path(folder))
        run["seconds"] = round(time.monotonic() - started)
        say(f"{name}: {run['hash'][:16]} after {run['steps']} steps, in {run['seconds']} s")
        return run

    with ThreadPoolExecutor(available_cores()) as pool:
        runs = dict(zip(configurations, pool.map(train, configurations), strict=True))
    losses = {name: run.pop("losses") for name, run in runs.items()}[REFERENCE]
    tenth = max(1, len(losses) // 10)
    lengths = [row.length for step in range(bench.spec.steps) for row in bench.rows.batch(step)]
    return {
        "configurations": len(runs),
        "steps": min(run["steps"] for run in runs.values()),
        "distinct_hashes": len({run["hash"] for run in runs.values()}),
        "rows_a_step": bench.spec.recipe.batch_size,
        "row_tokens": [min(lengths), max(lengths)],
        "loss_first_and_last_tenth": [
            round(statistics.mean(some), 4) for some in (losses[:tenth], losses[-tenth:])
        ],
        "runs": runs,
    }


def _train_apart(bench, configuration, folder):
    work = folder / "work"
    assignment = bench.assignment(folder / "adapter")
    work.write_bytes(pickle.dumps((configuration, assignment, bench.folder / "training")))
    if configuration.is_arm:
        command = [*arm_python(), "-m", "tests.benchmarks.exact.train_on_arm", work]
    else:
        command = [sys.executable, "-m", "tests.benchmarks.exact.train_here", work]
    environment = training_environment() | configuration.environment
    environment[BACKEND_VARIABLE] = configuration.backend
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if done.returncode != (-signal.SIGKILL if configuration.resumed_by else 0):
        sys.exit(f"{configuration} ended with {done.returncode}:\n{done.stderr[-3000:]}")
    if not configuration.resumed_by:
        return json.loads(done.stdout.splitlines()[-1])
    run = _train_apart(bench, configuration.resumed_by, folder)
    return run | {"resumed_after": run["steps"] - len(run["losses"])}
