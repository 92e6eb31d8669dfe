"""Importing large libraries quickly."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Keep the garbage collector away from the objects that are made inside, for good.

    Modules live as long as the process. Searching them for cycles again and again takes a fifth
    or more of the time to import torch or libp2p.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
