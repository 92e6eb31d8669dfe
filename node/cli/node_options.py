"""A node's settings. A flag beats its PEERTUNE_ variable, which beats the config file."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from node.cli.options import PATH, POSITIVE, F, checked_device, home_option, to_wei, with_options
from node.cli.settings_file import CommandWithSettingsFile
from node.common.config import NodeConfig, SpendingCaps, TrainerLimits, available_cores
from node.worker.torchrun import torchrun_rank

CONFIG_FILE = "config.toml"
_TRAINER_ONLY = ("price", "min_bid", "max_tokens", "max_row_tokens", "max_log_gb", "max_bond")


def _setting(flag: str, *names: str, **how: Any) -> Callable[[F], F]:
    variable = "PEERTUNE" + flag.partition("/")[0][1:].replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, **how)


_OPTIONS: list[Any] = [
    _setting(
        "--bootstrap",
        multiple=True,
        metavar="MULTIADDR",
        help="The address of a running peer to join the network through.",
    ),
    _setting(
        "--join",
        type=PATH,
        metavar="NETWORK_FILE",
        help="Join the network that this file describes.",
    ),
    _setting("--trainer/--no-trainer", help="Earn by bidding on others' tasks and training them."),
    _setting(
        "--verifier/--no-verifier",
        help="Earn by checking others' training. Locks a deposit, the stake, for each model.",
    ),
    _setting(
        "--exact/--no-exact",
        default=True,
        help="Also take tasks in exact arithmetic, once this machine has passed its test. A "
        "verifier locks a second stake for each model, if it can spare one.",
    ),
    _setting(
        "--model",
        "models",
        multiple=True,
        help="Train or verify this Hub model or folder; repeatable.",
    ),
    _setting(
        "--any-model/--no-any-model",
        help="Also fetch any Hub model that a job asks for. Without --model, this is always so.",
    ),
    _setting(
        "--max-model-gb", type=POSITIVE, default=4.0, help="The largest model to fetch for a job."
    ),
    _setting(
        "--price",
        callback=to_wei,
        metavar="COINS",
        help="What to bid for training a million tokens on a model of a billion parameters. "
        "[default: the network's]",
    ),
    _setting(
        "--min-bid", callback=to_wei, metavar="COINS", help="The least to bid for any one task."
    ),
    _setting(
        "--max-tokens", type=click.IntRange(1), help="Bid on no task with more tokens than this."
    ),
    _setting(
        "--max-row-tokens",
        type=click.IntRange(1),
        help="Bid on no task with a row longer than this.",
    ),
    _setting(
        "--max-log-gb",
        type=POSITIVE,
        help="The most disk for one task's log of gradients. [default: all that is free]",
    ),
    _setting(
        "--max-bond",
        callback=to_wei,
        metavar="COINS",
        help="The most that a trainer has locked in bonds at one time, and so can lose. [default: "
        "half of its funds, and at least two stakes]",
    ),
    _setting(
        "--listen",
        multiple=True,
        metavar="MULTIADDR",
        help="The address at which peers reach this node, such as /ip4/0.0.0.0/tcp/4001. [default: "
        "this machine only]",
    ),
    _setting(
        "--relay/--no-relay",
        help="Forward traffic for peers that cannot be reached directly (behind NAT).",
    ),
    _setting(
        "--api-port",
        type=click.IntRange(1, 65535),
        help="The HTTP API's port, open to this machine only. [default: the last run's, if it is "
        "free]",
    ),
    _setting(
        "--api-job-cap",
        callback=to_wei,
        metavar="COINS",
        help="The largest budget of a job from an OpenAI client. [default: as much as one stake on "
        "this network]",
    ),
    _setting(
        "--api-day-cap",
        callback=to_wei,
        metavar="COINS",
        help="The most that such jobs spend in 24 hours. [default: as much as three stakes]",
    ),
    _setting(
        "--device", default="auto", callback=checked_device, help="auto, cpu, cuda or cuda:N."
    ),
    _setting(
        "--devices",
        type=click.IntRange(1, 64),
        help="Share each batch among this many GPUs, or CPU processes. [default: 1]",
    ),
    _setting(
        "--threads",
        type=click.IntRange(1),
        help="CPU threads for each process that runs a model. [default: every core]",
    ),
    _setting(
        "--log-format",
        type=click.Choice(["text", "json"]),
        default="text",
        help="The format of the node's log.",
    ),
    _setting(
        "--log-level",
        type=click.Choice(["debug", "info", "warning"]),
        default="info",
        help="The least severe message to log.",
    ),
    _setting(
        "--config",
        "config_file",
        type=PATH,
        metavar="TOML",
        help=f"A file of these settings. [default: {CONFIG_FILE} in the home]",
    ),
    home_option,
]


def node_command(function: Callable[..., Any]) -> click.Command:
    """Make a command that takes a node's settings, from flags, variables and the config file."""
    decorate = click.command(cls=CommandWithSettingsFile, find_file=_config_file)
    return decorate(with_options(_OPTIONS, function))


def _config_file(given: Mapping[str, Any]) -> Path | None:
    path: Path = given["config_file"] or given["home"] / CONFIG_FILE
    return path if given["config_file"] or os.path.lexists(path) else None


def read_config(context: click.Context, given: dict[str, Any]) -> NodeConfig:
    # A file may keep a trainer's settings while the node is not one.
    typed = click.core.ParameterSource.COMMANDLINE
    if not given["trainer"] and typed in map(context.get_parameter_source, _TRAINER_ONLY):
        raise click.UsageError("--price, --min-bid and a trainer's limits go with --trainer.")
    if not given["trainer"] and context.get_parameter_source("devices") == typed:
        raise click.UsageError("--devices goes with --trainer.")
    any_model = given["any_model"] or not given["models"]
    devices = local_devices = (given["trainer"] and given["devices"]) or 1
    if place := torchrun_rank():
        if any_model or not given["trainer"] or given["devices"] not in (None, place.size):
            raise click.UsageError(
                "Under torchrun, give --trainer and --model, so that every machine has the "
                "models, and neither --any-model nor --devices."
            )
        if place.local_size < place.size and not os.environ.get("GLOO_SOCKET_IFNAME"):
            raise click.UsageError(
                "Set GLOO_SOCKET_IFNAME to the interface of a private network. torch.distributed "
                "has no passwords, so whoever reaches it can read rows and spoil the work."
            )
        devices, local_devices = place.size, place.local_size
    return NodeConfig(
        home=given["home"],
        bootstrap=given["bootstrap"],
        network_file=given["join"],
        listen=given["listen"],
        relay=given["relay"],
        trainer=given["trainer"],
        verifier=given["verifier"],
        exact=given["exact"],
        models=given["models"],
        any_model=any_model,
        max_model_bytes=_in_bytes(given["max_model_gb"]),
        trainer_limits=TrainerLimits(
            given["price"],
            given["min_bid"] or 0,
            given["max_tokens"],
            given["max_row_tokens"],
            None if given["max_log_gb"] is None else _in_bytes(given["max_log_gb"]),
            given["max_bond"],
        ),
        api_port=given["api_port"],
        api_caps=SpendingCaps(given["api_job_cap"], given["api_day_cap"]),
        device=given["device"],
        devices=devices,
        local_devices=local_devices,
        threads=given["threads"] or available_cores(),
        log_format=given["log_format"],
        log_level=given["log_level"],
    )


def _in_bytes(gigabytes: float) -> int:
    return int(min(1e6, gigabytes) * 1e9)
