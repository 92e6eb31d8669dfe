"""The ranks of processes that train together, and how a helper among them is started."""

import os
import sys
from dataclasses import dataclass, field

import msgspec

from protocol.errors import UserError


@dataclass(frozen=True)
class ProcessRank:
    """A process's rank among all that train together, and among those on its machine."""

    rank: int  # 0 leads: it is the node's own worker.
    size: int
    local_rank: int
    local_size: int

    def device(self, first_device: str) -> str:
        """Name this process's device, given that of the machine's first process."""
        kind, _, index = first_device.partition(":")
        return f"cuda:{int(index or 0) + self.local_rank}" if kind == "cuda" else first_device

    def threads(self, machine_threads: int) -> int:
        return max(1, machine_threads // self.local_size)


@dataclass(frozen=True)
class HelperConfig:
    """The settings that a helper process is started with."""

    process: ProcessRank
    first_device: str
    threads: int  # For the whole machine.
    store_path: str | None  # None under torchrun.
    model_folders: dict[str, str] = field(default_factory=dict)  # By model id, under torchrun.


def helper_command(config: HelperConfig) -> list[str]:
    return [
        sys.executable,
        "-P",
        "-m",
        "node.worker.distributed",
        msgspec.json.encode(config).decode(),
    ]


def torchrun_rank() -> ProcessRank | None:
    """Read this process's rank from torchrun's variables. None if it trains alone."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    try:
        process = ProcessRank(*(int(os.environ[name]) for name in names))
    except (KeyError, ValueError) as error:
        raise UserError(f"torchrun sets {', '.join(names)}, but one is unreadable.") from error
    if process.size > 1 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        raise UserError(
            "The processes meet at torchrun's own store, which it is not sharing. "
            "Use --standalone, or --master-addr with --node-rank."
        )
    return process if process.size > 1 else None
