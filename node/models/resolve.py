"""Resolves a name, a folder or a peer's pin to a checked base model on this machine.

These functions block on the disk and the network: call them in a thread.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from node.common.files import user_path
from node.models.dimensions import ModelDimensions, read_dimensions
from node.models.errors import ModelUnavailableError, UnusableModelError, reported_as
from node.models.exact_coverage import ExactCoverage, read_exact_coverage
from node.models.hub import download_latest, download_pinned, find_cached, is_hub_name
from node.models.layout import CONFIG, file_names, loaded_files
from node.models.pins import check_same_content, check_same_files, pin_folder
from protocol.codec import decode, encode
from protocol.errors import PeerError, UserError
from protocol.model import ModelPin


@dataclass(frozen=True)
class LocalModel:
    """A base model whose files are in `folder`, and match `pin`."""

    pin: ModelPin
    folder: Path

    @cached_property
    def dimensions(self) -> ModelDimensions:
        with reported_as(PeerError, self.pin.label):
            return read_dimensions(self.folder)

    @cached_property
    def exact_coverage(self) -> ExactCoverage:
        with reported_as(PeerError, self.pin.label):
            return read_exact_coverage(self.folder)


def resolve_model(name_or_folder: str) -> LocalModel:
    """Pin the model that a user named. An existing folder wins over a Hub name."""
    if not name_or_folder.strip():
        raise UserError("No model was named. Give a Hugging Face model name or a folder.")
    with reported_as(UserError, name_or_folder):
        path = user_path(name_or_folder)
        if path.is_dir():
            return LocalModel(pin_folder(path), path.resolve())
        if path.exists():
            raise UnusableModelError(
                f"this is a file. Give the model's folder, which holds {CONFIG}."
            )
        if not is_hub_name(name_or_folder):
            raise UnusableModelError(
                "no such folder. Check the path, or give a Hugging Face name such as "
                "HuggingFaceTB/SmolLM2-135M."
            )
        try:
            folder = download_latest(name_or_folder)
        except ModelUnavailableError as error:
            cached = find_cached(name_or_folder)
            if cached is None:
                raise UnusableModelError(f"no such folder, and {error}") from error
            folder = cached
        return LocalModel(pin_folder(folder, name_or_folder, revision=folder.name), folder)


def fetch_pinned(pin: ModelPin) -> LocalModel:
    """Get the files of an untrusted pin from the Hub or its cache, and prove that they match.

    The folder need not hold a tokenizer. Every failure is a `PeerError`.
    """
    with reported_as(PeerError, pin.label):
        decode(encode(pin), ModelPin)
        if pin.hub_name is None:
            raise UnusableModelError(
                "the pin names no Hub model. To serve it, give its folder as --model."
            )
        folder = find_cached(pin.hub_name, pin.revision) if pin.revision else None
        if folder is None:
            folder = download_pinned(pin, pin.hub_name)
        check_same_files(pin, loaded_files(folder, file_names(folder)))
        for file in pin.files:
            check_same_content(file, folder)
        return LocalModel(pin, folder)
