import numpy as np
import pytest
import torch

from node.worker.compute import gpu_fold
from node.worker.compute.gpu_fold import SELF_TEST_RECIPE, DeviceFold, folds_exactly, start_fold
from protocol.fold import Fold
from tests.protocol.samples import gradients, with_recipe

DEVICES = [torch.device(name) for name in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]]
RECIPE = with_recipe(weight_decay=0.05).recipe


@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_torch_folds_to_the_same_bits_as_numpy(device):
    start, *logged = gradients(RECIPE.total_steps - 2, 2**16 + 5)
    folds = Fold(RECIPE, 3, start), DeviceFold(RECIPE, 3, start, device)
    for gradient in logged:
        for fold in folds:
            fold.apply(gradient)
        assert folds[0].weights.tobytes() == folds[1].weights.tobytes()
    assert folds_exactly(SELF_TEST_RECIPE, device)


def flush_denormals(values):
    return values.copy_(torch.where(values.abs() < 2.0**-126, 0, values))


FAULTS = {
    "a root that is a bit off": (
        "double",
        lambda usual: lambda values: usual(values.sqrt().nextafter(values)) ** 2,
    ),
    "flushed denormals": ("add_", lambda usual: lambda x, y: flush_denormals(usual(x, y))),
    "division by an inverse": ("div_", lambda usual: lambda x, y: x.mul_(1 / y)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_trial_notices_a_device_that_rounds_otherwise(fault, monkeypatch, capsys):
    name, spoil = FAULTS[fault]
    monkeypatch.setattr(torch.Tensor, name, spoil(getattr(torch.Tensor, name)))
    assert not folds_exactly(SELF_TEST_RECIPE, torch.device("cpu"))
    assert "does not fold exactly" in capsys.readouterr().err


def test_the_cpu_folds_unless_the_device_passes_its_trial(monkeypatch):
    start, meta = np.ones(4, np.float32), torch.device("meta")
    assert isinstance(start_fold(RECIPE, 0, start, meta), Fold)
    monkeypatch.setattr(gpu_fold, "folds_exactly", lambda *_: True)
    assert isinstance(start_fold(RECIPE, 0, start, meta), DeviceFold)
