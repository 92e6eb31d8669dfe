"""The compiled contracts, as they ship."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

ARTIFACTS = Path(__file__).parent / "artifacts"
NAMES = ("Registry", "Court", "Market")
V2_NAMES = ("v2/Registry", "v2/Jury", "v2/Court", "v2/Market")


@dataclass(frozen=True)
class Artifact:
    """One compiled contract: its ABI and its deployment bytecode."""

    abi: list[dict[str, Any]]
    bytecode: bytes


@cache
def load_artifact(name: str) -> Artifact:
    compiled = json.loads((ARTIFACTS / f"{name}.json").read_text())
    return Artifact(compiled["abi"], bytes.fromhex(compiled["bytecode"].removeprefix("0x")))
