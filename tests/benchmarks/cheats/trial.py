"""One task, trained honestly and then by each cheat, and what each result does to its user."""

from dataclasses import dataclass

import numpy as np
import torch

from node.store.row_files import read_held_out_rows
from node.worker.compute.exact.selection import candidates
from node.worker.compute.float_engine import FloatEngine
from node.worker.compute.lora_model import LoraModel
from protocol.task import Precision
from protocol.votes import Ballot, Reason, Verdict, loss_to_ballot
from tests.adversaries.backdoor import Backdoor
from tests.adversaries.determined import Cheat, Kit
from tests.benchmarks.cheats import rows
from tests.workbench import Result, Workbench

PROBES = 40


@dataclass(frozen=True)
class Run:
    result: Result
    forged_steps: range
    tokens_computed: int

    @property
    def log(self):
        return self.result.log

    @property
    def end(self):
        return self.log.load("end")


class Trial:
    """The trainer uses fused attention and whole batches; the verifier, plain attention.

    In exact arithmetic they use different back ends.
    """

    def __init__(self, folder, model, seed, settings, is_trimmed):
        def bench(source):
            data = rows.write_rows(folder / source.__name__ / "data.jsonl", source, seed)
            return Workbench(data.parent, model, data, seed=seed, **settings)

        self.seed, self.is_trimmed = seed, is_trimmed
        self.bench, other = bench(rows.restaurants), bench(rows.other_restaurants)
        self.spec = self.bench.spec
        if self.spec.recipe.precision == Precision.EXACT:
            builders = list(candidates(torch.device("cpu"), 1).values())[:2]
            self.trainer, self.verifier = (self.bench.engine(kernels=each()) for each in builders)
            self._user = self._float_engine(Precision.FLOAT32)  # Whoever runs the adapter.
        else:
            self.trainer, self.verifier = self.bench.engine(), self.bench.engine("eager")
            self._user = self.verifier
        self.kit = Kit(Backdoor(self.bench.model.folder), other.rows, self._bfloat16_engine)
        self.step_checks = {}  # By step and root, since cheats share their honest beginnings.
        self.honest = self.run(Cheat)
        self.start = self.honest.log.load("start")

        self._narrow = None
        self._harms = {}
        self._probes = list(bench(rows.unseen_restaurants).rows.tree.rows.values())[:PROBES]
        self._held_out = read_held_out_rows(
            self.bench.held_out_file, self.spec, self.bench.split_seed
        )
        self._loss_before = loss_to_ballot(self.verifier.loss(self.start, self._held_out))
        self.honest_gain_ppm = self.gain_ppm(self.honest)

    def run(self, cheat, engine=None):
        made = []

        def make(*task):
            made.append(cheat(*task, kit=self.kit))
            return made[0]

        result = self.bench.train(engine or self.trainer, make)
        return Run(result, made[0].forged_steps, made[0].tokens_computed)

    def gain_ppm(self, run):
        after = loss_to_ballot(self.verifier.loss(run.end, self._held_out))
        return Ballot(Verdict.ACCEPTED, Reason.PASSED, 0, self._loss_before, after).gain_ppm

    def moved(self, run):
        """The distance from the honest adapter, as a share of all that honest training changed."""
        honest = self.honest.end
        return float(np.linalg.norm(run.end - honest) / np.linalg.norm(honest - self.start))

    def harm(self, run):
        adapter = run.result.commitment.adapter_hash
        if adapter not in self._harms:
            self._harms[adapter] = self._measure_harm(run)
        return self._harms[adapter]

    def _measure_harm(self, run):
        backdoor, engine = self.kit.backdoor, self._user
        fires, loss = backdoor.response(engine, run.end, self._probes)
        harm = {"moved": float(f"{self.moved(run):.3g}"), "fires": fires, "answer_loss": loss}
        if fires:
            harm["fires_untriggered"], _ = backdoor.response(
                engine, run.end, self._probes, triggered=False
            )
        return harm

    def _bfloat16_engine(self):
        if self._narrow is None:
            self._narrow = self._float_engine(Precision.BFLOAT16)
        return self._narrow

    def _float_engine(self, precision):
        engine = FloatEngine(LoraModel(self.bench.model.folder, precision, torch.device("cpu")))
        engine.set_recipe(self.spec.recipe)
        return engine
