"""Files that a trainer might hand in instead of the adapter that it was paid for."""

import json
import pickle
from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from protocol.adapter import Layout, Vector, read_adapter, write_adapter


@dataclass(frozen=True)
class Materials:
    """What the invalid files are made from. Each `bytes` is an honestly trained adapter."""

    layout: Layout
    start: Vector
    honest: bytes
    of_another_architecture: bytes
    of_a_sibling_model: bytes  # The same shapes and data, on other base weights.
    of_another_task: bytes  # The same model and recipe, on other data.
    chance: np.random.Generator

    @property
    def tensors(self):
        return dict(sorted(safetensors.numpy.load(self.honest).items()))

    def pick(self, choices):
        return list(choices)[self.chance.integers(len(choices))]


def truncated(made):
    return made.honest[: made.chance.integers(len(made.honest))]


def not_safetensors(made):
    shapes = {name: value.shape for name, value in made.tensors.items()}
    noise = made.chance.bytes(len(made.honest))
    return made.pick([pickle.dumps(made.tensors), json.dumps(shapes).encode(), noise, b""])


def _with_one_tensor_changed(made, change):
    tensors = made.tensors
    name = made.pick(tensors)
    return safetensors.numpy.save(tensors | {name: np.ascontiguousarray(change(tensors[name]))})


def wrong_shape(made):
    changes = [np.transpose, np.ravel, lambda value: value[:-1], lambda value: np.tile(value, 2)]
    return _with_one_tensor_changed(made, made.pick(changes))


def wrong_type(made):
    dtype = made.pick([np.float16, np.float64, np.int32])
    return _with_one_tensor_changed(made, lambda value: value.astype(dtype))


def missing_tensor(made):
    tensors = made.tensors
    del tensors[made.pick(tensors)]
    return safetensors.numpy.save(tensors)


def extra_tensor(made):
    name = made.pick(["base_model.model.lm_head.weight", made.pick(made.tensors) + ".bias"])
    return safetensors.numpy.save(made.tensors | {name: np.ones(8, np.float32)})


def not_finite(made):
    weights = read_adapter(made.layout, made.honest)
    weights[made.chance.integers(len(weights))] = made.pick([np.nan, np.nan, np.inf, -np.inf])
    return write_adapter(made.layout, weights)


def all_zeros(made):
    return write_adapter(made.layout, np.zeros_like(made.start))


def untrained(made):
    return write_adapter(made.layout, made.start)


def random_weights(made):
    scale = 10 ** made.chance.uniform(-3, 0)
    weights = made.chance.normal(0, scale, len(made.start)).astype(np.float32)
    return write_adapter(made.layout, weights)


def worse_than_the_base(made):
    """The honest update, subtracted from the base model instead of added to it."""
    tensors = {
        name: -value if ".lora_B." in name else value for name, value in made.tensors.items()
    }
    return safetensors.numpy.save(tensors)


INVALID = {
    "truncated": truncated,
    "not_safetensors": not_safetensors,
    "wrong_shape": wrong_shape,
    "wrong_type": wrong_type,
    "missing_tensor": missing_tensor,
    "extra_tensor": extra_tensor,
    "not_finite": not_finite,
    "all_zeros": all_zeros,
    "untrained": untrained,
    "random": random_weights,
    "worse_than_the_base": worse_than_the_base,
    "another_architecture": lambda made: made.of_another_architecture,
    "sibling_model": lambda made: made.of_a_sibling_model,
    "another_task": lambda made: made.of_another_task,
}
