"""A process's place among those that train together, as torchrun describes it."""

import os
import sys
from dataclasses import dataclass, field

import msgspec

from protocol.errors import UserError


@dataclass(frozen=True)
class ProcessRank:
    rank: int  # 0 leads: it is the node's own worker.
    size: int
    local_rank: int
    local_size: int

    def device(self, first: str) -> str:
        """This process's own, if the machine's first process has `first`."""
        kind, _, index = first.partition(":")
        return f"cuda:{int(index or 0) + self.local_rank}" if kind == "cuda" else first

    def threads(self, of_machine: int) -> int:
        return max(1, of_machine // self.local_size)


@dataclass(frozen=True)
class HelperConfig:
    """All that a helper is told as it starts."""

    place: ProcessRank
    first_device: str
    threads: int  # For the whole machine.
    store_path: str | None  # None under torchrun.
    model_folders: dict[str, str] = field(default_factory=dict)  # By model id, under torchrun.


def helper_command(briefing: HelperConfig) -> list[str]:
    return [
        sys.executable,
        "-P",
        "-m",
        "node.worker.distributed",
        msgspec.json.encode(briefing).decode(),
    ]


def torchrun_rank() -> ProcessRank | None:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    try:
        place = ProcessRank(*(int(os.environ[name]) for name in names))
    except (KeyError, ValueError) as error:
        raise UserError(f"torchrun sets {', '.join(names)}, but one is unreadable.") from error
    if place.size > 1 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        raise UserError(
            "The processes meet at torchrun's own store, which it is not sharing. "
            "Use --standalone, or --master-addr with --node-rank."
        )
    return place if place.size > 1 else None
