"""Which runs are made, and on which machines."""

import csv
import itertools
import json
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from protocol.task import AuditMode, Precision
from tests.benchmarks.common import data_file
from tests.benchmarks.honest.machines import Machine
from tests.tiny import make_tiny_gpt2, make_tiny_llama, write_examples

SMOL = "HuggingFaceTB/SmolLM2-135M"
_SAMPLE = Path(str(files("node.data") / "sample.jsonl"))
_SLOW_KERNELS = ("native", "avx2 only", "scalar")
_QUICK_KERNELS = ("native", "avx2", "scalar")
_WITH_A_GPU = ("cuda", "native", "avx2")
_LOWEST_DIVERGING_RATE = 0.03
_TINY_RATES = (2e-4, 2e-3, 1e-2, 0.1, 1.0, 5.0)
_SMOL_RATES = (2e-4, 2e-3, 0.05, 1.0)


@dataclass(frozen=True)
class Case:
    model: str
    data_file: Path
    settings: dict
    trainer: Machine
    verifiers: tuple[Machine, Machine]

    @property
    def diverging(self):
        return self.settings["learning_rate"] >= _LOWEST_DIVERGING_RATE

    @property
    def kind(self):
        rates = "diverging" if self.diverging else "ordinary"
        return f"{Path(self.model).name} {self.settings['precision']} {rates}"


def plan_cases(folder, seed, has_gpu):
    runs = [*_tiny_runs(folder, seed), *_smol_runs(folder)]
    if has_gpu:
        runs += [(model, data, settings, _WITH_A_GPU) for model, data, settings, _ in runs]
    cases = []
    for number, (model, data, settings, kernels) in enumerate(runs):
        trainer, *verifiers = _machines(kernels, number)
        seeded = settings | {"seed": 1000 * seed + number}
        cases.append(Case(str(model), data, seeded, trainer, tuple(verifiers)))
    return cases


def _tiny_runs(folder, seed):
    examples = write_examples(folder / "examples.jsonl", 100, seed)
    models = [
        (make_tiny_llama(folder / "tiny-llama", seed), examples),
        (make_tiny_gpt2(folder / "tiny-gpt2", seed), _SAMPLE),
    ]
    for (model, data), precision, rate, rows in itertools.product(
        models, Precision, _TINY_RATES, (2, 4)
    ):
        settings = {"precision": precision, "learning_rate": rate, "batch_size": rows}
        yield model, data, settings | {"steps": 26, "audit_steps": 25}, _SLOW_KERNELS


def _smol_runs(folder):
    data = itertools.cycle([_SAMPLE, _shortest_e2e_rows(folder / "e2e.jsonl")])
    size = {"audit": AuditMode.FULL, "batch_size": 2, "rank": 8}
    for precision, rate in itertools.product(Precision, _SMOL_RATES):
        settings = size | {"precision": precision, "learning_rate": rate}
        steps = 3 if rate >= _LOWEST_DIVERGING_RATE else 7
        yield SMOL, next(data), settings | {"steps": steps}, _QUICK_KERNELS
    settings = size | {"precision": Precision.BFLOAT16, "learning_rate": 1e-3, "steps": 3}
    yield SMOL, _SAMPLE, settings, _SLOW_KERNELS


def _machines(kernels, number):
    """Three machines with three sets of kernels. The first two differ in everything else too."""
    attentions, threads, tokens = ("sdpa", "eager"), (1, 2), (640, 1, 160)
    return [
        Machine(
            kernels[(number + seat) % 3],
            threads[(number // 2 + seat) % 2],
            attentions[(number + number // 4 + seat) % 2],
            tokens[(number // 4 + seat) % 3],
        )
        for seat in range(3)
    ]


def _shortest_e2e_rows(path):
    with data_file("e2e_devset.csv").open(newline="", encoding="utf-8") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: -len(row["ref"]))
    shortest = {row["mr"]: row["ref"] for row in rows}
    pairs = sorted(shortest.items(), key=lambda pair: len("".join(pair)))[:100]
    path.write_text("".join(json.dumps({"prompt": p, "completion": c}) + "\n" for p, c in pairs))
    return path
