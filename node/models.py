"""From a name, a folder or a peer's pin to a checked base model on this machine.

These functions block on the disk and the network: call them in a thread.
"""

import hashlib
import importlib.util
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import msgspec
from filelock import FileLock
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]  # The one it raises from.
from huggingface_hub.utils.tqdm import tqdm
from safetensors import SafetensorError, safe_open

from node.data.nesting import is_too_deep
from protocol.codec import decode, encode
from protocol.errors import PeerError, UserError
from protocol.model import HubName, ModelFile, ModelPin

HUB_TIMEOUT_S = 10
MAX_JSON_BYTES = 32 * 2**20
_REMEMBER_HASH_ABOVE_BYTES = 16 * 2**20

_CONFIG = "config.json"
_ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SHARD_NAME = re.compile(r"\w[\w.-]{0,95}\.safetensors")
_TOKENIZER_AND_GENERATION_FILES = frozenset(
    {
        "added_tokens.json",
        "chat_template.jinja",
        "chat_template.json",
        "generation_config.json",
        "merges.txt",
        "sentencepiece.bpe.model",
        "special_tokens_map.json",
        "spiece.model",
        "tokenizer.json",
        "tokenizer.model",
        "tokenizer_config.json",
        "vocab.json",
        "vocab.txt",
    }
)
_CAUSAL_ARCHITECTURES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(frozen=True)
class LocalModel:
    pin: ModelPin
    folder: Path


class _Unusable(Exception):
    """Why a model cannot be used. The entry points know whose fault that is."""


class _Unavailable(_Unusable):
    """The Hub did not hand the model over, so a cached copy is worth trying."""


def resolve_model(name_or_folder: str) -> LocalModel:
    """Pin the model that a user named. An existing folder wins over a Hub name."""
    if not name_or_folder.strip():
        raise UserError("No model was named. Give a Hugging Face model name or a folder.")
    with _reported_as(UserError, name_or_folder):
        path = Path(name_or_folder)
        with suppress(RuntimeError):  # No such home folder.
            path = path.expanduser()
        if path.is_dir():
            return LocalModel(_pin(path), path.resolve())
        if path.exists():
            raise _Unusable(f"this is a file. Give the model's folder, which holds {_CONFIG}.")
        if not _is_hub_name(name_or_folder):
            raise _Unusable(
                "no such folder. Check the path, or give a Hugging Face name such as "
                "HuggingFaceTB/SmolLM2-135M."
            )
        try:
            folder = _download_latest(name_or_folder)
        except _Unavailable as error:
            cached = _find_cached(name_or_folder)
            if cached is None:
                raise _Unusable(f"no such folder, and {error}") from error
            folder = cached
        return LocalModel(_pin(folder, name_or_folder, revision=folder.name), folder)


def fetch_pinned(pin: ModelPin) -> LocalModel:
    """Get the files of an untrusted pin from the Hub or its cache, and prove that they match.

    The folder need not hold a tokenizer. Every failure is a `PeerError`.
    """
    with _reported_as(PeerError, pin.label):
        decode(encode(pin), ModelPin)
        if pin.hub_name is None:
            raise _Unusable("the pin names no Hub model. To serve it, give its folder as --model.")
        folder = _find_cached(pin.hub_name, pin.revision) if pin.revision else None
        if folder is None:
            folder = _download_pinned(pin, pin.hub_name)
        _check_same_files(pin, _loaded_files(folder, _names_in(folder)))
        for file in pin.files:
            _check_same_content(file, folder)
        return LocalModel(pin, folder)


@contextmanager
def _reported_as(fault: type[UserError | PeerError], label: str) -> Iterator[None]:
    try:
        yield
    except _Unusable as error:
        raise fault(f"{label}: {error}") from error
    except OSError as error:
        raise fault(
            f"{label}: cannot use its files ({error.strerror or type(error).__name__}). "
            "Check the permissions and the free disk space."
        ) from error


# What transformers would load


def _pin(folder: Path, hub_name: str | None = None, revision: str | None = None) -> ModelPin:
    files = tuple(_describe(folder / name) for name in _loaded_files(folder, _names_in(folder)))
    pin = ModelPin(files, hub_name, revision)
    try:
        return decode(encode(pin), ModelPin)
    except PeerError as error:
        raise _Unusable(
            f"its {len(files)} files are more than a pin can hold. Save it in larger shards."
        ) from error


def _names_in(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if path.is_file()}


def _check_layout(names: Collection[str]) -> None:
    # Even beside full weights, transformers would load the adapter on top, unpinned.
    if _ADAPTER_CONFIG in names:
        raise _Unusable(
            f"this is an adapter, not a model (it has {_ADAPTER_CONFIG}). "
            "Name its base model, or merge the two first."
        )
    if _CONFIG not in names:
        raise _Unusable(f"it has no {_CONFIG}. Name a model in the transformers format.")
    if _WEIGHTS not in names and _INDEX not in names:
        raise _Unusable(
            f"it has no {_WEIGHTS}, and other weight formats are never loaded. "
            "Convert it with save_pretrained, or choose another model."
        )


def _loaded_files(folder: Path, names: Collection[str]) -> list[str]:
    """Which of `names` decide what the model computes. Reads only the config and the index."""
    _check_layout(names)
    _check_config(_read_json(folder / _CONFIG))
    if _WEIGHTS in names:
        return [_CONFIG, _WEIGHTS]
    weight_map = _read_json(folder / _INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise _Unusable(f"{_INDEX} lists no weights. Save or download the model again.")
    for shard in weight_map.values():
        if not isinstance(shard, str) or not _SHARD_NAME.fullmatch(shard):
            raise _Unusable(
                f"{_INDEX} points to {shard!a:.80}, which is not a safetensors file inside the "
                "model's folder. Save the model again with save_pretrained."
            )
        if shard not in names:
            raise _Unusable(f"the shard {shard} is missing. Save or download the model again.")
    return sorted({_CONFIG, _INDEX, *weight_map.values()})


def _read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size <= MAX_JSON_BYTES:
        with suppress(ValueError):
            text = path.read_text(encoding="utf-8")
            if not is_too_deep(text) and isinstance(value := json.loads(text), dict):
                return value
    raise _Unusable(f"{path.name} is not a usable JSON object. Save or download the model again.")


def _check_config(config: dict[str, Any]) -> None:
    if _needs_remote_code(config):
        raise _Unusable(
            "it needs remote code, which is never run. Choose a model that transformers supports."
        )
    for key, value in _settings(config):
        if key == "quantization_config" and value is not None:
            raise _Unusable("it is quantised, so it cannot be audited. Name the original model.")
        if key in ("transformers_weights", "configuration_files"):
            raise _Unusable(f'"{key}" in {_CONFIG} would load unpinned files. Remove the key.')
        # An implementation with a slash in its name is a kernel that is fetched from the Hub.
        if "_implementation" in key and "/" in str(value):
            raise _Unusable(f"{key!a:.80} in {_CONFIG} names remote code. Remove the key.")
    architectures = config.get("architectures")
    if config.get("is_encoder_decoder") or (
        isinstance(architectures, list)
        and architectures
        and not any(str(name).endswith(_CAUSAL_ARCHITECTURES) for name in architectures)
    ):
        raise _Unusable("it is not a causal language model. Choose a text-generation model.")


def _settings(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield key, value
        if isinstance(value, dict):
            yield from _settings(value)


def _needs_remote_code(config: dict[str, Any]) -> bool:
    """Models such as Phi-3 still point to their own copy of code that transformers now ships."""
    auto_map = config.get("auto_map")
    if not auto_map:
        return False
    model_type = str(config.get("model_type"))
    if not isinstance(auto_map, dict) or not re.fullmatch(r"\w{1,64}", model_type):
        return True
    module = f"modeling_{model_type}"
    if f"{module}." not in str(auto_map.get("AutoModelForCausalLM", f"{module}.")):
        return True
    package = importlib.util.find_spec("transformers")
    if package is None or package.origin is None:
        return True
    return not (Path(package.origin).parent / "models" / model_type / f"{module}.py").is_file()


# Hashes


def _describe(path: Path) -> ModelFile:
    if path.suffix == ".safetensors":
        try:
            safe_open(path, framework="numpy")
        except SafetensorError as error:
            raise _Unusable(
                f"{path.name} is cut short or is not a safetensors file. "
                "Download it again (in a git clone: git lfs pull)."
            ) from error
    size_bytes = path.stat().st_size
    if size_bytes > _REMEMBER_HASH_ABOVE_BYTES:
        with suppress(OSError):  # A read-only cache only costs time.
            return ModelFile(path.name, size_bytes, _remembered_sha256(path))
    return ModelFile(path.name, size_bytes, _sha256(path))


def _sha256(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _remembered_sha256(path: Path) -> bytes:
    """Hash each version of a large file once, however many nodes on this machine ask at once."""
    stat = path.stat()
    version = (str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    folder = hub.cached_assets_path("peertune", "sha256")
    memo = folder / hashlib.sha256(ascii(version).encode()).hexdigest()
    with FileLock(memo.with_suffix(".lock")):
        if not memo.exists() or memo.stat().st_size != hashlib.sha256().digest_size:
            memo.write_bytes(_sha256(path))
        return memo.read_bytes()


def _check_same_files(pin: ModelPin, loaded: list[str]) -> None:
    if [file.name for file in pin.files] != loaded:
        raise _Unusable("the pin does not list exactly the files that would be loaded.")


def _check_same_content(file: ModelFile, folder: Path) -> None:
    if _describe(folder / file.name) != file:
        raise _Unusable(f"{file.name} does not match its pinned size and hash.")


# The Hub


class _NoProgress(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]


def _is_hub_name(name: str) -> bool:
    try:
        msgspec.convert(name, HubName)
    except msgspec.ValidationError:
        return False
    return True


@contextmanager
def _asking_hub() -> Iterator[None]:
    """Put the Hub's failures in our own words: its text is long, and not ours to print."""
    unknown = (
        "the Hugging Face Hub has no such model, or will not show it. Check the spelling; "
        "for a private or gated model, run `hf auth login`."
    )
    unreachable = (
        "the Hugging Face Hub cannot be reached and the model is not in the cache. "
        "Check the connection and HF_HUB_OFFLINE, then try again."
    )
    try:
        yield
    except GatedRepoError as error:
        raise _Unavailable(
            "the model is gated. Accept its terms on the Hugging Face Hub, then run "
            "`hf auth login`."
        ) from error
    except HfHubHTTPError as error:
        is_refusal = error.response.status_code in (400, 401, 403, 404)
        raise _Unavailable(unknown if is_refusal else unreachable) from error
    except HFValidationError as error:
        raise _Unavailable(unknown) from error
    except (httpx.HTTPError, OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno is not None:
            raise  # This machine's disk, not the Hub.
        if isinstance(error.__cause__, HfHubHTTPError):
            with _asking_hub():
                raise error.__cause__ from None
        raise _Unavailable(unreachable) from error


def _list_files(name: str, revision: str | None) -> tuple[str, set[str]]:
    """The commit that `revision` stands for, and the names of its files."""
    with _asking_hub():
        info = hub.model_info(name, revision=revision, timeout=HUB_TIMEOUT_S)
    if info.sha is None:
        raise _Unavailable("the Hugging Face Hub named no commit for it. Try again later.")
    return info.sha, {file.rfilename for file in info.siblings or ()}


def _download(name: str, revision: str | None, file_name: str) -> Path:
    """Returns the snapshot folder, which is named after its commit."""
    with _asking_hub():
        path = hub.hf_hub_download(name, file_name, revision=revision, tqdm_class=_NoProgress)
    return Path(path).parent


def _download_latest(name: str) -> Path:
    _, names = _list_files(name, None)
    _check_layout(names)
    # Asking by branch makes the cache remember the commit, which offline use needs.
    folder = _download(name, None, _CONFIG)
    if _WEIGHTS not in names:
        _download(name, folder.name, _INDEX)
    for file_name in (*(names & _TOKENIZER_AND_GENERATION_FILES), *_loaded_files(folder, names)):
        _download(name, folder.name, file_name)
    return folder


def _download_pinned(pin: ModelPin, name: str) -> Path:
    commit, names = _list_files(name, pin.revision)
    _check_layout(names)
    pinned = {file.name: file for file in pin.files}
    # The small files go first: they may rule the model out before any weights are fetched.
    small = [_CONFIG] if _WEIGHTS in names else [_CONFIG, _INDEX]
    for file_name in small:
        if file_name not in pinned:
            _check_same_files(pin, small)
        if pinned[file_name].size_bytes > MAX_JSON_BYTES:
            raise _Unusable(f"{file_name} is larger than {MAX_JSON_BYTES // 2**20} MiB.")
        _check_announced(name, commit, pinned[file_name])
        folder = _download(name, commit, file_name)
        _check_same_content(pinned[file_name], folder)
    _check_same_files(pin, _loaded_files(folder, names))
    weights = [file for file in pin.files if file.name not in small]
    for file in weights:
        _check_announced(name, commit, file)
    for file in weights:
        _download(name, commit, file.name)
    return folder


def _check_announced(name: str, commit: str, file: ModelFile) -> None:
    with _asking_hub():
        url = hub.hf_hub_url(name, file.name, revision=commit)
        size_bytes = hub.get_hf_file_metadata(url, timeout=HUB_TIMEOUT_S).size
    if size_bytes is not None and size_bytes != file.size_bytes:
        raise _Unusable(
            f"{file.name} has {size_bytes:,} bytes on the Hub, but is pinned at "
            f"{file.size_bytes:,}."
        )


def _find_cached(name: str, revision: str | None = None) -> Path | None:
    """The cached snapshot, if it holds a whole, usable model."""
    with suppress(HFValidationError, _Unusable):
        config = hub.try_to_load_from_cache(name, _CONFIG, revision=revision)
        if isinstance(config, str):
            folder = Path(config).parent
            _loaded_files(folder, _names_in(folder))
            return folder
    return None
