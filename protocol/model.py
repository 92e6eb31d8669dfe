"""A base model, named by the hashes of the files that decide what it computes."""

from typing import Annotated

from msgspec import Meta

from protocol.codec import Count, Hash, Record, TaggedRecord, encode
from protocol.hashing import digest

# ASCII only: which other characters are letters depends on the version of Python.
HubName = Annotated[str, Meta(pattern=r"(?a)^[A-Za-z0-9][\w.-]{0,95}(/[A-Za-z0-9][\w.-]{0,95})?\Z")]
_FileName = Annotated[
    str,
    Meta(
        pattern=r"(?a)^(config\.json|model\.safetensors\.index\.json|\w[\w.-]{0,95}\.safetensors)\Z"
    ),
]


class ModelFile(Record, frozen=True):
    """The name, size and hash of one of a base model's files."""

    name: _FileName
    size_bytes: Count
    sha256: Hash


class ModelPin(TaggedRecord, frozen=True):
    """A base model, identified by its config and weight files in name order.

    The Hub name and revision are only hints.
    """

    TAG = "ModelPin"

    files: Annotated[tuple[ModelFile, ...], Meta(min_length=2, max_length=256)]
    hub_name: HubName | None = None
    revision: Annotated[str, Meta(pattern=r"^[0-9a-f]{40}\Z")] | None = None

    @property
    def id(self) -> bytes:
        """The hash of the model's files, which is also the id of its ordinary pool."""
        return digest("model", *map(encode, self.files))

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files)

    @property
    def label(self) -> str:
        return self.hub_name or f"model {self.id.hex()[:12]}"


def pool_id(model_id: bytes, arithmetic: str | None) -> bytes:
    """Return the id of the pool whose verifiers check a model's tasks in this arithmetic.

    The chain draws from a whole pool, so those who have proved an exact arithmetic need their own.
    """
    return model_id if arithmetic is None else digest("exact pool", model_id, arithmetic.encode())
