"""What a worker does about a GPU, on a pretended one."""

from types import SimpleNamespace

import pytest
import torch
import trio

from node.common.config import NodeConfig
from node.runtime import run
from node.runtime.services import RoleClasses
from node.store.home import Home
from node.worker.compute.devices import pick_device
from node.worker.environment import training_environment
from node.worker.messages import Device
from protocol.errors import UserError


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _index: None)
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


def test_tf32_is_off_whatever_the_shell_says(two_gpus, monkeypatch):
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    assert pick_device("auto").type == "cuda"
    assert not torch.backends.cuda.matmul.allow_tf32
    assert "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE" not in training_environment()


def test_a_gpu_that_is_not_there_is_named(two_gpus):
    assert pick_device("cuda:1").index == 1
    with pytest.raises(UserError, match="cuda:2 was asked for, but torch finds only 2"):
        pick_device("cuda:2")


async def test_a_node_checks_its_gpus_as_it_starts(tmp_path, monkeypatch, caplog):
    async def describe(*_order):
        return Device("a GPU", 10**9, 1e13, count=2, folds_exactly=False)

    async def find(devices):
        config = NodeConfig(tmp_path, trainer=True, device="cuda", local_devices=devices)
        return await run._find_gpu(config, RoleClasses(), Home(tmp_path))

    worker = SimpleNamespace(run=describe, supervise=trio.sleep_forever)
    monkeypatch.setattr(run, "WorkerProcess", lambda *_: worker)
    assert (await find(2)).name == "a GPU"
    assert "so it runs on the CPU" in caplog.text
    with pytest.raises(UserError, match="3 GPUs here, but torch finds 2"):
        await find(3)
