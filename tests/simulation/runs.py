"""Running cases by name, in a process that makes them repeatable.

The slow imports wait, since that process may first have to replace itself.
"""

import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from node.common.imports import importing_libraries
from tests.benchmarks.common import say


def require_fixed_hashing():
    """A set's order follows the hash seed, which can only be fixed before Python starts."""
    if os.environ.get("PYTHONHASHSEED") != "0":
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": "0"})


@contextmanager
def open_dispatcher():
    with importing_libraries():
        import tests.simulation.world  # noqa: F401
        from tests.simulation.worker import SharedDispatcher

    with tempfile.TemporaryDirectory(prefix="peertune-dispatcher-") as folder:
        yield SharedDispatcher(Path(folder))


def run_case(name, dispatcher, show=None):
    from tests.simulation.cases import parse_case
    from tests.simulation.world import World

    try:
        world = World(parse_case(name), dispatcher, show).run()
    except BaseException:
        say(replay_hint(name))
        raise
    if world.faults_found:
        say(f"{name}: {'; '.join(dict.fromkeys(world.faults_found))}. {replay_hint(name)}")
    return world


def replay_hint(name):
    return f"Replay it with: .venv/bin/python -m tests.simulation {name} --trace"


def summary(world):
    return {
        "case": world.case.name,
        "digest": world.digest,
        "faults_found": list(dict.fromkeys(world.faults_found)),
        "virtual_s": round(world.seconds),
        "jobs": world.jobs,
        "results": world.results,
        "struck": world.struck,
        "links": world.links.counts,
    }


def sweep(dispatcher, seed, faults, setup, machine, first_effect=None):
    """A case for each fault at each of the machine's effects, as a run with no fault lists them."""
    effects = run_case(f"{seed}/{setup}", dispatcher).machines[machine].effects
    first = effects.index(first_effect) if first_effect else 0
    return [
        f"{seed}/{setup}/{machine}/{how}/{number}"
        for number in range(first + 1, len(effects) + 1)
        for how in faults
    ]
