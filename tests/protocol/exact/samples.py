"""Inputs for the tests of the exact step."""

import numpy as np

from protocol.exact.reference import ReferenceModel
from protocol.exact.vectors import ADAPTER_SCALE
from protocol.rows import SALT_BYTES, Row

# Quiet and signalling, of both signs, with small and large payloads.
NAN_BITS = (0x7FC00000, 0xFFC00000, 0x7FFFFFFF, 0x7F800001, 0x7FA00000, 0xFFA00000)


def from_bits(bits):
    return np.array(bits, np.uint32).view(np.float32)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def row_of(tokens, labelled):
    labels = np.zeros(len(tokens), np.uint8)
    labels[list(labelled)] = 1
    return Row(np.array(tokens, "<u4").tobytes(), labels.tobytes(), bytes(SALT_BYTES))


def reference_of(known):
    model = ReferenceModel(known.architecture, known.tensor)
    model.set_adapter(known.layout, known.adapter(), ADAPTER_SCALE)
    return model


def hard_matrices(seed, rows, width):
    """Matrices, by name, that press on the bounds of the integers."""
    chance = np.random.default_rng(seed)
    shape = rows, width
    noise, signs = chance.standard_normal(shape), chance.choice([-1, 1], shape)
    specials = [np.nan, np.inf, -np.inf, 3e38, 2.0**40, 2.0**-60, 2.0**-149, -0.0, 1]
    by_row, by_column = (2.0 ** chance.uniform(-30, 30, size) for size in ((rows, 1), width))
    matrices = {
        "normal": noise,
        "zero": np.zeros(shape),
        "equal sizes": signs * chance.uniform(1, 2, (rows, 1)),
        # The norm's scale leaves nearly all of these just over a half, so they all round up.
        "rounding up": np.where(np.arange(width) % 128 < 4, 2044, 0.51) * signs,
        "few large": noise * np.where(chance.random(shape) < 0.03, 1e4, 1),
        "one column": noise * (np.arange(width) == width - 1),
        "one row": noise * (np.arange(rows) == rows - 1)[:, None],
        "diagonal": np.eye(rows, width) + noise * 1e-6,
        "uneven rows and columns": noise * by_row * by_column,
        "heavy tails": chance.standard_cauchy(shape) ** 3,
        "squares underflow": noise * 2.0 ** chance.uniform(-80, -45, (rows, 1)),
        "at the weights' floor": noise * 2.0 ** chance.uniform(-55, -15, (rows, 1)),
        "specials": chance.choice(specials, shape) * signs,
    }
    matrices = {name: each.astype(np.float32) for name, each in matrices.items()}
    return matrices | {"any bits": from_bits(chance.integers(2**32, size=shape))}
