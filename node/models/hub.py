"""Downloads models and adapters from the Hugging Face Hub, or finds them in its cache."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import msgspec
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]  # The one it raises from.
from huggingface_hub.utils.tqdm import tqdm

from node.models.errors import ModelUnavailableError, UnusableModelError
from node.models.layout import (
    CONFIG,
    INDEX,
    MAX_JSON_BYTES,
    TOKENIZER_AND_GENERATION_FILES,
    WEIGHTS,
    check_layout,
    file_names,
    loaded_files,
)
from node.models.pins import check_same_content, check_same_files
from protocol.model import HubName, ModelFile, ModelPin
from protocol.receipt import ADAPTER_FILE, CARD_FILE, CONFIG_FILE, METRICS_FILE, RECEIPT_FILE

HUB_TIMEOUT_S = 10
_ADAPTER_EXTRA_FILES = TOKENIZER_AND_GENERATION_FILES | {CARD_FILE, METRICS_FILE, RECEIPT_FILE}


class _NoProgress(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]


def is_hub_name(name: str) -> bool:
    try:
        msgspec.convert(name, HubName)
    except msgspec.ValidationError:
        return False
    return True


@contextmanager
def hub_errors() -> Iterator[None]:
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
        raise ModelUnavailableError(
            "the model is gated. Accept its terms on the Hugging Face Hub, then run "
            "`hf auth login`."
        ) from error
    except HfHubHTTPError as error:
        is_refusal = error.response.status_code in (400, 401, 403, 404)
        raise ModelUnavailableError(unknown if is_refusal else unreachable) from error
    except HFValidationError as error:
        raise ModelUnavailableError(unknown) from error
    except (httpx.HTTPError, OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno is not None:
            raise  # This machine's disk, not the Hub.
        if isinstance(error.__cause__, HfHubHTTPError):
            with hub_errors():
                raise error.__cause__ from None
        raise ModelUnavailableError(unreachable) from error


def _list_files(name: str, revision: str | None) -> tuple[str, set[str]]:
    """Ask for the commit that `revision` stands for, and the names of its files."""
    with hub_errors():
        info = hub.model_info(name, revision=revision, timeout=HUB_TIMEOUT_S)
    if info.sha is None:
        raise ModelUnavailableError("the Hugging Face Hub named no commit for it. Try again later.")
    return info.sha, {file.rfilename for file in info.siblings or ()}


def _download(name: str, revision: str | None, file_name: str) -> Path:
    """Download one file, and return the snapshot folder, which is named after its commit."""
    with hub_errors():
        path = hub.hf_hub_download(name, file_name, revision=revision, tqdm_class=_NoProgress)
    return Path(path).parent


def download_latest(name: str) -> Path:
    """Download the newest commit's config, weights and tokenizer."""
    _, names = _list_files(name, None)
    check_layout(names)
    # Asking by branch makes the cache remember the commit, which offline use needs.
    folder = _download(name, None, CONFIG)
    if WEIGHTS not in names:
        _download(name, folder.name, INDEX)
    for file_name in (*(names & TOKENIZER_AND_GENERATION_FILES), *loaded_files(folder, names)):
        _download(name, folder.name, file_name)
    return folder


def download_pinned(pin: ModelPin, name: str) -> Path:
    """Download a pin's files, refusing any whose size on the Hub is not the pinned one."""
    commit, names = _list_files(name, pin.revision)
    check_layout(names)
    pinned = {file.name: file for file in pin.files}
    # The small files go first: they may rule the model out before any weights are fetched.
    small = [CONFIG] if WEIGHTS in names else [CONFIG, INDEX]
    for file_name in small:
        if file_name not in pinned:
            check_same_files(pin, small)
        if pinned[file_name].size_bytes > MAX_JSON_BYTES:
            raise UnusableModelError(f"{file_name} is larger than {MAX_JSON_BYTES // 2**20} MiB.")
        _check_size_on_hub(name, commit, pinned[file_name])
        folder = _download(name, commit, file_name)
        check_same_content(pinned[file_name], folder)
    check_same_files(pin, loaded_files(folder, names))
    weights = [file for file in pin.files if file.name not in small]
    for file in weights:
        _check_size_on_hub(name, commit, file)
    for file in weights:
        _download(name, commit, file.name)
    return folder


def _check_size_on_hub(name: str, commit: str, file: ModelFile) -> None:
    with hub_errors():
        url = hub.hf_hub_url(name, file.name, revision=commit)
        size_bytes = hub.get_hf_file_metadata(url, timeout=HUB_TIMEOUT_S).size
    if size_bytes is not None and size_bytes != file.size_bytes:
        raise UnusableModelError(
            f"{file.name} has {size_bytes:,} bytes on the Hub, but is pinned at "
            f"{file.size_bytes:,}."
        )


def find_cached(name: str, revision: str | None = None) -> Path | None:
    """Find the cached snapshot, if it holds a whole, usable model."""
    with suppress(HFValidationError, UnusableModelError):
        config = hub.try_to_load_from_cache(name, CONFIG, revision=revision)
        if isinstance(config, str):
            folder = Path(config).parent
            loaded_files(folder, file_names(folder))
            return folder
    return None


def download_without_weights(name: str) -> Path:
    try:
        _, names = _list_files(name, None)
        check_layout(names)
        folder = _download(name, None, CONFIG)
        for file_name in names & TOKENIZER_AND_GENERATION_FILES:
            _download(name, folder.name, file_name)
    except ModelUnavailableError as error:
        cached = hub.try_to_load_from_cache(name, CONFIG)
        if not isinstance(cached, str):
            raise UnusableModelError(f"no such folder, and {error}") from error
        return Path(cached).parent
    return folder


def download_adapter(name: str) -> Path:
    try:
        _, names = _list_files(name, None)
        if CONFIG_FILE not in names:
            raise UnusableModelError(f"this is not an adapter: on the Hub it has no {CONFIG_FILE}.")
        if ADAPTER_FILE not in names:
            raise UnusableModelError(
                f"it has no {ADAPTER_FILE}, and other weight formats are never loaded."
            )
        folder = _download(name, None, CONFIG_FILE)
        # The weights go last, so that a cached copy which has them is whole.
        for file_name in (*(names & _ADAPTER_EXTRA_FILES), ADAPTER_FILE):
            _download(name, folder.name, file_name)
    except ModelUnavailableError as error:
        cached = hub.try_to_load_from_cache(name, ADAPTER_FILE)
        if not isinstance(cached, str):
            raise UnusableModelError(f"no such folder, and {error}") from error
        return Path(cached).parent
    return folder
