"""The NumPy reference, with as much of an `Engine` as the training loop uses."""

from functools import cache
from pathlib import Path

import torch

from node.worker.compute.batch import labels_in
from node.worker.compute.engine import Engine, Step
from node.worker.compute.exact.base_files import BaseFiles
from protocol.exact.reference import ReferenceModel
from protocol.exact.step import finish_step


class ReferenceEngine:
    device = torch.device("cpu")
    max_positions = None
    require_runnable = Engine.require_runnable

    def __init__(self, folder, recipe):
        files = BaseFiles(Path(folder))
        self._model = ReferenceModel(files.architecture, cache(files.tensor))
        self._recipe = recipe
        self.layout = files.architecture.adapter_layout(recipe.rank, recipe.target_modules)
        self.vocabulary = files.architecture.vocabulary

    def step(self, weights, rows):
        recipe, labels = self._recipe, labels_in(rows)
        self._model.set_adapter(self.layout, weights, recipe.alpha / recipe.rank)
        sums = self._model.gradient(rows, labels)
        return Step(*finish_step(sums, labels, recipe.clip_norm, self.vocabulary))
