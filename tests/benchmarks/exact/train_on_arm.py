"""A process that trains under emulation, from the model's files to the adapter's.

The worker's loop needs torch, which is not installed there. So this is the same loop with no log.
"""

import json
import platform
import sys
from functools import partial
from pathlib import Path

import safetensors.numpy

from node.store.row_files import read_training_rows
from node.worker.compute.exact.cpu.kernels import CpuKernels
from node.worker.compute.exact.model import ExactModel
from node.worker.compute.exact.self_test import find_fault
from node.worker.memory_estimate import MicroBatchPlan
from protocol.adapter import initial_weights, write_adapter
from protocol.exact.architecture import EMBEDDINGS, read_architecture
from protocol.exact.reference import ReferenceModel
from protocol.exact.step import finish_step
from protocol.fold import Fold
from protocol.hashing import content_hash
from protocol.log_encoding import rounded
from tests.benchmarks.common import finish
from tests.benchmarks.exact.configuration import REFERENCE, received_work


class Float32Files:
    """The `BaseWeights` of a model that is saved as one file, in float32."""

    def __init__(self, folder):
        self._tensors = safetensors.numpy.load_file(folder / "model.safetensors")
        shapes = {name: each.shape for name, each in self._tensors.items()}
        config = json.loads((folder / "config.json").read_bytes())
        self.architecture = read_architecture(config, shapes)

    def tensor(self, name):
        return self._tensors[name].copy()

    def embeddings(self, tokens):
        return self._tensors[EMBEDDINGS][tokens]


def main():
    configuration, assignment, rows_file = received_work()
    spec, recipe = assignment.spec, assignment.spec.recipe
    files = Float32Files(Path(assignment.model_folder))
    if configuration.backend == REFERENCE:
        model = ReferenceModel(files.architecture, files.tensor)
        gradient = model.gradient
    else:
        kernels = CpuKernels(configuration.threads, configuration.backend)
        if fault := find_fault(kernels):
            sys.exit(f"{kernels.name} fails its start-up test: {fault}")
        model = ExactModel(files.architecture, files, kernels)
        gradient = partial(model.gradient, plan=MicroBatchPlan(512))

    rows = read_training_rows(rows_file, spec, assignment.split_seed)
    layout = files.architecture.adapter_layout(recipe.rank, recipe.target_modules)
    fold, losses = Fold(recipe, spec.first_step, initial_weights(layout, recipe.seed)), []
    for batch in map(rows.batch, range(spec.steps)):
        labels = sum(int(row.labelled.sum()) for row in batch)
        weights = rounded(fold.weights, recipe.precision)
        model.set_adapter(layout, weights, recipe.alpha / recipe.rank)
        sums = gradient(batch, labels)
        step = finish_step(sums, labels, recipe.clip_norm, files.architecture.vocabulary)
        if step.diverges:
            break
        losses.append(step.loss)
        fold.apply(rounded(step.gradient, recipe.precision))
    finish(
        {
            "hash": content_hash(write_adapter(layout, fold.weights)).hex(),
            "steps": len(losses),
            "backend": configuration.backend,
            "machine": platform.machine(),
            "losses": losses,
        }
    )


if __name__ == "__main__":
    main()
