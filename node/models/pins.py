"""Pins a model's files by size and hash, and checks files against a pin."""

import hashlib
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub
from filelock import FileLock
from safetensors import SafetensorError, safe_open

from node.models.errors import UnusableModelError
from node.models.layout import file_names, loaded_files
from protocol.codec import decode, encode
from protocol.errors import PeerError
from protocol.model import ModelFile, ModelPin

_CACHE_HASH_ABOVE_BYTES = 16 * 2**20


def pin_folder(folder: Path, hub_name: str | None = None, revision: str | None = None) -> ModelPin:
    files = tuple(_describe(folder / name) for name in loaded_files(folder, file_names(folder)))
    pin = ModelPin(files, hub_name, revision)
    try:
        return decode(encode(pin), ModelPin)
    except PeerError as error:
        raise UnusableModelError(
            f"its {len(files)} files are more than a pin can hold. Save it in larger shards."
        ) from error


def _describe(path: Path) -> ModelFile:
    if path.suffix == ".safetensors":
        try:
            safe_open(path, framework="numpy")
        except SafetensorError as error:
            raise UnusableModelError(
                f"{path.name} is cut short or is not a safetensors file. "
                "Download it again (in a git clone: git lfs pull)."
            ) from error
    size_bytes = path.stat().st_size
    if size_bytes > _CACHE_HASH_ABOVE_BYTES:
        with suppress(OSError):  # A read-only cache only costs time.
            return ModelFile(path.name, size_bytes, _cached_sha256(path))
    return ModelFile(path.name, size_bytes, _sha256(path))


def _sha256(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _cached_sha256(path: Path) -> bytes:
    """Hash each version of a large file once, however many nodes on this machine ask at once."""
    stat = path.stat()
    version = (str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    folder = hub.cached_assets_path("peertune", "sha256")
    cached = folder / hashlib.sha256(ascii(version).encode()).hexdigest()
    with FileLock(cached.with_suffix(".lock")):
        if not cached.exists() or cached.stat().st_size != hashlib.sha256().digest_size:
            cached.write_bytes(_sha256(path))
        return cached.read_bytes()


def check_same_files(pin: ModelPin, loaded: list[str]) -> None:
    if [file.name for file in pin.files] != loaded:
        raise UnusableModelError("the pin does not list exactly the files that would be loaded.")


def check_same_content(file: ModelFile, folder: Path) -> None:
    if _describe(folder / file.name) != file:
        raise UnusableModelError(f"{file.name} does not match its pinned size and hash.")
