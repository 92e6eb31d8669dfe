"""From `peertune submit` to the adapter on disk, less training and the slowest verifier's checks.

Nine real nodes on the embedded chain. Jobs run until the draw has warmed every verifier's worker.
"""

import argparse
import dataclasses
import json
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from itertools import islice
from pathlib import Path

from bootstrap.devnet import ChainOptions, fitted_rules, run_devnet
from node.models.resolve import resolve_model
from node.runtime.devnet_plan import REQUESTER, plan_nodes, verifiers_among
from protocol import rules as rules_v1
from protocol.rules import DEVNET_TARIFF
from protocol.v2 import rules as rules_v2
from tests.benchmarks.common import GSM8K, MODEL, data_file, finish, say
from tests.chains import ROOT
from tests.end_to_end.network import run_json

NODES, MAX_JOBS, ROWS = 9, 16, 40


def run_job(folder, number):
    notes, out = Path(os.environ["LATENCY_NOTES"]), folder / f"adapter-{number}"
    notes.write_text("")
    workers_before = len(list(folder.glob("*/worker.log")))
    started = time.time()
    run_json(
        *("submit", folder / "rows.jsonl", "--model", MODEL, "--home", folder / REQUESTER),
        *("--steps", 3, "--batch-size", 1, "--precision", "float32"),
        *("-y", "--wait", "--out", out),
    )
    total_s = time.time() - started
    if not (out / "adapter_model.safetensors").exists():
        sys.exit("A job ended without an adapter.")
    noted = [json.loads(line) for line in notes.read_text().splitlines()]
    busy_s = {"training": Counter(), "checking": Counter()}
    for kind, worker, start, end in noted:
        busy_s[kind][worker] += end - start
    job = {f"{kind}_s": max(by_worker.values()) for kind, by_worker in busy_s.items()}
    job |= {"total_s": total_s, "protocol_s": total_s - sum(job.values())}
    job["before_training_s"] = min(start for *_, start, _ in noted) - started
    job["after_checking_s"] = started + total_s - max(end for *_, end in noted)
    is_warm = len(list(folder.glob("*/worker.log"))) == workers_before
    job = {key: round(value, 1) for key, value in job.items()} | {"warm": is_warm}
    say(json.dumps(job))
    return job


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=5, help="warm ones to measure")
    parser.add_argument("--market-version", type=int, choices=(1, 2), default=2)
    options = parser.parse_args()
    resolve_model(MODEL)
    jobs = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with data_file(GSM8K).open() as rows:
            (folder / "rows.jsonl").write_text("".join(islice(rows, ROWS)))
        os.environ.update(PYTHONPATH=str(ROOT), LATENCY_NOTES=str(folder / "notes"))
        members = [
            dataclasses.replace(member, module="tests.benchmarks.latency.peer")
            for member in plan_nodes(folder, NODES, [MODEL])
        ]
        preset = (rules_v1, rules_v2)[options.market_version - 1].DEVNET_RULES
        rules = fitted_rules(preset, verifiers_among(NODES))
        with run_devnet(folder, members, rules, DEVNET_TARIFF, ChainOptions(None), say):
            while sum(job["warm"] for job in jobs) < options.jobs and len(jobs) < MAX_JOBS:
                jobs.append(run_job(folder, len(jobs)))
    warm = [job["protocol_s"] for job in jobs if job["warm"]]
    finish(
        {
            "protocol_s": statistics.median(warm),
            "slowest_warm_s": max(warm),
            "first_job_s": jobs[0]["protocol_s"],
            "jobs": jobs,
        }
    )


if __name__ == "__main__":
    main()
