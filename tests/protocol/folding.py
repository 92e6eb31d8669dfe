"""One fixed, awkward fold. Run as a module, it prints its hash and the kernels that made it."""

import json

import numpy as np
from numpy.lib.introspect import opt_func_info

from protocol.fold import Fold
from protocol.hashing import HashStream, content_hash
from tests.protocol.samples import RECIPE

SIZE = 1003  # Leaves a tail after any vector width.


def awkward_values(*name):
    """From about 1 down through the denormals to zero, of both signs."""
    exponents = -(np.arange(SIZE) % 160)
    return np.ldexp(HashStream("awkward", *name).uniform(SIZE), exponents).astype(np.float32)


START = awkward_values()
GRADIENTS = [awkward_values(step) for step in range(RECIPE.total_steps)]


def folded(recipe=RECIPE, start=START, gradients=GRADIENTS, first_step=0):
    fold = Fold(recipe, first_step, start)
    for gradient in gradients:
        fold.apply(gradient)
    return fold.weights


def fingerprint(weights):
    return content_hash(weights.astype("<f4").tobytes()).hex()[:32]


def kernels():
    """The kernel in use and those on offer, for each float32 operation of the fold."""
    found = opt_func_info("^(add|subtract|multiply|divide|sqrt)$", "float32")
    return {name: kernel for name, by_type in found.items() for kernel in by_type.values()}


if __name__ == "__main__":
    print(json.dumps({"hash": fingerprint(folded()), "kernels": kernels()}))
