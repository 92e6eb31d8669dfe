import json
import shutil
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from node.common.config import NodeConfig
from node.common.memory import Memory, find_memory
from node.models.dimensions import MAX_HEADER_BYTES, ModelDimensions, read_dimensions
from node.models.errors import UnusableModelError
from node.models.resolve import resolve_model
from node.peer import capacity
from node.peer.capacity import SPARE_DISK_BYTES, Capacity
from node.peer.model_cache import ModelCache
from node.wallet.seats import Seats
from node.worker.memory_estimate import min_exact_worker_bytes, min_worker_bytes
from node.worker.messages import Device
from protocol.errors import PeerError, UserError
from protocol.model import ModelFile, ModelPin
from protocol.rules import (
    DEVNET_RULES,
    DEVNET_TARIFF,
    PRODUCTION_RULES,
    PRODUCTION_TARIFF,
    TRAINERS,
)
from protocol.task import Precision
from tests.node.markets import address, state_with
from tests.protocol.samples import SPEC, with_recipe

GB = 10**9
SMALL = ModelDimensions(135 * 10**6, 30, 576, 1536, 9, 49152, 8192)
LARGE = ModelDimensions(7 * GB, 32, 4096, 11008, 32, 32000, 4096)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def machine(memory=16 * GB, disk=100 * GB, flops=1e11, gpu=None, bfloat16=True, devices=1):
        monkeypatch.setattr(capacity, "find_memory", lambda: Memory(memory, memory))
        monkeypatch.setattr(capacity, "core_flops", lambda: flops)
        monkeypatch.setattr(capacity, "_bfloat16_slowdown", lambda: 1 if bfloat16 else 20)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=disk))
        return Capacity(NodeConfig(tmp_path, threads=1, local_devices=devices), gpu)

    return machine


def test_an_exact_task_is_taken_by_its_own_estimate_of_memory(machine):
    spec = with_recipe(precision=Precision.EXACT)
    needed = min_exact_worker_bytes(SMALL, spec.adapter_parameters, spec.data.longest_row)

    assert machine(memory=needed).why_not_train(spec, SMALL, GB, 600) is None
    assert "of memory" in machine(memory=needed - 1).why_not_train(spec, SMALL, GB, 600)


def test_a_task_is_taken_at_each_limit_and_not_past_it(machine):
    needed = min_worker_bytes(
        SMALL, SPEC.adapter_parameters, SPEC.data.longest_row, 4, checking=False
    )

    def why(by_s=600, **limits):
        return machine(**limits).why_not_train(SPEC, SMALL, GB, by_s)

    assert why(memory=needed, disk=GB + SPARE_DISK_BYTES) is None
    assert "of memory" in why(memory=needed - 1)
    assert why(memory=2 * needed, devices=2) is None
    assert "of memory" in why(memory=2 * needed - 1, devices=2)
    assert "of free disk" in why(disk=GB + SPARE_DISK_BYTES - 1)
    assert "0 are allowed" in why(by_s=0)


def test_bfloat16_is_slow_on_a_processor_that_lacks_it(machine):
    narrow = replace(SPEC, recipe=replace(SPEC.recipe, precision=Precision.BFLOAT16))
    just_enough = 13 * capacity.pay.max_training_work(SPEC) / 600

    assert machine(flops=just_enough).why_not_train(narrow, SMALL, 0, 600) is None
    lacking = machine(flops=just_enough, bfloat16=False)
    assert lacking.why_not_train(SPEC, SMALL, 0, 600) is None
    assert "would take" in lacking.why_not_train(narrow, SMALL, 0, 600)


def test_a_pool_needs_room_for_the_slow_path_and_the_tariffs_speed(machine):
    def why(dimensions, **limits):
        return machine(**limits).why_not_verify(dimensions, PRODUCTION_TARIFF, PRODUCTION_RULES)

    assert why(SMALL) is None
    assert "would take" in why(SMALL, flops=1e10)
    assert "of memory" in why(LARGE, memory=50 * GB)  # Its float32 weights alone would fit.
    assert why(LARGE, flops=1, gpu=Device("large", 140 * GB, 1e13)) is None
    assert "of memory" in why(LARGE, memory=500 * GB, gpu=Device("small", 24 * GB, 1e13))


async def test_a_model_that_cannot_fit_is_not_even_fetched(machine, tmp_path):
    machine(disk=GB)
    files = (ModelFile("config.json", 1, bytes(32)), ModelFile("model.safetensors", GB, bytes(32)))

    with pytest.raises(PeerError, match=r"too large for this machine.*free disk"):
        await ModelCache(NodeConfig(tmp_path, any_model=True)).obtain(ModelPin(files))


async def test_a_seat_that_does_not_fit_is_refused_and_the_others_taken(machine, llama, tmp_path):
    machine(memory=GB // 2)
    joined = []

    async def send(pool):
        joined.append(pool)

    async def balance_wei():
        return 10**21

    contracts = SimpleNamespace(rules=DEVNET_RULES, join=lambda pool, _: pool)
    database = SimpleNamespace(put=lambda *_: None)
    chain = SimpleNamespace(
        state=state_with(), contracts=contracts, send=send, balance_wei=balance_wei
    )
    model_cache = ModelCache(NodeConfig(tmp_path, models=(str(llama),)))

    with pytest.raises(UserError, match=r"cannot verify model .* of memory, and there is 0\.5"):
        await Seats(
            chain, database, address("me"), model_cache, DEVNET_TARIFF, trainer=True, verifier=True
        ).take()
    assert joined == [TRAINERS]


def test_each_family_s_names_are_read_and_nonsense_is_not(llama, gpt2, tmp_path):
    def dimensions(folder):
        found = read_dimensions(folder)
        return found.layers, found.width, found.inner_width, found.heads, found.positions

    assert dimensions(resolve_model(str(llama)).folder) == (2, 32, 64, 4, 256)
    assert dimensions(gpt2) == (2, 32, 128, 4, 256)

    odd = shutil.copytree(llama, tmp_path / "odd")
    decoys = {"text_config": {"hidden_size": 1, "vocab_size": 1}, "moe_intermediate_size": 1}
    honest = json.loads((odd / "config.json").read_text())
    (odd / "config.json").write_text(json.dumps(honest | decoys))
    assert read_dimensions(odd) == read_dimensions(llama)

    config = {"num_hidden_layers": 10**400, "hidden_size": "wide", "num_attention_heads": -1}
    (odd / "config.json").write_text(json.dumps(config))
    assert min_worker_bytes(read_dimensions(odd), 1, 2, 4, checking=False) > 1000 * GB

    (odd / "model.safetensors").write_bytes((MAX_HEADER_BYTES + 1).to_bytes(8, "little"))
    with pytest.raises(UnusableModelError, match="more tensors than"):
        read_dimensions(odd)


@pytest.mark.parametrize(
    ("line", "folder", "limit", "used", "cached"),
    [
        ("0::/a/b", "a", "memory.max", "memory.current", "inactive_file"),
        (
            "4:memory:/a/b",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_active_file",
        ),
    ],
)
def test_a_containers_limit_counts_even_from_above(tmp_path, line, folder, limit, used, cached):
    files = {
        "proc/self/cgroup": line,
        "sys/fs/cgroup/a/b/memory.max": "max",
        f"sys/fs/cgroup/{folder}/{limit}": "1000",
        f"sys/fs/cgroup/{folder}/{used}": "900",
        f"sys/fs/cgroup/{folder}/memory.stat": f"anon 600\n{cached} 300",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")

    assert find_memory(tmp_path) == Memory(1000, 400)
