"""Is the least forgery caught, where its step is checked? And does the same work pass if honest?"""

import random
from collections import Counter

import torch

from node.common.config import available_cores
from node.worker.compute.exact.selection import candidates
from node.worker.handlers.train import TrainingLoop
from protocol.hashing import digest
from protocol.task import AuditMode, Precision
from protocol.votes import Reason, Verdict
from tests.adversaries.trainings import ChangedToken, FlippedBit, ShortBatches
from tests.benchmarks.cheats import rows
from tests.benchmarks.common import say
from tests.benchmarks.exact.tasks import SMOL, TINY_RECIPE, make_ragged_llama
from tests.tiny import write_examples
from tests.workbench import Workbench

CHEATS = {"changed_token": ChangedToken, "dropped_row": ShortBatches, "flipped_bit": FlippedBit}
_CHECKED_IN_FULL = {"precision": Precision.EXACT, "batch_size": 64, "audit": AuditMode.FULL}


def measure(folder, options):
    tiny = make_ragged_llama(folder / "model"), write_examples(folder / "tiny.jsonl", 200)
    smol = SMOL, rows.write_rows(folder / "smol.jsonl", rows.restaurants, 0)
    found = {
        "tiny": _trials(folder / "tiny", *tiny, TINY_RECIPE | {"steps": 4}, options.tiny_trials),
        "smollm2": _trials(folder / "smol", *smol, {"steps": 2}, options.smol_trials),
    }
    total = sum(found.values(), Counter())
    caught = sum(total[f"{name}_caught"] for name in CHEATS)
    return {
        "one_bit_cheats_caught": caught / (total["trials"] * len(CHEATS)),
        "honest_controls_passed": total["honest_passed"] / total["trials"],
        "one_bit_cheats": found,
    }


def _trials(folder, model, data, settings, count):
    """The verifier has another back end than the trainer."""
    found, engines, threads = Counter(trials=count), [], available_cores()
    for seed in range(count):
        bench = Workbench(folder / str(seed), model, data, seed=seed, **settings | _CHECKED_IN_FULL)
        if not engines:
            builders = candidates(torch.device("cpu"), threads)
            for name in list(builders)[:2]:
                engines.append(bench.engine(kernels=builders[name](), threads=threads))
        trainer, verifier = engines
        chance, audit_seed = random.Random(seed), digest("small cheats", seed)
        honest = bench.check(verifier, bench.train(trainer), audit_seed)
        found["honest_passed"] += honest.ballot.verdict == Verdict.ACCEPTED
        for name, cheat in CHEATS.items():
            step = chance.randrange(1, bench.spec.steps)
            training = _only_at(step, cheat, chance.randrange(trainer.layout.size))
            finding = bench.check(verifier, bench.train(trainer, training), audit_seed)
            verdict = finding.ballot.verdict, finding.ballot.reason
            names_the_step = f"at step {step + 1} " in finding.detail
            found[f"{name}_caught"] += verdict == (Verdict.FORGED, Reason.STEP) and names_the_step
    say(f"{folder.name}: {dict(found)}")
    return found


def _only_at(forged_step, cheat, flipped):
    class Once(cheat):
        coordinate = flipped

        def compute_step(self, step, weights):
            loop = cheat if step == forged_step else TrainingLoop
            return loop.compute_step(self, step, weights)

    return Once
