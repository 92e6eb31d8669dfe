"""Chooses the back end for each batch: the fused one where it can run, and otherwise autograd."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from node.worker.compute.autograd import AutogradBackend
from node.worker.compute.backend import Backend
from node.worker.compute.fused.backend import FusedBackend, longest_fused_row
from node.worker.compute.lora_model import LoraModel
from protocol.rows import SALT_BYTES, Row

_SELF_TEST_TOKENS = 16
_SELF_TEST_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}


class BackendSelector:
    """The back ends of one model, and the rule for which of them runs a batch."""

    def __init__(self, model: LoraModel) -> None:
        self.longest_fused_row = longest_fused_row(model.module.config)
        self._model = model
        self._autograd = AutogradBackend(model)
        self._fused: FusedBackend | None = None
        self._has_run_self_test = False

    def select(self, rows: Sequence[Row]) -> Backend:
        if max(row.length for row in rows) > self.longest_fused_row:
            return self._autograd
        if self._fused is None:
            self._fused = FusedBackend(self._model.module, self._model.adapter_parameters)
        return self._fused

    @contextmanager
    def autograd_only(self) -> Iterator[None]:
        usual, self.longest_fused_row = self.longest_fused_row, 0
        try:
            yield
        finally:
            self.longest_fused_row = usual

    def drop_fused(self) -> None:
        """Free the fused back end, which holds the model's tensors, before those are replaced."""
        self._fused = None

    def self_test_once(self) -> None:
        """Turn the fused back end off for this model, unless its losses match autograd's.

        A setting that it has never heard of must cost speed, and not a trainer's bond.
        """
        if self.longest_fused_row and not self._has_run_self_test and not self._backends_agree():
            self.longest_fused_row = 0
            self.drop_fused()
        self._has_run_self_test = True

    def _backends_agree(self) -> bool:
        tokens = np.arange(_SELF_TEST_TOKENS, dtype="<u4") * 7 % self._model.vocabulary
        rows = [Row(tokens.tobytes(), b"\0" + b"\1" * (_SELF_TEST_TOKENS - 1), bytes(SALT_BYTES))]

        def base_losses(backend: Backend) -> torch.Tensor:
            backend.set_weights(np.zeros(self._model.layout.size, np.float32))
            return backend.token_losses(rows)

        try:
            found = base_losses(self.select(rows))
        except (AttributeError, RuntimeError):
            return False
        expected = base_losses(self._autograd)
        tolerance = _SELF_TEST_TOLERANCE[self._model.dtype]
        return bool((found - expected).norm() <= tolerance * expected.norm())
