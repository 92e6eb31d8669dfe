"""The float32 trainer, logging and hashing, against TRL's SFTTrainer at the best settings found.

Every run is a fresh process, on the same rows from the same start. Its first step is not timed.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import torch

from node.common.config import available_cores
from protocol.adapter import initial_weights
from protocol.task import Precision
from tests.benchmarks.common import data_file, finish, say
from tests.benchmarks.train.processes import TRL_SETTINGS, run_apart, speed, summary
from tests.workbench import Workbench

MODEL = "HuggingFaceTB/SmolLM2-135M"
SEARCH_STEPS = 3
EVALUATED_ROWS = 16
WIKITEXT_SEARCH = 3  # So many of GSM8K's best settings are tried again.


def search(bench, names):
    found = {}
    for name in names:
        found[name] = summary([run_apart(bench, SEARCH_STEPS, TRL_SETTINGS[name])])
        say(f"TRL, {name}: {found[name]}")
    return dict(sorted(found.items(), key=lambda pair: -pair[1]["tokens_s"]))


def against_leanest(bench, comparison):
    """TRL's setting of least memory, run for as many steps as ours: the peak follows the rows."""
    searched = comparison["trl_search"]
    name = min(searched, key=lambda each: searched[each]["peak_mb"])
    leanest = summary([run_apart(bench, bench.spec.steps, TRL_SETTINGS[name])])
    return {
        "memory_ratio_leanest": round(comparison["ours"]["peak_mb"] / leanest["peak_mb"], 3),
        "trl_leanest": leanest | {"settings": name},
    }


def compare(bench, names, rounds):
    searched = search(bench, names)
    best, steps = next(iter(searched)), bench.spec.steps
    ours, theirs = [], []
    for _ in range(rounds):
        for runs, settings in ((ours, None), (theirs, TRL_SETTINGS[best])):
            runs.append(run_apart(bench, steps, settings))
            say(f"{'TRL' if settings else 'ours'}: {summary(runs[-1:])}")

    engine = bench.engine()
    start = initial_weights(engine.layout, bench.spec.recipe.seed)
    seen = {index for step in range(steps) for index in bench.rows.split.batch(step)}
    unseen = [row for index, row in bench.rows.tree.rows.items() if index not in seen]
    ends = {"start": start, "ours": ours[0]["weights"], "trl": theirs[0]["weights"]}
    losses = {name: engine.loss(each, unseen[:EVALUATED_ROWS]) for name, each in ends.items()}
    if abs(losses["ours"] - losses["trl"]) > 0.1 * abs(losses["start"] - losses["trl"]):
        sys.exit(f"The two did not train alike: {losses}")
    timed = [row for step in range(1, steps) for row in bench.rows.batch(step)]
    return {
        "speed_ratio": round(speed(ours) / speed(theirs), 3),
        "by_round": [round(speed([x]) / speed([y]), 3) for x, y in zip(ours, theirs, strict=True)],
        "memory_ratio": round(summary(ours)["peak_mb"] / summary(theirs)["peak_mb"], 3),
        "ours": summary(ours),
        "trl": summary(theirs) | {"settings": best},
        "trl_search": searched,
        "unseen_loss": {name: round(loss, 5) for name, loss in losses.items()},
        "steps": steps,
        "tokens_a_step": round(ours[0]["tokens"] / (steps - 1)),
        "gflop_s": round(needed_flops(engine, timed) / ours[0]["tokens"] * speed(ours) / 1e9, 1),
    }


def needed_flops(engine, rows):
    """The matrix products that a step cannot do without, attention's causal half among them."""
    config = engine.model.module.config
    head = config.vocab_size * config.hidden_size
    layers = engine.model.base_parameter_count - head * (1 if config.tie_word_embeddings else 2)
    attention = config.num_hidden_layers * config.hidden_size
    return sum(
        row.length * (4 * layers + 6 * engine.layout.size + 6 * attention * row.length)
        + 4 * head * int(row.labelled.sum())
        for row in rows
    )


def matmul_peak_flops():
    """The best single product, of several sizes, through either of torch's libraries."""
    torch.set_num_threads(available_cores())
    best = 0.0
    for size in (1024, 2048, 3072):
        factor = torch.randn(size, size)
        for operand in (factor, factor.to_mkldnn()):
            for _ in range(6):
                started = time.perf_counter()
                torch.nn.functional.linear(operand, operand)
                best = max(best, 2 * size**3 / (time.perf_counter() - started))
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    files = data_file("gsm8k_train_first3000.jsonl"), data_file("wikitext2_valid.txt")
    settings = {"steps": options.steps, "precision": Precision.FLOAT32}
    with tempfile.TemporaryDirectory() as folder:
        bench = Workbench(Path(folder) / "gsm8k", MODEL, files[0], **settings)
        gsm8k = compare(bench, TRL_SETTINGS, options.rounds)
        gsm8k |= against_leanest(bench, gsm8k)
        peak = matmul_peak_flops() / 1e9
        bench = Workbench(Path(folder) / "wikitext", MODEL, files[1], **settings)
        names = list(gsm8k["trl_search"])[:WIKITEXT_SEARCH]
        wikitext = compare(bench, names, max(1, options.rounds // 2))
    finish(
        {
            "speed_ratio": gsm8k["speed_ratio"],
            "speed_ratio_range": [min(gsm8k["by_round"]), max(gsm8k["by_round"])],
            "memory_ratio": gsm8k["memory_ratio"],
            "memory_ratio_leanest": gsm8k["memory_ratio_leanest"],
            "share_of_matmul_peak": round(gsm8k["gflop_s"] / peak, 3),
            "speed_ratio_wikitext": wikitext["speed_ratio"],
            "matmul_peak_gflop_s": round(peak, 1),
            "threads": available_cores(),
            "gsm8k": gsm8k,
            "wikitext": wikitext,
        }
    )


if __name__ == "__main__":
    main()
