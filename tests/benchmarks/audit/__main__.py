"""What the audit adds to an exact task, in processor time, evidence and disk.

Three jobs run on a real devnet: a short one on GSM8K, and a long one and a fully audited one on
short rows. Only the passes through the model depend on the rows, so those alone are scaled.
"""

import argparse
import dataclasses
import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from bootstrap.devnet import ChainOptions, run_devnet
from node.models.resolve import resolve_model
from node.results.read import read_receipt
from node.runtime.devnet_plan import REQUESTER, plan_nodes
from protocol.hashing import HashStream, digest
from protocol.rules import DEVNET_TARIFF
from protocol.sampling import catch_chance
from protocol.v2.log import window_count
from protocol.v2.odds import sampled_windows
from protocol.v2.rules import DEVNET_RULES
from protocol.v2.sample import deal
from tests.benchmarks.audit import notes
from tests.benchmarks.common import GSM8K, MODEL, data_file, finish, say, wilson_interval
from tests.benchmarks.network.transfer import cpu_to_send
from tests.chains import ROOT
from tests.driver import call_json

NODES, LONG, SHORT, DRAWS = 5, 1000, 20, 20_000
SHORT_ROWS = "--batch-size", 1, "--prompt-column", "mr", "--completion-column", "ref"
EVIDENCE = "step", "blocks", "log_summary", "adapter"
# What costs the same whatever the rows are.
BOOKKEEPING = "logging", "writing evidence", "transfer", "around steps", "blocks", "delivery"


def disk_bytes(folder):
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def run_job(folder, name, data, *flags, sending_s_a_byte):
    """Return what a real job spent, with the most that it took of its trainer's disk."""
    command = ["submit", data_file(data), "--model", MODEL, "--precision", "exact", *flags]
    command += ["--seed", 0, "--home", folder / REQUESTER, "-y", "--wait", "--out", folder / name]
    blobs, peak = folder / "trainer" / "blobs", 0
    earlier = set(blobs.glob("*"))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(call_json, *command)
        while wait([running], 0.5).not_done:
            peak = max(peak, sum(map(disk_bytes, set(blobs.glob("*")) - earlier)))
    job, spent = running.result(), notes.take_totals()
    if job["verdict"] != "accepted" or job["disputes"] or job["planned_rounds"] != 1:
        sys.exit("An honest job was not accepted at once, as one task.")
    sent = sum(spent[f"sent {item}"] for item in EVIDENCE)
    spent["transfer"] = sent * sending_s_a_byte
    spent.update({"sent_mb": round(sent / 1e6), "peak_disk_mb": round(peak / 1e6)})
    say(f"{name}: {json.dumps(spent)}")
    return spent


def shares_of_training(added_s, training_s):
    return {
        "overhead": round(sum(added_s.values()) / training_s, 4),
        "parts": {name: round(each / training_s, 4) for name, each in added_s.items()},
        "training_cpu_s": round(training_s),
    }


def as_measured(spent):
    added_s = {name: spent[name] for name in ("redoing steps", "held-out rows", *BOOKKEEPING)}
    sizes = {key: spent[key] for key in ("sent_mb", "peak_disk_mb")}
    return shares_of_training(added_s, spent["training"] + spent["optimiser"]) | sizes


def scaled(gsm8k, books):
    """The figures for 1,000 steps on GSM8K, with the sample and the bookkeeping of `books`.

    A seat redoes a step by the very call that trained it, so both are given the same cost.
    """
    factor, step_s = LONG / books["calls training"], gsm8k["training"] / SHORT
    added_s = {
        "redoing steps": factor * books["calls redoing steps"] * step_s,
        "held-out rows": gsm8k["held-out rows"],
    } | {name: factor * books[name] for name in BOOKKEEPING}
    return shares_of_training(added_s, LONG * (step_s + gsm8k["optimiser"] / SHORT))


def detection(spec):
    """Real samples against a trainer who forges a tenth of the steps, and spares the first."""
    caught = 0
    for draw in range(DRAWS):
        forged = set(HashStream("forged steps", draw).choose(range(1, LONG), LONG // 10))
        seeds = [digest("draw", draw, window) for window in range(window_count(spec))]
        shares = deal(spec, LONG, seeds, diverged=False)
        caught += any(forged.intersection(share.steps) for share in shares)
    return {
        "detection_10pct": caught / DRAWS,
        "detection_interval": wilson_interval(caught, DRAWS),
        "detection_of_the_best_spread": catch_chance(sampled_windows(spec, LONG), LONG // 10),
    }


def measure(folder, short_only):
    sample = folder / "sample"
    sample.write_bytes(os.urandom(10**7))  # The size of one step's evidence.
    cost = {"sending_s_a_byte": cpu_to_send(sample) / 10**7}
    os.environ.update({"PYTHONPATH": str(ROOT), notes.VARIABLE: str(folder / "notes")})
    members = [
        dataclasses.replace(member, module=f"{__package__}.peer")
        for member in plan_nodes(folder, NODES, [MODEL])
    ]
    with run_devnet(folder, members, DEVNET_RULES, DEVNET_TARIFF, ChainOptions(None), say):
        gsm8k = run_job(folder, "short", GSM8K, "--steps", SHORT, **cost)
        if short_only:
            return {"twenty_steps": as_measured(gsm8k)}
        e2e = "e2e_devset.csv", *SHORT_ROWS
        full = run_job(folder, "full", *e2e, "--steps", 2 * SHORT, "--audit", "full", **cost)
        long = run_job(folder, "long", *e2e, "--steps", LONG, **cost)
    return (
        scaled(gsm8k, long)
        | {key: long[key] for key in ("sent_mb", "peak_disk_mb")}
        | detection(read_receipt(folder / "long").course.whole)
        | {
            "full_audit": scaled(gsm8k, full),
            "twenty_steps": as_measured(gsm8k),
            "short_rows": as_measured(long),
            "short_rows_full_audit": as_measured(full),
        }
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short-only", action="store_true", help="run only the job on GSM8K")
    options = parser.parse_args()
    resolve_model(MODEL)
    with tempfile.TemporaryDirectory() as name:
        finish(measure(Path(name), options.short_only))
