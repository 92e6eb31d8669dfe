"""An ARM Python to run under qemu-user, unpacked from Debian's packages and from wheels."""

import compileall
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from platformdirs import user_cache_path

from protocol.hashing import content_hash
from tests.benchmarks.common import say

_QEMU = "qemu-aarch64"
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_WHEELS = (
    "numpy",
    "llvmlite",
    "msgspec",
    "msgpack",
    "safetensors",
    "blake3",
    "platformdirs",
    "eth-abi",
    "pynacl",
)
_PLATFORMS = ("manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 37)))


class NoArmError(Exception):
    """Says why this machine cannot run ARM code."""


def arm_python():
    """Give the command that starts it. The first call downloads it into the user's cache."""
    for tool in (_QEMU, "apt-get", "dpkg-deb"):
        if not shutil.which(tool):
            raise NoArmError(f"{tool} is not installed; it takes Debian and its qemu-user package")
    wheels = [f"{name}=={version(name)}" for name in _WHEELS]
    key = content_hash(" ".join([_PYTHON, *wheels]).encode()).hex()[:16]
    root = user_cache_path("peertune", ensure_exists=True) / f"arm-{key}"
    if not root.exists():
        say(f"Installing an ARM Python in {root}")
        with tempfile.TemporaryDirectory(dir=root.parent) as name:
            _unpack_python(Path(name) / "apt", Path(name) / "root")
            _install_wheels(wheels, Path(name) / "root" / "wheels")
            (Path(name) / "root").rename(root)
    paths = os.pathsep.join(map(str, [Path(__file__).parents[3], root / "wheels"]))
    return [
        *(_QEMU, "-cpu", "cortex-a72", "-L", str(root)),
        *("-E", f"PYTHONHOME={root / 'usr'}", "-E", f"PYTHONPATH={paths}"),
        *(str(root / "usr" / "bin" / f"python{_PYTHON}"), "-s"),
    ]


def _unpack_python(state, root):
    """apt gets a state of its own, so the system's is not touched and root is not needed."""
    for folder in ("lists/partial", "archives/partial"):
        (state / folder).mkdir(parents=True)
    (state / "status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::State::Lists": state / "lists",
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    _run(*apt, "update")
    packages = (f"python{_PYTHON}", "libstdc++6")
    _run(*apt, "install", "-y", "--download-only", "--no-install-recommends", *packages)
    for package in (state / "archives").glob("*.deb"):
        _run("dpkg-deb", "--extract", package, root)
    compileall.compile_dir(root / "usr" / "lib" / f"python{_PYTHON}", quiet=2)


def _install_wheels(wheels, folder):
    platforms = (f"--platform={name}_aarch64" for name in _PLATFORMS)
    pip = (sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:")
    _run(*pip, *platforms, "--target", folder, *wheels)


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise NoArmError(f"the ARM Python could not be installed: {done.stderr.strip()[-500:]}")
