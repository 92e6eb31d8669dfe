"""Small, fixed values that the protocol's tests share. Pinned hashes depend on them."""

import random
from functools import cache

import msgpack
import numpy as np
from hypothesis import HealthCheck, settings
from msgspec.structs import replace

from protocol.adapter import Layout, Tensor
from protocol.exact import ARITHMETIC
from protocol.hashing import HashStream, digest
from protocol.identity import Keys
from protocol.model import ModelFile, ModelPin
from protocol.rows import Row
from protocol.task import Audit, AuditMode, Dataset, Precision, Recipe, Schedule, Spec

SEEDED = settings(
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
SEED = bytes(range(32))
NETWORK = digest("a network")

RECIPE = Recipe(
    rank=4,
    alpha=8.0,
    target_modules=("q_proj", "v_proj"),
    learning_rate=2e-3,
    schedule=Schedule.COSINE,
    warmup_steps=3,
    total_steps=20,
    batch_size=4,
    clip_norm=1.0,
    weight_decay=0.01,
    beta1=0.9,
    beta2=0.999,
    epsilon=1e-8,
    precision=Precision.FLOAT32,
    seed=7,
)
LAYOUT = Layout((Tensor("q.lora_A.weight", (4, 36)), Tensor("q.lora_B.weight", (50, 4))))
MODEL = ModelPin(
    (
        ModelFile("config.json", 700, b"c" * 32),
        ModelFile("model.safetensors", 4_000_000, b"w" * 32),
    ),
    "someone/tiny",
)
SPEC = Spec(
    version=1,
    model=MODEL,
    model_parameters=1_000_000,
    adapter_parameters=LAYOUT.size,
    layout_hash=LAYOUT.hash,
    data=Dataset(b"r" * 32, b"g" * 32, rows=100, tokens=5000, longest_row=80),
    recipe=RECIPE,
    steps=20,
    audit=Audit(AuditMode.SAMPLE, 3, 1),
)
UNAUDITED = replace(SPEC, audit=Audit(AuditMode.NONE, 0, 1))


def with_recipe(spec=SPEC, **changes):
    if changes.get("precision") == Precision.EXACT:
        changes.setdefault("arithmetic", ARITHMETIC)
    return replace(spec, recipe=replace(spec.recipe, **changes))


EXACT = with_recipe(precision=Precision.EXACT, arithmetic=ARITHMETIC)


@cache
def keys_of(name):
    return Keys(name.encode())


def make_row(number, length=6):
    tokens = np.arange(number, number + length, dtype="<u4").tobytes()
    return Row(tokens, b"\0" + b"\1" * (length - 1), digest("salt", number)[:16])


def gradients(steps, size):
    """Well inside a clip norm of 1."""
    stream = HashStream("test gradients")
    return [stream.uniform(size) / np.float32(size) for _ in range(steps)]


def flipped(data, position, mask=1):
    changed = bytearray(data)
    changed[position] ^= mask
    return bytes(changed)


def mutations(data, count):
    """Bytes changed, dropped, added, and the end cut off."""
    chance = random.Random(len(data))
    for _ in range(count):
        at = chance.randrange(len(data))
        yield chance.choice(
            [
                flipped(data, at, chance.randrange(1, 256)),
                data[:at] + data[at + 1 :],
                data[:at] + chance.randbytes(chance.randint(1, 4)) + data[at:],
                data[:at],
            ]
        )


def later_versions(sealed):
    """As a later release might send it: alike, with a long new field, and with nothing alike."""
    alike = msgpack.unpackb(sealed) | {"version": 2}
    return [msgpack.packb(each) for each in (alike, alike | {"new": bytes(2000)}, {"version": 2})]
