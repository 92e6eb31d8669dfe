"""What both contenders' processes are given, and how they answer."""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch

from node.common.config import available_cores
from node.store.row_files import read_training_rows
from tests.benchmarks.common import finish, peak_rss_mb


class Run:
    def __init__(self):
        torch.set_num_threads(available_cores())
        self.folder, self.device = Path(sys.argv[1]), sys.argv[2]
        self.assignment, self.steps, self.settings = pickle.loads(
            (self.folder / "job").read_bytes()
        )
        self.spec = self.assignment.spec
        self.rows = read_training_rows(
            self.folder / "training", self.spec, self.assignment.split_seed
        )

    def finish(self, weights, seconds):
        tokens = sum(row.length for step in range(1, self.steps) for row in self.rows.batch(step))
        np.save(self.folder / "weights.npy", weights)
        peak_mb = peak_rss_mb() if self.device == "cpu" else torch.cuda.max_memory_allocated() / 1e6
        finish({"tokens": tokens, "seconds": seconds, "peak_mb": round(peak_mb)})
