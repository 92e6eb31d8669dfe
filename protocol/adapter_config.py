"""PEFT's adapter_config.json. It follows from the spec, so nothing a trainer sent shapes it."""

from typing import Any

from protocol.task import Spec


def adapter_config(spec: Spec, model_folder: str, transposed: bool) -> dict[str, Any]:
    """Build the config of a task's adapter.

    `model_folder` names the base model only if it has no Hub name.
    """
    recipe, model = spec.recipe, spec.model
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.hub_name or model_folder,
        "revision": model.revision,
        "r": recipe.rank,
        "lora_alpha": int(recipe.alpha) if recipe.alpha.is_integer() else recipe.alpha,
        "lora_dropout": 0.0,
        "target_modules": list(recipe.target_modules),
        "fan_in_fan_out": transposed,
        "bias": "none",
        "inference_mode": True,
    }


def fits_spec(config: object, spec: Spec) -> bool:
    """Whether `config` is what `adapter_config` gives for this spec."""
    if not isinstance(config, dict):
        return False
    folder, transposed = config.get("base_model_name_or_path"), config.get("fan_in_fan_out")
    return config == adapter_config(spec, str(folder), bool(transposed))
