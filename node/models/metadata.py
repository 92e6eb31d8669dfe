"""Loads as much of a model as checking a data file needs.

No weights are fetched, read or hashed, and torch is not needed.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub as hub
from huggingface_hub.errors import NotASafetensorsRepoError, SafetensorsParsingError

from node.common.files import user_path
from node.models.dimensions import tensor_shapes
from node.models.errors import UnusableModelError, reported_as
from node.models.hub import download_without_weights, find_cached, hub_errors, is_hub_name
from node.models.layout import CONFIG, check_config, check_layout, file_names, read_json
from node.models.resolve import resolve_model
from protocol.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LAYER_WEIGHT = re.compile(r"\.\d+\..*weight\Z")


@dataclass(frozen=True)
class ModelMetadata:
    """A model without its weights: its tokenizer, its limits and its tensors' shapes."""

    name: str
    folder: Path
    tokenizer: "PreTrainedTokenizerBase"
    positions: int | None
    vocabulary: int | None

    def sizes(self, rank: int) -> tuple[int, int]:
        """Count the parameters of the model, and of an adapter on all of its linear layers."""
        # Some files also hold fixed attention masks, which have four dimensions.
        shapes = {name: shape for name, shape in self._shapes().items() if 0 < len(shape) < 4}
        linear = [s for name, s in shapes.items() if len(s) == 2 and _LAYER_WEIGHT.search(name)]
        return sum(map(math.prod, shapes.values())), rank * sum(map(sum, linear))

    def _shapes(self) -> dict[str, list[int]]:
        shapes: dict[str, list[int]] = {}
        with reported_as(UserError, self.name):
            try:
                if user_path(self.name).is_dir() or find_cached(self.name):
                    return tensor_shapes(self.folder)
                with hub_errors():
                    found = hub.get_safetensors_metadata(self.name, revision=self.folder.name)
            except (SafetensorsParsingError, NotASafetensorsRepoError) as error:
                raise UnusableModelError("its weights are cut short or damaged.") from error
        for metadata in found.files_metadata.values():
            shapes |= {name: tensor.shape for name, tensor in metadata.tensors.items()}
        return shapes


def load_metadata(name: str) -> ModelMetadata:
    """Load the metadata of the model that a user named. An existing folder wins over a Hub name."""
    folder = _find_folder(name)
    from transformers import AutoConfig, AutoTokenizer

    safe: Any = {"trust_remote_code": False, "local_files_only": True}
    try:
        config = AutoConfig.from_pretrained(folder, **safe).get_text_config()
        tokenizer = AutoTokenizer.from_pretrained(folder, **safe)
    except Exception as error:  # A damaged tokenizer.json raises a bare Exception.
        cause = str(error).partition("\n")[0][:300]
        raise UserError(
            f"{name} is not a causal language model with a tokenizer: {cause}"
        ) from None
    positions, vocabulary = (
        value if isinstance(value := getattr(config, key, None), int) else None
        for key in ("max_position_embeddings", "vocab_size")
    )
    return ModelMetadata(name, folder, tokenizer, positions, vocabulary)


def _find_folder(name: str) -> Path:
    path = user_path(name)
    if not (name.strip() and (path.is_dir() or (is_hub_name(name) and not path.exists()))):
        return resolve_model(name).folder  # Says what is wrong with the name.
    with reported_as(UserError, name):
        folder = path if path.is_dir() else download_without_weights(name)
        if not (folder / CONFIG).is_file():
            check_layout(file_names(folder))
        check_config(read_json(folder / CONFIG))
    return folder
