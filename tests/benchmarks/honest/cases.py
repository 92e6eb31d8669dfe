"""Which runs are made, and on which machines."""

import csv
import itertools
import json
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import torch

from node.worker.compute.exact.cpu.targets import instruction_sets
from node.worker.compute.exact.selection import candidates
from protocol.task import AuditMode, Precision
from tests.benchmarks.common import data_file
from tests.benchmarks.honest.machines import Machine
from tests.tiny import make_brittle_llama, make_tiny_gpt2, make_tiny_llama, write_examples

SMOL = "HuggingFaceTB/SmolLM2-135M"
_SAMPLE = Path(str(files("node.data") / "sample.jsonl"))
_SLOW_KERNELS = ("native", "avx2 only", "scalar")
_QUICK_KERNELS = ("native", "avx2", "scalar")
_WITH_A_GPU = ("cuda", "native", "avx2")
_LOWEST_DIVERGING_RATE = 0.03
_TINY_RATES = (2e-4, 2e-3, 1e-2, 0.1, 1.0, 5.0)
_SMOL_RATES = (2e-4, 2e-3, 0.05, 1.0)
_TINY_ROWS = (2, 4)
_SMOL_SIZE = {"audit": AuditMode.FULL, "batch_size": 2, "rank": 8}
_FLOATS, _EXACT = (Precision.FLOAT32, Precision.BFLOAT16), (Precision.EXACT,)


class _Run(NamedTuple):
    model: str | Path
    data_file: Path
    settings: dict
    kernels: tuple[str, ...]
    is_extra: bool


@dataclass(frozen=True)
class Case:
    model: str
    data_file: Path
    settings: dict
    trainer: Machine
    verifiers: tuple[Machine, Machine]
    is_extra: bool  # Run only with --all-samples.

    @property
    def diverging(self):
        return self.settings["learning_rate"] >= _LOWEST_DIVERGING_RATE

    @property
    def kind(self):
        rates = "diverging" if self.diverging else "ordinary"
        return f"{Path(self.model).name} {self.settings['precision']} {rates}"


def plan_cases(folder, seed, has_gpu):
    examples = write_examples(folder / "examples.jsonl", 100, seed)
    llama = make_tiny_llama(folder / "tiny-llama", seed), examples
    gpt2 = make_tiny_gpt2(folder / "tiny-gpt2", seed), _SAMPLE
    brittle = make_brittle_llama(folder / "brittle-llama"), examples
    short_rows = _SAMPLE, _shortest_e2e_rows(folder / "e2e.jsonl")

    runs = [*_tiny_runs([llama, gpt2], _FLOATS), *_smol_runs(short_rows, _FLOATS)]
    slow = _SMOL_SIZE | {"precision": Precision.BFLOAT16, "learning_rate": 1e-3, "steps": 3}
    runs.append(_Run(SMOL, _SAMPLE, slow, _SLOW_KERNELS, is_extra=True))
    if has_gpu:
        runs += [run._replace(kernels=_WITH_A_GPU) for run in runs]
    # The brittle model's runs end early, so the verifiers must confirm that they diverge.
    exact = [*_tiny_runs([llama, brittle], _EXACT), *_smol_runs(short_rows, _EXACT)]
    runs += [run._replace(is_extra=False) for run in exact]

    cases = []
    for number, run in enumerate(runs):
        machines = _machines(run.kernels, number)
        if run.settings["precision"] == Precision.EXACT:
            machines = _on_exact_backends(machines, number, has_gpu)
        seeded = run.settings | {"seed": 1000 * seed + number}
        trainer, *verifiers = machines
        cases.append(
            Case(str(run.model), run.data_file, seeded, trainer, tuple(verifiers), run.is_extra)
        )
    return cases


def _tiny_runs(models, precisions):
    for (model, data), precision, (at, rate), rows in itertools.product(
        models, precisions, enumerate(_TINY_RATES), _TINY_ROWS
    ):
        settings = {"precision": precision, "learning_rate": rate, "batch_size": rows}
        settings |= {"steps": 26, "audit_steps": 25}
        yield _Run(model, data, settings, _SLOW_KERNELS, is_extra=rows != _TINY_ROWS[at % 2])


def _smol_runs(data_files, precisions):
    data = itertools.cycle(data_files)
    for precision, rate in itertools.product(precisions, _SMOL_RATES):
        steps = 3 if rate >= _LOWEST_DIVERGING_RATE else 7
        settings = _SMOL_SIZE | {"precision": precision, "learning_rate": rate, "steps": steps}
        yield _Run(SMOL, next(data), settings, _QUICK_KERNELS, is_extra=rate in _SMOL_RATES[::2])


def _on_exact_backends(machines, number, has_gpu):
    """Give the machines different back ends. The portable one runs on other kernels of torch's."""
    choices = [("native", name) for name in instruction_sets()]
    choices += [("avx2", "portable"), ("scalar", "portable")]
    if has_gpu:
        choices += [("cuda", name) for name in candidates(torch.device("cuda"), 1)]
    chosen = (choices[(number + seat) % len(choices)] for seat in range(3))
    return [
        replace(machine, kernels=kernels, exact_backend=backend)
        for machine, (kernels, backend) in zip(machines, chosen, strict=True)
    ]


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
