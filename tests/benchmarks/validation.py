"""With no audit, do stages 1 and 2 reject invalid submissions and accept valid ones?"""

import argparse
import dataclasses
import statistics
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from msgspec.structs import replace

from protocol.hashing import content_hash, digest
from protocol.money import PPM
from protocol.pay import MIN_GAIN_PPM
from protocol.task import AuditMode
from protocol.votes import Verdict
from tests.adversaries.submissions import INVALID, Materials
from tests.benchmarks.cheats.rows import SMOL, articles, restaurants, sums, write_rows
from tests.benchmarks.common import finish, say
from tests.tiny import make_tiny_gpt2, make_tiny_llama
from tests.workbench import Workbench

SOURCES = (restaurants, sums, articles)
TINY_ROUNDS = 7
TINY_SETTINGS = {"steps": 20, "batch_size": 4, "rank": 4, "alpha": 8, "learning_rate": 1e-2}
SMOL_SETTINGS = {
    "steps": 8,
    "batch_size": 2,
    "rank": 4,
    "alpha": 8,
    "learning_rate": 3e-3,
    "target_modules": ("q_proj", "v_proj"),
}


@dataclass(frozen=True)
class Outcome:
    model: str
    data: str
    kind: str
    verdict: Verdict
    gain: float | None


class Task:
    """An unaudited task, honestly trained, that can then judge any file as its result."""

    def __init__(self, folder, model, source, seed, settings):
        data = write_rows(folder / "data.jsonl", source, seed)
        # As in the product, each job has initial weights of its own.
        own = int.from_bytes(digest("job", seed, folder.name.encode())[:4])
        settings = {"precision": "float32"} | settings
        self.bench = Workbench(folder, model, data, audit=AuditMode.NONE, seed=own, **settings)
        self.engine = self.bench.engine()
        self.result = self.bench.train(self.engine)
        self.adapter = Path(self.result.assignment.adapter_file).read_bytes()

    def judge(self, submission):
        Path(self.result.assignment.adapter_file).write_bytes(submission)
        commitment = replace(self.result.commitment, adapter_hash=content_hash(submission))
        result = dataclasses.replace(self.result, commitment=commitment)
        ballot = self.bench.check(self.engine, result, digest("validation")).ballot
        if ballot.verdict != Verdict.ACCEPTED:
            return ballot.verdict, None
        # The Market's rule for a task with no audit.
        verdict = Verdict.UNHELPFUL if ballot.gain_ppm < MIN_GAIN_PPM else Verdict.ACCEPTED
        return verdict, 1 - ballot.loss_after / ballot.loss_before


def run_round(folder, name, model, sibling, foreign_adapter, seed, settings):
    """One task for each source of data, each handed its own adapter and every invalid kind."""
    tasks = [Task(folder / each.__name__, model, each, seed, settings) for each in SOURCES]
    for at, (source, task) in enumerate(zip(SOURCES, tasks, strict=True)):
        cousin = Task(folder / f"sibling-{at}", sibling, source, seed, settings)
        made = Materials(
            layout=task.engine.layout,
            start=task.result.log.load("start"),
            honest=task.adapter,
            of_another_architecture=foreign_adapter,
            of_a_sibling_model=cousin.adapter,
            of_another_task=tasks[at - 1].adapter,
            chance=np.random.default_rng([seed, at, *name.encode()]),
        )
        yield Outcome(name, source.__name__, "valid", *task.judge(task.adapter))
        for kind, make in INVALID.items():
            yield Outcome(name, source.__name__, kind, *task.judge(make(made)))


def run(folder, first_seed):
    makers = {"tiny_llama": make_tiny_llama, "tiny_gpt2": make_tiny_gpt2}
    for seed in range(first_seed, first_seed + TINY_ROUNDS):
        say(f"Tiny models, seed {seed}")
        here = folder / str(seed)
        models = {name: make(here / name, seed) for name, make in makers.items()}
        adapters = {
            name: Task(here / f"foreign-{name}", model, sums, seed, TINY_SETTINGS).adapter
            for name, model in models.items()
        }
        for name, other in zip(makers, reversed(makers), strict=True):
            sibling = makers[name](here / f"sibling-{name}", seed + TINY_ROUNDS)
            work = here / f"work-{name}"
            yield from run_round(
                work, name, models[name], sibling, adapters[other], seed, TINY_SETTINGS
            )
    say(SMOL)
    sibling, foreign = f"{SMOL}-Instruct", adapters["tiny_llama"]
    yield from run_round(folder, "smollm2", SMOL, sibling, foreign, first_seed, SMOL_SETTINGS)


def totals(outcomes):
    valid = [each.verdict == Verdict.ACCEPTED for each in outcomes if each.kind == "valid"]
    invalid = [each.verdict != Verdict.ACCEPTED for each in outcomes if each.kind != "valid"]
    return {
        "invalid": len(invalid),
        "invalid_rejected": sum(invalid),
        "valid": len(valid),
        "valid_accepted": sum(valid),
    }


def breakdown(outcomes):
    kinds = {}
    for kind in ("valid", *INVALID):
        cases = [each for each in outcomes if each.kind == kind]
        kinds[kind] = dict(Counter(each.verdict.name.lower() for each in cases))
        if gains := [each.gain for each in cases if each.verdict == Verdict.ACCEPTED]:
            spread = (min(gains), statistics.median(gains), max(gains))
            kinds[kind]["accepted_gain_min_median_max"] = [round(gain, 4) for gain in spread]
    return kinds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=200)
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        outcomes = list(run(Path(folder), parser.parse_args().seed))

    real = [each for each in outcomes if each.model == "smollm2"]
    finish(
        {
            **totals(outcomes),
            "min_gain": MIN_GAIN_PPM / PPM,
            "by_kind": breakdown(outcomes),
            "smollm2": {**totals(real), "by_kind": breakdown(real)},
            "cpu_s": round(time.process_time()),
        }
    )


if __name__ == "__main__":
    main()
