"""Flags that several commands share."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from node.common.files import user_path
from protocol.errors import UserError
from protocol.money import parse_coins

F = TypeVar("F", bound=Callable[..., Any])
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class FiniteFloat(click.FloatRange):
    """A finite float in a range. Click's own range lets NaN through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


POSITIVE = FiniteFloat(0, min_open=True)


class _UserPath(click.Path):
    """A path whose tilde is expanded, since a shell leaves the one in --out=~/adapter alone."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(user_path(value), param, ctx)


PATH = _UserPath(path_type=Path)


def checked_device(
    _context: click.Context, _option: click.Parameter, device: str | None
) -> str | None:
    if device is not None and not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
        raise click.BadParameter("expected auto, cpu, cuda or cuda:N")
    return device


def to_wei(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
    try:
        return None if text is None else parse_coins(text)
    except UserError as error:
        raise click.BadParameter(str(error)) from error


def _named_home(context: click.Context, _option: click.Parameter, home: Path | None) -> Path | None:
    """Prefer a --home anywhere on the command line to the variable: it says whose money moves."""
    if context.get_parameter_source("home") == click.core.ParameterSource.COMMANDLINE:
        context.meta["home"] = home
    named: Path | None = context.meta.get("home", home)
    return named


home_option = click.option(
    "--home",
    type=PATH,
    default="~/.peertune",
    envvar="PEERTUNE_HOME",
    callback=_named_home,
    metavar="DIR",
    help="The node's folder, which holds its key and its jobs.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def _split(_context: click.Context, _option: click.Parameter, text: str | None) -> list[str] | None:
    if text is None or text == "all-linear":
        return None
    return [name.strip() for name in text.split(",") if name.strip()]


class _Share(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """A share, written as 25% or 0.25."""

    name = "share"

    def __init__(self, most: int) -> None:
        self._most = most

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        text = str(value).strip()
        try:
            share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        except ValueError:
            self.fail(f"{text!r} is not a share. Write one as 25% or 0.25.", param, ctx)
        # A bare 5 surely means 5%, and must not be taken for 500%.
        if share >= 1 and not text.endswith("%"):
            self.fail(f"write {text}% or {share:.0%}, whichever you mean.", param, ctx)
        if not 0 <= share <= self._most:
            self.fail(f"{text} is not between 0% and {self._most:.0%}.", param, ctx)
        return share


def _up_to(most: int) -> FiniteFloat:
    return FiniteFloat(0, most, min_open=True)


# A flag that is left out is not sent, so the defaults live in one place: `JobRequest`.
_DATA_OPTIONS = [
    click.option(
        "--max-length",
        type=click.IntRange(2),
        help="The most tokens in a row. [default: 1024, or the model's limit]",
    ),
    click.option("--train-on-prompt", is_flag=True, help="Count prompts in the loss too."),
    click.option("--skip-bad-rows", is_flag=True, help="Drop rows that cannot be read."),
    click.option(
        "--prompt-column",
        metavar="NAME",
        help="The column of prompts, if it is not detected. Goes with --completion-column.",
    ),
    click.option("--completion-column", metavar="NAME", help="The column of answers to learn."),
    click.option("--text-column", metavar="NAME", help="Train on this column as plain text."),
    click.option("--split", help="The split of a Hub dataset. [default: train]"),
    click.option("--subset", "config", help="The subset of a Hub dataset that has several."),
]
_WORK_OPTIONS = [
    click.option(
        "--steps",
        type=click.IntRange(1, 1_000_000),
        help="Train this many steps, in place of --epochs.",
    ),
    click.option("--epochs", type=_up_to(1000), help="Passes over the rows. [default: 1]"),
    click.option(
        "--batch-size", "--batch", type=click.IntRange(1, 4096), help="Rows in a step. [default: 8]"
    ),
]
_JOB_OPTIONS = [
    click.option(
        "--budget",
        "budget_wei",
        callback=to_wei,
        metavar="COINS",
        help="The most to spend. The rest comes back. [default: the estimate plus a margin]",
    ),
    *_WORK_OPTIONS,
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
        help="Peak learning rate. [default: 2e-4 times --trainers, at most 1e-3]",
    ),
    click.option(
        "--schedule",
        type=click.Choice(["cosine", "linear", "constant"]),
        help="How the learning rate changes after warm-up. [default: cosine]",
    ),
    click.option(
        "--warmup-steps",
        type=click.IntRange(0, 1_000_000),
        help="Steps over which the learning rate rises. [default: 5% of the steps]",
    ),
    click.option(
        "--clip", "clip_norm", type=_up_to(1_000_000), help="Largest gradient norm. [default: 1.0]"
    ),
    click.option(
        "--weight-decay", type=FiniteFloat(0, 0.1), help="AdamW's weight decay. [default: 0]"
    ),
    click.option(
        "--precision",
        type=click.Choice(["auto", "exact", "float32", "bfloat16"]),
        help="The arithmetic to train in. exact gives the same bits on every machine, so a checked "
        "step hides no cheat. An audit of bfloat16 misses small ones. [default: auto, which is "
        "exact where the model and the network allow it, and otherwise float32]",
    ),
    click.option(
        "--seed",
        type=click.IntRange(0, 2**32 - 1),
        help="With the same rows, it repeats an earlier job's initial weights and held-out rows. "
        "[default: random]",
    ),
    click.option(
        "--from",
        "start_adapter",
        metavar="ADAPTER",
        help="Continue from this PEFT LoRA folder or Hub name, at its rank and on its layers.",
    ),
    click.option(
        "--trainers",
        type=click.IntRange(1, 64),
        help="How many trainers share the job. Each takes all the steps on its own share of the "
        "rows, and their adapters are merged. [default: 1]",
    ),
    click.option(
        "--rounds",
        type=click.IntRange(1, 1024),
        help="Cut the job into this many rounds, each ending in a checkpoint. [default: as few as "
        "fit --max-log-gb; with --trainers, 16 to 100 steps each]",
    ),
    click.option(
        "--max-log-gb",
        type=_up_to(1_000_000),
        help="Cut the job so that no round's log of gradients takes more of a trainer's disk. "
        "[default: 20]",
    ),
    *_DATA_OPTIONS,
    click.option(
        "--eval-file", type=PATH, metavar="FILE", help="Your own rows to report the loss on."
    ),
    click.option(
        "--audit",
        type=click.Choice(["sample", "full", "none"]),
        help="How many of the trainer's steps verifiers recompute. [default: sample; with "
        "--trainers, full]",
    ),
    click.option(
        "--audit-steps",
        type=click.IntRange(1, 1_000_000),
        help="Have verifiers recompute this many steps, if that is more than the usual 3.3%.",
    ),
    click.option(
        "--audit-copies",
        type=click.IntRange(1, 16),
        help="Give each checked step to this many verifiers. [default: 1; with --trainers and a "
        "full audit, 3]",
    ),
    click.option(
        "--recheck",
        is_flag=True,
        help="Repeat the verifiers' checks on this machine, and put any difference to a jury "
        "of other verifiers.",
    ),
    click.option(
        "--open-recipe",
        is_flag=True,
        help="Let the trainer pick the learning rate and when to stop, to earn the bonus.",
    ),
    click.option(
        "--min-steps",
        type=click.IntRange(1, 1_000_000),
        help="The fewest steps, which the bid pays for. Implies --open-recipe. [default: half of "
        "the steps]",
    ),
    click.option(
        "--min-lr",
        "min_learning_rate",
        type=FiniteFloat(1e-9, 10),
        help="The lowest rate to pick. Implies --open-recipe. [default: half of --lr]",
    ),
    click.option(
        "--max-lr",
        "max_learning_rate",
        type=FiniteFloat(1e-9, 10),
        help="The highest rate to pick. Implies --open-recipe. [default: 5 × --lr]",
    ),
    click.option(
        "--bonus",
        type=_Share(20),
        help="The most extra pay for a lower held-out loss, as a share of the bid. [default: 25%, "
        "and more with --open-recipe]",
    ),
    click.option(
        "--min-gain",
        type=_Share(1),
        help="The fall in held-out loss at which the bonus starts. [default: 1%]",
    ),
    click.option(
        "--target-gain",
        type=_Share(1),
        help="The fall in held-out loss that earns the whole bonus. [default: 10%]",
    ),
    click.option(
        "--attempts",
        type=click.IntRange(1, 32),
        help="Give a task up after this many trainers have failed. [default: 10]",
    ),
    click.option(
        "--allow-trainer",
        "allowed_trainers",
        multiple=True,
        metavar="PEER",
        help="Hire only this trainer, named by address or peer ID; repeatable.",
    ),
    click.option(
        "--deny-trainer",
        "denied_trainers",
        multiple=True,
        metavar="PEER",
        help="Never hire this trainer; repeatable.",
    ),
]


def job_options(command: F) -> F:
    return with_options(_JOB_OPTIONS, command)


def check_options(command: F) -> F:
    return with_options([*_DATA_OPTIONS, *_WORK_OPTIONS], command)


def with_options(options: list[Any], command: F) -> F:
    for option in reversed(options):
        command = option(command)
    return command
