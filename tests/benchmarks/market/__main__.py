"""Real jobs through real nodes, gossip and chain, with half of the trainers unreliable."""

import argparse
import csv
import json
import os
import random
import statistics
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from bootstrap.devnet import ChainOptions, run_devnet
from node.chain.follower import reader_for
from node.client.http import NodeClient
from node.models.resolve import resolve_model
from node.results.verify import verify_folder
from node.runtime.devnet_plan import devnet_node
from node.runtime.joining import FAUCET_WEI
from node.store.home import Home
from node.wallet.history import read_history
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF
from tests.adversaries.conduct import set_conduct
from tests.benchmarks.common import data_file, finish, say
from tests.benchmarks.market.books import errors_wei, read_state
from tests.chains import ROOT, wait_until

MODEL = "EleutherAI/pythia-14m"
ROWS = 20
JOBS_AT_ONCE = 2  # For each requester.
SETTINGS = {"steps": 3, "batch_size": 1, "rank": 4, "learning_rate": 2e-3, "precision": "float32"}
# The unreliable trainers undercut the others, so price alone would always pick them.
NODES = {
    "requester-a": ["--verifier"],
    "requester-b": ["--verifier", "--trainer"],
    "requester-c": ["--verifier"],
    "reliable-1": ["--verifier", "--trainer"],
    "reliable-2": ["--verifier", "--trainer"],
    "unreliable-1": ["--trainer", "--price", "7"],
    "unreliable-2": ["--trainer", "--price", "7"],
    "unreliable-3": ["--trainer", "--price", "7"],
}
FAILS_PERCENT = {"unreliable-1": 50, "unreliable-2": 75, "unreliable-3": 100}
# Five verifiers leave no seats to spare for an appeal.
RULES = replace(DEVNET_RULES, appeal_size=0)


def write_data(folder, count):
    """Each job has rows of its own, of about 64 tokens."""
    with data_file("e2e_devset.csv").open(newline="", encoding="utf-8") as file:
        answers = {row["mr"]: row["ref"] for row in csv.DictReader(file)}
    rows = [
        json.dumps({"prompt": prompt, "completion": answer}) + "\n"
        for prompt, answer in answers.items()
        if 200 <= len(prompt) + len(answer) <= 270
    ]
    chance, paths = random.Random(0), [folder / f"job-{n}.jsonl" for n in range(count)]
    for path in paths:
        path.write_text("".join(chance.sample(rows, ROWS)))
    return paths


def run_job(home, path):
    client, started = NodeClient(Home(home)), time.monotonic()
    job = client.post("/jobs", {"data_file": str(path), "model": MODEL, **SETTINGS})["job"]
    client.post(f"/jobs/{job}/start")
    seen, ended = 0, False
    while not ended:
        page = client.get(f"/jobs/{job}/lines?start={seen}")
        seen, ended = seen + len(page["lines"]), page["ended"]
    summary = client.get(f"/jobs/{job}") | {"seconds": time.monotonic() - started}
    say(f"{path.stem}: {summary['verdict']} after {len(summary['choices'])} trainer(s)")
    return summary


def revive(devnet, members, stop):
    """Restarts a crashed node once the task that it crashed on has moved on without it."""
    reader, state = reader_for(devnet.network), None
    while not stop.wait(3):
        state = read_state(reader, devnet.network, state)
        for each in members:
            marker = each.home / "crashed"
            task = marker.exists() and state.tasks.get(bytes.fromhex(marker.read_text()))
            if task and task.trainer != each.address:
                marker.unlink()
                devnet.start([each])


def run_market(devnet, members, paths):
    homes = [each.home for each in members if each.home.name.startswith("requester")]
    pools, stop = [ThreadPoolExecutor(JOBS_AT_ONCE) for _ in homes], threading.Event()
    with ThreadPoolExecutor(1) as minder:
        reviving = minder.submit(revive, devnet, members, stop)
        try:
            jobs = [
                pools[at % len(homes)].submit(run_job, homes[at % len(homes)], path)
                for at, path in enumerate(paths)
            ]
            return [job.result() for job in jobs]
        finally:
            stop.set()
            for pool in pools:
                pool.shutdown(wait=False, cancel_futures=True)
            reviving.result()


def is_complete(job, home):
    """Accepted, with an adapter in hand whose receipt holds against the chain."""
    if job["verdict"] != "accepted":
        return False
    return verify_folder(Path(job["result"]), Home(home), None, offline=False)["checked_on_chain"]


def figures(jobs, members):
    names = {each.address: each.home.name for each in members}
    tasks = [task for job in jobs for task in (*job["earlier_tasks"], job)]
    failures = Counter(attempt["lapse"] for task in tasks for attempt in task["attempts"])
    failures.update(task["outcome"] for job in jobs for task in job["earlier_tasks"])
    hired = [[names[choice["trainer"]] for choice in job["choices"]] for job in jobs]
    third = -(-len(jobs) // 3)
    gains = [1 - job["loss_after"] / job["loss_before"] for job in jobs if job["loss_before"]]
    return {
        "failed_attempts": dict(failures),
        "assignments": dict(Counter(name for each in hired for name in each)),
        "unreliable_hired_by_third": [
            sum(name in FAILS_PERCENT for each in hired[at : at + third] for name in each)
            for at in range(0, len(jobs), third)
        ],
        "tokens_a_step": round(statistics.mean(job["tokens"] / job["steps"] for job in jobs), 1),
        "median_gain": round(statistics.median(gains), 4),
        "median_job_s": round(statistics.median(job["seconds"] for job in jobs), 1),
    }


def measure(folder, count):
    resolve_model(MODEL)
    os.environ |= {"MARKET_FOLDER": str(folder), "PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    paths, serving = write_data(folder, count), ["--model", MODEL, "--threads", "1"]
    members = [
        devnet_node(folder / name, flags + serving, "tests.benchmarks.market.peer")
        for name, flags in NODES.items()
    ]
    set_conduct(folder, homes={name: {"fails_percent": x} for name, x in FAILS_PERCENT.items()})
    with run_devnet(folder, members, RULES, DEVNET_TARIFF, ChainOptions(), say) as devnet:
        network, started = devnet.network, time.monotonic()
        jobs = run_market(devnet, members, paths)
        seconds = time.monotonic() - started

        reader, addresses = reader_for(network), [each.address for each in members]
        state = read_state(reader, network)
        wait_until(lambda: not any(map(read_state(reader, network, state).owed_wei, addresses)))
        history = read_history(Home(members[0].home), None, everyone=True)
        errors = errors_wei(reader, network, history["movements"], addresses, FAUCET_WEI)
        completed = sum(is_complete(job, members[0].home) for job in jobs)
    return {
        "tasks": len(jobs),
        "completed": completed,
        "ledger_error_wei": sum(errors.values()),
        "ledger_errors_wei": errors,
        "posted": len(history["tasks"]),
        "movements": len(history["movements"]),
        "seconds": round(seconds),
        **figures(jobs, members),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--tasks", type=int, default=120)
    with tempfile.TemporaryDirectory(prefix="peertune-market-") as temporary:
        finish(measure(Path(temporary).resolve(), parser.parse_args().tasks))
