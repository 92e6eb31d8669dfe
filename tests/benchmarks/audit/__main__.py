"""What verification adds to a task, in processor time, evidence and disk.

The parts are timed on a short task and scaled. A real 1,000-step task on short rows then shows
how well that scaling holds. A group's verifiers do the same work, so one is timed and tripled.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from node.common.config import available_cores
from node.worker.environment import training_environment
from protocol.hashing import HashStream, digest
from protocol.sampling import default_audit_steps, draw_steps
from tests.benchmarks.common import data_file, finish, say, wilson_interval

MODEL = "HuggingFaceTB/SmolLM2-135M"
VERIFIERS, LONG, DRAWS = 3, 1000, 20_000


def scaled(found, steps):
    """Processor seconds and bytes for a task of `steps` like the measured ones."""
    seconds, checked = found["seconds"], default_audit_steps(steps)
    by_step, by_check = steps / found["steps"], checked / found["checked"]
    checked_tokens = checked * found["tokens"] / found["steps"]
    step_bytes = found["opening_bytes"] - found["block_bytes"]
    opening_bytes = found["block_bytes"] * by_step + step_bytes * by_check
    last_checked = steps * (checked - 1) / checked  # On average.
    # How much slower the machine was while it checked than while it trained.
    drift = seconds["steps beside checks"] / found["checked_tokens"] * found["tokens"]
    drift /= seconds["training"]
    each_verifier = {
        "step_checks": seconds["redoing steps"] / drift * checked_tokens / found["checked_tokens"]
        + seconds["checking around steps"] * by_check,
        "block_checks": seconds["checking blocks"] * by_step + seconds["checking once"],
        "held_out": seconds["held-out loss"] / drift,
        "transfer": found["sending_s_a_byte"] * (opening_bytes + found["adapter_bytes"]),
    }
    added = {
        "logging": seconds["logging"] * by_step,
        "opening": seconds["opening once"]
        + seconds["opening blocks"] * by_step
        + seconds["opening steps"] * by_check
        + seconds["refolding"] * last_checked / found["refolded"],
    } | {name: VERIFIERS * each for name, each in each_verifier.items()}
    training_s = seconds["training"] * by_step
    return {
        "steps": steps,
        "overhead": round(sum(added.values()) / training_s, 4),
        "parts": {name: round(each / training_s, 4) for name, each in added.items()},
        "drift": round(drift, 3),
        "loading_share": round(VERIFIERS * seconds["loading"] / training_s, 4),
        "training_cpu_s": round(training_s),
        "added_cpu_s": round(sum(added.values()), 1),
        "evidence_mb": round(opening_bytes / 1e6),
        "log_mb": round(found["log_bytes"] * by_step / 1e6),
    }


def unscaled(found):
    """A task's own totals, with nothing worked out but the other two verifiers."""
    seconds = found["seconds"]
    trainers = ("logging", "opening once", "opening blocks", "opening steps", "refolding")
    verifiers = ("checking once", "checking blocks", "checking around steps", "redoing steps")
    sending_s = found["sending_s_a_byte"] * (found["opening_bytes"] + found["adapter_bytes"])
    each_s = sum(seconds[name] for name in (*verifiers, "held-out loss")) + sending_s
    added_s = sum(seconds[name] for name in trainers) + VERIFIERS * each_s
    return {
        "overhead": round(added_s / seconds["training"], 4),
        "training_cpu_s": round(seconds["training"]),
        "added_cpu_s": round(added_s, 1),
        "evidence_mb": round(found["opening_bytes"] / 1e6),
        "log_mb": round(found["log_bytes"] / 1e6),
    }


def detection():
    """Real draws against a trainer who forges a tenth of the steps, and spares the first."""
    forged = set(HashStream("forged steps").choose(range(1, LONG), LONG // 10))
    samples = (draw_steps(LONG, default_audit_steps(LONG), digest("draw", n)) for n in range(DRAWS))
    caught = sum(not forged.isdisjoint(sample) for sample in samples)
    return caught / DRAWS, wilson_interval(caught, DRAWS)


def measure_apart(name, **settings):
    """In a process with a worker's environment."""
    command = [sys.executable, "-m", __package__, "--one", json.dumps([name, settings])]
    environment = training_environment() | {"HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE", "0")}
    found = json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
    say(json.dumps(found))
    return found


def measure_here(name, settings):
    import torch

    from tests.benchmarks.audit.parts import measure
    from tests.workbench import Workbench

    torch.set_num_threads(available_cores())
    with tempfile.TemporaryDirectory() as folder:
        bench = Workbench(Path(folder), MODEL, data_file(name), precision="float32", **settings)
        finish(measure(bench))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50, help="that are timed and then scaled")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        return measure_here(*json.loads(options.one))
    timed = {"steps": options.steps, "audit_steps": 15}
    short_rows = {"batch_size": 1, "prompt_column": "mr", "completion_column": "ref"}
    gsm8k = measure_apart("gsm8k_train_first3000.jsonl", **timed)
    brief = measure_apart("e2e_devset.csv", **timed, **short_rows)
    whole = measure_apart("e2e_devset.csv", steps=LONG, **short_rows)
    if not all(brief["forged_rejected"] + whole["forged_rejected"]):
        sys.exit("A forged step passed its check, so drawing one would not catch it.")

    long_task, (caught, interval) = scaled(gsm8k, LONG), detection()
    return finish(
        {key: long_task[key] for key in ("overhead", "evidence_mb", "log_mb")}
        | {
            "detection_10pct": caught,
            "detection_interval": interval,
            "scaled_from_steps": options.steps,
            "tokens_a_step": round(gsm8k["tokens"] / gsm8k["steps"]),
            "training_peak_mb": gsm8k["training_peak_mb"],
            "by_length": [scaled(gsm8k, steps) for steps in (20, 100, 300, LONG)],
            "short_rows": {"scaled": scaled(brief, LONG), "real": unscaled(whole)},
        }
    )


if __name__ == "__main__":
    main()
