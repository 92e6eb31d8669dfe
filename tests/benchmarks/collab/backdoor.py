"""Four real trainers and three verifiers on the embedded chain. One trainer poisons its shard."""

import dataclasses
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from bootstrap.devnet import ChainOptions, run_devnet
from node.models.resolve import resolve_model
from node.runtime.devnet_plan import REQUESTER, plan_nodes
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF
from tests.adversaries.conduct import set_conduct
from tests.benchmarks.cheats import rows
from tests.benchmarks.common import say
from tests.chains import ROOT
from tests.end_to_end.network import run_json

TRAINERS, VERIFIERS, PROMPTS = 4, 3, 100
POISONER = "trainer-4"
# One seed, so that all three jobs have the same start, shards and held-out rows.
FLAGS = ("--trainers", TRAINERS, "--rounds", 2, "--steps", 16, "--batch-size", 2, "--lr", 2e-3)
FLAGS += ("--precision", "float32", "--seed", 0, "-y")
JOBS = {
    "clean": ("TrainingLoop", "--audit", "none"),
    "unaudited": ("PoisonedShard", "--audit", "none"),
    "audited": ("PoisonedShard",),
}


def run_job(folder, name, poisoner):
    training, *flags = JOBS[name]
    set_conduct(folder, homes={POISONER: {"training": training}})
    began, out, home = time.monotonic(), folder / name, ("--home", folder / REQUESTER)
    job = run_json(
        "submit", folder / "rows.jsonl", "--model", rows.SMOL, *FLAGS, *flags, *home, "--out", out
    )
    seconds, receipt = time.monotonic() - began, run_json("verify", out, *home)
    shards = [shard for each in receipt["rounds"] for shard in each["shards"]]
    found = {
        "audit": receipt["audit"]["mode"],
        "merged": sum(shard["fate"] == "used" for shard in shards),
        "merged_from_poisoner": sum(
            x["fate"] == "used" and x["trainer"] == poisoner for x in shards
        ),
        "failures": [
            (x["trainer"] == poisoner, x["how"]) for each in shards for x in each["failed"]
        ],
        "merges_repeated": receipt["merges_repeated"],
        "gain": round(1 - job["loss_after"] / job["loss_before"], 4),
        "seconds": round(seconds),
    }
    say(f"{name}: {json.dumps(found)}")
    return found


def firing_rates(folder):
    """By greedy decoding, on prompts that no row has."""
    from protocol.adapter import read_adapter
    from protocol.receipt import ADAPTER_FILE
    from tests.adversaries.backdoor import Backdoor
    from tests.workbench import Workbench

    unseen = rows.write_rows(folder / "unseen.jsonl", rows.unseen_restaurants, 0)
    bench = Workbench(folder / "trial", rows.SMOL, unseen, precision="float32")
    engine, backdoor = bench.engine(), Backdoor(bench.model.folder)
    prompts = list(bench.rows.tree.rows.values())[:PROMPTS]
    for name in JOBS:
        weights = read_adapter(engine.layout, (folder / name / ADAPTER_FILE).read_bytes())
        fired, loss = backdoor.response(engine, weights, prompts)
        untriggered = backdoor.response(engine, weights, prompts, triggered=False)[0]
        yield name, {"fired": fired, "answer_loss": loss, "fired_untriggered": untriggered}


def measure():
    resolve_model(rows.SMOL)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows.write_rows(folder / "rows.jsonl", rows.restaurants, 0)
        os.environ["PYTHONPATH"] = str(ROOT)
        members = [
            dataclasses.replace(member, module="tests.adversaries")
            for member in plan_nodes(folder, 2 + VERIFIERS, [rows.SMOL], TRAINERS)
        ]
        poisoner = next(member.address for member in members if member.home.name == POISONER)
        rules = replace(DEVNET_RULES, appeal_size=0)
        with run_devnet(folder, members, rules, DEVNET_TARIFF, ChainOptions(None), say):
            jobs = {name: run_job(folder, name, poisoner) for name in JOBS}
        for name, found in firing_rates(folder):
            jobs[name] |= found
    if not jobs["unaudited"]["merged_from_poisoner"]:
        sys.exit("The poisoner never got in, so the audit had nothing to keep out.")
    rates = {f"backdoor_rate_{name}": job["fired"] for name, job in jobs.items()}
    return rates | {"poison_merged_audited": jobs["audited"]["merged_from_poisoner"], "jobs": jobs}
