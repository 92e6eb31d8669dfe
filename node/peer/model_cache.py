"""The models that this node is willing and able to serve."""

import logging
from pathlib import Path

import trio
from huggingface_hub import constants

from node.common.concurrency import in_thread
from node.common.config import NodeConfig
from node.models.hub import find_cached
from node.models.resolve import LocalModel, fetch_pinned, resolve_model
from node.peer.capacity import Capacity
from node.worker.messages import Device
from protocol.errors import PeerError
from protocol.model import ModelPin

MAX_FETCHED_MODELS = 8
logger = logging.getLogger(__name__)


class ModelCache:
    """The base models that this node serves: its operator's, and those fetched on demand."""

    def __init__(self, config: NodeConfig, gpu: Device | None = None) -> None:
        """Download and hash the operator's own models. This blocks."""
        self.own = [resolve_model(name) for name in config.models]
        self.capacity = Capacity(config, gpu)
        self._models = {model.pin.id: model for model in self.own}
        self._config = config
        self._fetching = trio.Lock()

    async def add(self, name: str) -> LocalModel:
        """Add one more of the operator's own models."""
        model = await in_thread(lambda: resolve_model(name))
        if model.pin.id not in self._models:
            self.own.append(model)
        return self._models.setdefault(model.pin.id, model)

    def find(self, pin: ModelPin) -> LocalModel | None:
        """Return the model, or None if it would be fetched. Raises `PeerError` if it would not."""
        if pin.id not in self._models:
            self._require_allowed(pin)
            if pin.hub_name is None:
                raise PeerError(f"{pin.label} is not on the Hub")
        return self._models.get(pin.id)

    async def obtain(self, pin: ModelPin) -> LocalModel:
        """The pinned model, fetched from the Hub if the operator allows. Raises `PeerError`."""
        if pin.id not in self._models:
            async with self._fetching:
                if pin.id not in self._models:
                    self._require_allowed(pin)
                    logger.info("Fetching %s.", pin.label)
                    self._models[pin.id] = await in_thread(lambda: _fetch(pin))
        return self._models[pin.id]

    def _require_allowed(self, pin: ModelPin) -> None:
        if not self._config.any_model:
            raise PeerError(f"{pin.label} is not one of this node's models")
        if pin.size_bytes > self._config.max_model_bytes:
            raise PeerError(f"{pin.label} is larger than --max-model-gb allows")
        if len(self._models) - len(self.own) >= MAX_FETCHED_MODELS:
            raise PeerError(f"this node already serves {MAX_FETCHED_MODELS} models on demand")
        is_cached = pin.hub_name and pin.revision and find_cached(pin.hub_name, pin.revision)
        if not is_cached and (
            why := self.capacity.why_not_fetch(pin, Path(constants.HF_HUB_CACHE))
        ):
            raise PeerError(f"{pin.label} is too large for this machine: {why}")


def _fetch(pin: ModelPin) -> LocalModel:
    model = fetch_pinned(pin)
    logger.info("%s has %s parameters.", pin.label, f"{model.dimensions.parameters:,}")
    return model
