"""Rewrite requirements.lock from what is installed: `make lock`.

To add or upgrade a dependency, edit pyproject.toml, install it into .venv, and run this.
"""

import sys
import tomllib
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parent.parent
HEADER = """\
# Written by `make lock`. Install it with `make setup`: plain `pip install -r` refuses it, because
# fastecdsa is newer than libp2p's pin. That pin has no Linux wheel, and needs a compiler and GMP.
# torch's CUDA libraries differ between machines, so torch's own wheel picks them.
"""
OVERRIDES = {"fastecdsa": "4.0.0"}
CUDA_PREFIXES = ("nvidia-", "cuda-", "triton")


def declared_requirements() -> Iterator[Requirement]:
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = pyproject["project"]
    yield from map(Requirement, pyproject["build-system"]["requires"])
    yield from map(Requirement, project["dependencies"])
    yield from map(Requirement, project["optional-dependencies"]["dev"])


def installed_versions() -> dict[str, str]:
    """Each package that the project needs, directly or not."""
    versions: dict[str, str] = {}
    visited: set[tuple[str, str]] = set()
    waiting = list(declared_requirements())
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        if name.startswith(CUDA_PREFIXES):
            continue
        installed = distribution(name)
        versions[name] = OVERRIDES.get(name, Version(installed.version).public)
        for extra in ("", *requirement.extras):
            if (name, extra) not in visited:
                visited.add((name, extra))
                needs = map(Requirement, installed.requires or [])
                waiting += [n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})]
    return versions


def main() -> None:
    try:
        versions = installed_versions()
    except PackageNotFoundError as error:
        sys.exit(f"{error.name} is needed but not installed. Install it with .venv/bin/pip first.")
    pins = "".join(f"{name}=={version}\n" for name, version in sorted(versions.items()))
    (ROOT / "requirements.lock").write_text(HEADER + pins)


if __name__ == "__main__":
    main()
