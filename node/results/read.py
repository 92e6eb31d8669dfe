"""Read a result folder's receipt, and the files that it covers."""

from pathlib import Path

from protocol.adapter import max_adapter_bytes
from protocol.bounded_json import parse_json
from protocol.hashing import content_hash
from protocol.job_history import AnyTaskReceipt
from protocol.job_plan import JobPlan
from protocol.receipt import (
    RECEIPT_FILE,
    AnyReceipt,
    ReceiptError,
    contribution_file,
    parse_receipt,
)

MAX_RECEIPT_BYTES = 128 * 2**20
_MAX_OTHER_BYTES = 256 * 2**20  # For a tokenizer, or a million steps' losses or roots.
# transformers reads these wherever it finds them, so adding one changes what the folder does.
_READ_BY_LOADERS = (
    "added_tokens.json",
    "additional_chat_templates",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)


def read_receipt(folder: Path) -> AnyReceipt:
    path = folder / RECEIPT_FILE
    try:
        with path.open("rb") as file:
            data = file.read(MAX_RECEIPT_BYTES)
        document = parse_json(data)
    except OSError as error:
        raise ReceiptError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise ReceiptError(f"{path} is not JSON: {error}") from error
    return parse_receipt(document, data)


def read_covered_files(folder: Path, receipt: AnyReceipt) -> dict[str, bytes]:
    """Read those of the files named in the receipt that exist."""
    paths = [folder / file.name for file in receipt.files]
    max_bytes = max_adapter_bytes(receipt.course.whole.adapter_parameters) + _MAX_OTHER_BYTES
    try:
        found = [path for path in paths if path.is_file()]
        for path in found:
            if path.stat().st_size > max_bytes:
                raise ReceiptError(f"{path.name} is larger than any file of this result can be")
        return {path.name: path.read_bytes() for path in found}
    except OSError as error:
        raise ReceiptError(f"cannot read {error.filename}: {error.strerror}") from error


def read_contribution(folder: Path, plan: JobPlan, part: AnyTaskReceipt) -> bytes:
    """Read one trainer's adapter for a merged round, and check it against its commitment."""
    assert part.state.commitment
    name = contribution_file(*plan.slot_of(part.spec))
    if not (folder / name).is_file():
        raise ReceiptError(f"{name} is missing, and the merge cannot be repeated without it")
    try:
        with (folder / name).open("rb") as file:
            data = file.read(max_adapter_bytes(part.spec.adapter_parameters))
    except OSError as error:
        raise ReceiptError(f"cannot read {folder / name}: {error.strerror}") from error
    if content_hash(data) != part.state.commitment.adapter_hash:
        raise ReceiptError(f"{name} is not the adapter that was checked")
    return data


def check_nothing_added(folder: Path, receipt: AnyReceipt) -> None:
    """Refuse a folder with a file that transformers would load and the receipt does not cover."""
    covered = {file.name for file in receipt.files}
    for name in _READ_BY_LOADERS:
        if covered and name not in covered and (folder / name).exists():
            raise ReceiptError(
                f"{name} is not in the receipt, and would be loaded with the adapter"
            )
