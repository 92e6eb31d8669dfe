"""Flags that several commands share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from protocol.errors import UserError
from protocol.money import parse_coins

F = TypeVar("F", bound=Callable[..., Any])
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
POSITIVE = click.FloatRange(0, min_open=True)


class _UserPath(click.Path):
    """A shell leaves the tilde in --out=~/adapter alone."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(os.path.expanduser(value), param, ctx)  # noqa: PTH111


PATH = _UserPath(path_type=Path)


def to_wei(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
    try:
        return None if text is None else parse_coins(text)
    except UserError as error:
        raise click.BadParameter(str(error)) from error


home_option = click.option(
    "--home",
    type=PATH,
    default="~/.peertune",
    envvar="PEERTUNE_HOME",
    metavar="DIR",
    help="The node's home folder.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def _split(_context: click.Context, _option: click.Parameter, text: str | None) -> list[str] | None:
    if text is None or text == "all-linear":
        return None
    return [name.strip() for name in text.split(",") if name.strip()]


def _up_to(most: int) -> click.FloatRange:
    return click.FloatRange(0, most, min_open=True)


# A flag that is left out is not sent, so the defaults live in one place: `JobRequest`.
_JOB_OPTIONS = [
    click.option(
        "--budget",
        "budget_wei",
        callback=to_wei,
        metavar="COINS",
        help="The most to spend. [default: the estimate plus a margin]",
    ),
    click.option(
        "--steps",
        type=click.IntRange(1, 1_000_000),
        help="Train this many steps, in place of --epochs.",
    ),
    click.option("--epochs", type=_up_to(1000), help="Passes over the rows. [default: 1]"),
    click.option("--rank", type=click.IntRange(1, 512), help="LoRA rank. [default: 16]"),
    click.option("--alpha", type=_up_to(10_000), help="LoRA alpha. [default: 32]"),
    click.option(
        "--target-modules",
        callback=_split,
        metavar="A,B",
        help="Layers to adapt. [default: all-linear]",
    ),
    click.option(
        "--lr",
        "--learning-rate",
        "learning_rate",
        type=_up_to(10),
        help="Peak learning rate. [default: 2e-4]",
    ),
    click.option(
        "--schedule",
        type=click.Choice(["cosine", "linear", "constant"]),
        help="After warm-up. [default: cosine]",
    ),
    click.option(
        "--warmup-steps", type=click.IntRange(0, 1_000_000), help="[default: 5% of the steps]"
    ),
    click.option(
        "--batch-size", "--batch", type=click.IntRange(1, 4096), help="Rows a step. [default: 8]"
    ),
    click.option(
        "--clip", "clip_norm", type=_up_to(1_000_000), help="Largest gradient norm. [default: 1.0]"
    ),
    click.option("--weight-decay", type=click.FloatRange(0, 0.1), help="[default: 0]"),
    click.option(
        "--precision", type=click.Choice(["float32", "bfloat16"]), help="[default: float32]"
    ),
    click.option(
        "--seed",
        type=click.IntRange(0, 2**32 - 1),
        help="For the initial weights. [default: random]",
    ),
    click.option(
        "--max-length",
        type=click.IntRange(2),
        help="Tokens a row. [default: 1024, or the model's limit]",
    ),
    click.option("--train-on-prompt", is_flag=True, help="Count prompts in the loss too."),
    click.option("--skip-bad-rows", is_flag=True, help="Drop rows that cannot be read."),
    click.option(
        "--audit",
        type=click.Choice(["sample", "full", "none"]),
        help="How much is recomputed. [default: sample]",
    ),
    click.option(
        "--audit-steps",
        type=click.IntRange(1, 1_000_000),
        help="Sample more steps than the default 3%.",
    ),
    click.option(
        "--recheck",
        is_flag=True,
        help="Repeat the verifiers' checks here, and appeal if they differ.",
    ),
]


def job_options(command: F) -> F:
    for option in reversed(_JOB_OPTIONS):
        command = option(command)
    return command
