"""How much memory there is for this process, inside any limit of its container or service."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

# The files of a limit and of what is used, and the part of that which is only cache.
_VERSION_2 = ("", "memory.max", "memory.current", ("active_file", "inactive_file"))
_VERSION_1 = (
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


@dataclass(frozen=True)
class Memory:
    """How much memory there is in all, and how much of it is free."""

    total_bytes: int
    free_bytes: int


def find_memory(root: Path = Path("/")) -> Memory:
    """Return the least of the machine's memory and the limits of this process's cgroups."""
    machine = psutil.virtual_memory()
    limits = [Memory(machine.total, machine.available), *_group_limits(root)]
    return Memory(min(x.total_bytes for x in limits), min(x.free_bytes for x in limits))


def _group_limits(root: Path) -> Iterator[Memory]:
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    groups = dict(line.split(":", 2)[1:] for line in lines)
    for controller, limit_file, used_file, cache_keys in (_VERSION_2, _VERSION_1):
        group = Path(groups.get(controller, "").lstrip("/"))
        for above in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controller / above
            with suppress(OSError, ValueError):  # No such group here, or "max".
                limit = int((folder / limit_file).read_text())
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = sum(int(stats.get(key, 0)) for key in cache_keys)
                yield Memory(limit, limit - int((folder / used_file).read_text()) + cached)
