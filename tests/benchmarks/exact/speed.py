"""Exact training's speed and memory, by turns with our float32 and with TRL at its best found.

Every run is a fresh process with our allocator settings, and its first step is not timed.
"""

import llvmlite.binding as llvm
import torch

from node.common.config import available_cores
from node.worker.compute.exact.cpu.targets import instruction_sets
from node.worker.compute.exact.selection import BACKEND_VARIABLE, backend_tests
from protocol.adapter import initial_weights
from protocol.hashing import content_hash
from protocol.task import Precision
from tests.benchmarks.common import say
from tests.benchmarks.exact.tasks import in_precision, smol_task
from tests.benchmarks.train.processes import TRL_SETTINGS, run_apart, speed, summary

SEARCH_STEPS = 2
EVALUATED_ROWS = 4
_BFLOAT16 = {"bf16": True, "bfloat16_base": True}
# By family. Those in float32 are the fastest of `make bench-train`.
_FLOAT32 = ("packed to 512", "1 row", "2 rows, padding-free")
TRL_ON_A_CPU = {
    "float32": {name: TRL_SETTINGS[name] for name in _FLOAT32},
    "bfloat16": {
        "bf16=True, packed to 512": {"bf16": True, "packed_to": 512},
        "bfloat16 base, packed to 512": {"bfloat16_base": True, "packed_to": 512},
        "bfloat16 base, bf16=True, packed to 512": _BFLOAT16 | {"packed_to": 512},
        "bfloat16 base, bf16=True, packed to 1024": _BFLOAT16 | {"packed_to": 1024},
        "bfloat16 base, bf16=True, 1 row": _BFLOAT16 | {"micro_batch": 1},
    },
}
TRL_ON_A_GPU = {
    "bfloat16": {
        "bfloat16 base, bf16=True, 8 rows": _BFLOAT16 | {"micro_batch": 8},
        "bfloat16 base, bf16=True, 8 rows, padding-free": _BFLOAT16
        | {"micro_batch": 8, "padding_free": True},
    },
}


def measure(folder, options):
    device, steps = options.device, options.timed_steps + 1
    bench = smol_task(folder, steps=steps)
    float32 = in_precision(bench, Precision.FLOAT32)
    searched, best = _search(float32, device)
    contenders = {"exact": (bench, None), "float32": (float32, None)}
    contenders |= {f"TRL, {family}": (float32, settings) for family, settings in best.items()}
    runs = {name: [] for name in contenders}
    for _ in range(options.turns):
        for name, (task, settings) in contenders.items():
            runs[name].append(run_apart(task, steps, settings, device))
            say(f"{name}: {summary(runs[name][-1:])}")

    # One turn on another back end. Beside a GPU, this is the CPU's hash.
    other = "avx2" if "avx2" in instruction_sets() else instruction_sets()[0]
    runs[f"exact, {other}"] = [run_apart(bench, steps, variables={BACKEND_VARIABLE: other})]
    exact = [*runs["exact"], *runs[f"exact, {other}"]]
    trl = max((name for name in runs if name.startswith("TRL")), key=lambda name: speed(runs[name]))

    def ratio(ours, theirs):
        return round(speed(runs[ours]) / speed(runs[theirs]), 3) if theirs in runs else None

    def memory_ratio(theirs):
        return round(summary(runs["exact"])["peak_mb"] / summary(runs[theirs])["peak_mb"], 3)

    turns = zip(runs["exact"], runs[trl], strict=True)
    return {
        "speed_ratio": ratio("exact", trl),
        "speed_ratio_trl_float32": ratio("exact", "TRL, float32"),
        "speed_ratio_float32": ratio("exact", "float32"),
        "memory_ratio_float32": memory_ratio("float32"),
        "speed": {
            "device": device,
            "threads": available_cores(),
            "backend": backend_tests(torch.device(device), available_cores())[-1].backend,
            "against": trl,
            "ratio_by_turn": [round(speed([x]) / speed([y]), 3) for x, y in turns],
            f"ratio_of_{other}": ratio(f"exact, {other}", trl),
            "memory_ratio_trl": memory_ratio(trl),
            "distinct_hashes": len({content_hash(run["weights"].tobytes()) for run in exact}),
            "runs": {name: summary(some) for name, some in runs.items()},
            "trl_search": searched,
            **_unseen_losses(float32, runs),
            "timed_steps": options.timed_steps,
            "tokens_a_step": round(exact[0]["tokens"] / options.timed_steps),
        },
    }


def _search(bench, device):
    """Give what each of TRL's settings did, from the fastest, and each family's best."""
    families = dict(TRL_ON_A_CPU if device == "cpu" else TRL_ON_A_GPU)
    searched, best = {}, {}
    if device == "cpu" and not _has_bfloat16_instructions():
        del families["bfloat16"]
        searched["bfloat16"] = "skipped: this processor has no bfloat16 instructions"
    for family, choices in families.items():
        found = {}
        for name, settings in choices.items():
            found[name] = summary([run_apart(bench, SEARCH_STEPS, settings, device)])
            say(f"TRL's search, {name}: {found[name]}")
        searched[family] = dict(sorted(found.items(), key=lambda pair: -pair[1]["tokens_s"]))
        best[family] = choices[next(iter(searched[family]))]
    return searched, best


def _has_bfloat16_instructions():
    features = llvm.get_host_cpu_features()
    return any(features.get(name) for name in ("avx512bf16", "amx-bf16", "bf16"))


def _unseen_losses(bench, runs):
    """A contender that did other work than the rest would show here."""
    engine, after = bench.engine(), bench.spec.steps
    rows = bench.rows.batch(after)[:EVALUATED_ROWS]
    start = engine.loss(initial_weights(engine.layout, bench.spec.recipe.seed), rows)
    losses = {name: engine.loss(some[0]["weights"], rows) for name, some in runs.items()}
    spread = max(losses.values()) - min(losses.values())
    return {
        "trained_alike": spread <= 0.1 * (start - losses["float32"]),
        "unseen_loss": {name: round(loss, 5) for name, loss in ({"start": start} | losses).items()},
    }
