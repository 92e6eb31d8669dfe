"""Opening an adapter's folder, and finding its base model. It blocks on the disk and the Hub."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from node.models.layout import MAX_JSON_BYTES
from node.models.resolve import LocalModel, fetch_pinned, resolve_model
from node.results.read import check_nothing_added, read_covered_files, read_receipt
from node.worker.messages import AdapterOnBase
from protocol.bounded_json import parse_json
from protocol.errors import PeerError, UserError
from protocol.model import ModelPin
from protocol.receipt import (
    ADAPTER_FILE,
    CARD_FILE,
    CONFIG_FILE,
    METRICS_FILE,
    RECEIPT_FILE,
    REPLAY_FILES,
    AnyReceipt,
    ReceiptError,
    check_receipt,
)


def open_adapter(folder: Path, model: str | None) -> tuple[AdapterOnBase, ModelPin]:
    """Check an adapter's folder, against its receipt if it has one, and find its base model.

    `model` names the base, in place of the name that the folder gives.
    """
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise UserError(f"{folder} {problem}. Give an adapter's folder, which holds {CONFIG_FILE}.")
    receipt = _checked_receipt(folder) if (folder / RECEIPT_FILE).exists() else None
    config = _read_config(folder)
    if receipt is None:
        base = _named_base(folder, config, model)
    else:
        base = _pinned_base(receipt.course.whole.model, config, model)
    tokenizer = folder if (folder / "tokenizer_config.json").is_file() else base.folder
    adapter_path, base_path = str(folder.absolute()), str(base.folder.absolute())
    opened = AdapterOnBase(adapter_path, base_path, str(tokenizer.absolute()), _shape(folder))
    return opened, base.pin


def find_base(folder: Path, pin: ModelPin, model: str | None) -> LocalModel:
    """Find the files that a result's receipt pins: in `model`, or else where its config says."""
    return _pinned_base(pin, _read_config(folder), model)


def _checked_receipt(folder: Path) -> AnyReceipt:
    """Read and check the folder's receipt, allowing for an edited model card.

    People edit a card before they publish it, and may leave out the replay's files. Neither has
    any bearing on the model.
    """
    try:
        receipt = read_receipt(folder)
        check_receipt(receipt, read_covered_files(folder, receipt), [CARD_FILE, *REPLAY_FILES])
        check_nothing_added(folder, receipt)
    except ReceiptError as error:
        raise UserError(
            f"{folder} does not match its receipt: {error}. Download it again, or move "
            f"{RECEIPT_FILE} away to use it as an unchecked adapter."
        ) from error
    if not receipt.files:
        raise UserError(f"{folder} holds only a receipt: its job ended with no accepted adapter.")
    return receipt


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG_FILE
    if not path.is_file():
        raise UserError(f"{folder} is not an adapter's folder: it has no {CONFIG_FILE}.")
    if not (folder / ADAPTER_FILE).is_file():
        raise UserError(
            f"{folder} has no {ADAPTER_FILE}, and other weight formats are never loaded. "
            "Save the adapter again with save_pretrained."
        )
    config = _read_object(path)
    if config.get("peft_type") != "LORA" or config.get("task_type") not in ("CAUSAL_LM", None):
        raise UserError(f"{path} does not describe a LoRA adapter for a causal language model.")
    if config.get("megatron_config"):
        raise UserError(f'"megatron_config" in {path} would import the code that it names.')
    return config


def _read_object(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            document = parse_json(file.read(MAX_JSON_BYTES))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise UserError(f"{path} is not JSON: {error}.") from error
    if not isinstance(document, dict):
        raise UserError(f"{path} is not a JSON object.")
    return document


def _shape(folder: Path) -> str | None:
    with suppress(UserError):  # Another tool's adapter has no such file, or one of its own.
        shape = _read_object(folder / METRICS_FILE).get("shape")
        return shape if isinstance(shape, str) and shape.isprintable() else None
    return None


def _pinned_base(pin: ModelPin, config: dict[str, Any], model: str | None) -> LocalModel:
    if model is None and pin.hub_name:
        try:
            return fetch_pinned(pin)
        except PeerError as error:
            raise UserError(f"{error} If you have a copy, give its folder as --model.") from error
    if model is None:
        model = str(config.get("base_model_name_or_path"))
        if not Path(model).is_dir():
            raise UserError(
                f"The adapter's base model was the folder {model}, which is not here. "
                "Give its folder as --model."
            )
    base = resolve_model(model)
    if base.pin.id != pin.id:
        differing = min(file.name for file in set(pin.files) ^ set(base.pin.files))
        raise UserError(
            f"{model} is not the model that this adapter was trained on: its {differing} differs "
            f"from the receipt's. Give a copy of {pin.label} as --model."
        )
    return LocalModel(pin, base.folder)


def _named_base(folder: Path, config: dict[str, Any], model: str | None) -> LocalModel:
    if model is not None:
        return resolve_model(model)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not isinstance(name, str) or not name:
        raise UserError(f"{folder / CONFIG_FILE} names no base model. Give one as --model.")
    try:
        base = resolve_model(name)
    except UserError as error:
        raise UserError(f"{error} This is the adapter's base; --model names another.") from error
    if base.pin.revision and revision not in (None, "main", base.pin.revision):
        raise UserError(
            f"The adapter was made for revision {revision} of {name}, which is not the latest. "
            "Download that revision, and give its folder as --model."
        )
    return base
