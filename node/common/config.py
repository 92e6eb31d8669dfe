"""How an operator has set up a node."""

import os
from dataclasses import dataclass, field
from pathlib import Path


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class TrainerLimits:
    """What a trainer asks, and the largest task that it takes. None is no limit."""

    price_wei: int | None = None  # None for the network's tariff.
    min_bid_wei: int = 0
    max_tokens: int | None = None
    max_row_tokens: int | None = None
    max_log_bytes: int | None = None
    max_bond_wei: int | None = None  # Over all its tasks. None follows its funds.


@dataclass(frozen=True)
class SpendingCaps:
    """The most that OpenAI clients may spend. None is the default, which follows the stake."""

    job_wei: int | None = None
    day_wei: int | None = None


@dataclass(frozen=True)
class NodeConfig:
    """A node's settings, from its flags and its settings file."""

    home: Path
    bootstrap: tuple[str, ...] = ()
    network_file: Path | None = None
    listen: tuple[str, ...] = ()  # Empty for loopback, on the port of the last run.
    relay: bool = False
    trainer: bool = False
    verifier: bool = False
    exact: bool = True  # Whether a trainer or verifier takes work in exact arithmetic.
    models: tuple[str, ...] = ()
    any_model: bool = False  # Whether to fetch Hub models that peers ask for.
    max_model_bytes: int = 4 * 10**9
    trainer_limits: TrainerLimits = TrainerLimits()
    api_port: int | None = None  # None for that of the last run.
    api_caps: SpendingCaps = SpendingCaps()
    device: str = "auto"
    devices: int = 1  # That share each batch of a training.
    local_devices: int = 1  # Those of them on this machine.
    threads: int = field(default_factory=available_cores)
    log_format: str = "text"
    log_level: str = "info"
