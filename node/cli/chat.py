"""The command `chat`: the base model's answer and the adapter's, side by side."""

import importlib
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from node.cli.job_steps import adapter_argument
from node.cli.merge import base_option
from node.cli.options import FiniteFloat, checked_device, json_option
from node.cli.output import complain, say, show, show_json
from protocol.errors import UserError

if TYPE_CHECKING:
    from node.worker.messages import Reply

_SIDES = ("base", "adapter")
_INDENT = 9
_RESET = "/reset"
_AskSide = Callable[[str, tuple[str, ...]], "Reply"]


@click.command()
@click.argument("adapter")
@click.argument("prompt", required=False)
@base_option
@click.option("--system", metavar="TEXT", help="A system message, if the training rows had one.")
@click.option(
    "--max-tokens", type=click.IntRange(1, 2**20), default=128, help="The most tokens in an answer."
)
@click.option(
    "--temperature",
    type=FiniteFloat(0, 100),
    default=0.0,
    help="For sampling. 0 always takes the likeliest token.",
)
@click.option(
    "--seed",
    type=click.IntRange(0, 2**32),
    default=0,
    help="Seeds the sampling, at a temperature above 0.",
)
@click.option(
    "--device", default="auto", callback=checked_device, help="auto, cpu, cuda or cuda:N."
)
@json_option
def chat(
    adapter: str,
    prompt: str | None,
    model: str | None,
    system: str | None,
    max_tokens: int,
    temperature: float,
    seed: int,
    device: str,
    as_json: bool,
) -> int:
    """Compare an adapter's answers with its base model's.

    ADAPTER is a folder or a Hub name. With no PROMPT, it answers each line that you type.
    """
    if math.isnan(temperature):
        raise click.BadParameter("expected a number", param_hint="--temperature")
    if as_json and prompt is None:
        raise click.UsageError("--json needs a PROMPT.")
    for name, text in (("prompt", prompt), ("system message", system)):
        if text is not None:
            _require_text(name, text)

    from node.results.adapter_folder import open_adapter
    from node.worker.blocking_client import blocking_worker
    from node.worker.messages import GenerateReply, OpenChat, Prompting, Reply

    source, base = open_adapter(adapter_argument(adapter), model)
    say(f"Loading {base.label} and the adapter.")
    with blocking_worker(device) as worker:
        prompting = worker.run(OpenChat(source), Prompting)

        def ask(side: str, turns: tuple[str, ...]) -> Reply:
            order = GenerateReply(
                source, side == "adapter", system, turns, max_tokens, temperature, seed
            )
            return worker.run(order, Reply)

        if prompt is None:
            return _converse(ask, remembers=prompting.takes_turns)
        if not as_json:
            for side in _SIDES:
                _show_reply(side, ask(side, (prompt,)))
            return 0
        replies = {side: ask(side, (prompt,)) for side in _SIDES}
    show_json(
        {
            "model": base.hub_name or source.model_folder,
            "shape": source.shape,
            "prompt": prompt,
            "rendered_prompt": replies["adapter"].prompt,
            **{side: reply.text for side, reply in replies.items()},
            "cut_short": [side for side, reply in replies.items() if not reply.has_ended],
        }
    )
    return 0


def _converse(ask: _AskSide, *, remembers: bool) -> int:
    """Answer each typed line. Each side sees its own earlier answers, even after a bad prompt."""
    memory = f"{_RESET} forgets earlier turns" if remembers else "Each one stands alone"
    say(f"Type a prompt on each line. {memory}, and Ctrl-D ends.")
    earlier: dict[str, tuple[str, ...]] = {}
    status = 0
    for prompt in _typed_lines():
        if prompt.strip() == _RESET:
            earlier = {}
            continue
        try:
            _require_text("prompt", prompt)
            turns = {}
            for side in _SIDES:
                asked = (*earlier.get(side, ()), prompt)
                reply = ask(side, asked)
                _show_reply(side, reply)
                turns[side] = (*asked, reply.text)
            earlier = turns if remembers else {}
        except UserError as error:
            complain(f"{error} {_RESET} starts afresh." if earlier else str(error))
            status = 0 if sys.stdin.isatty() else 1
        show()
    return status


def _typed_lines() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        with suppress(ImportError):
            importlib.import_module("readline")  # Gives `input` editing and history.
    while True:
        try:
            line = input("> " if is_typed else "")
        except EOFError:
            return
        except UnicodeDecodeError:
            raise UserError("The input holds bytes that are not UTF-8.") from None
        if line.strip():
            yield line.removesuffix("\r")


def _require_text(name: str, text: str) -> None:
    if not text.strip():
        raise UserError(f"The {name} is empty.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"The {name} holds bytes that are not UTF-8.") from None


def _show_reply(side: str, reply: "Reply") -> None:
    """Show a reply with every line indented, so that it cannot pass for the other side's."""
    text = reply.text if reply.has_ended else f"{reply.text} [cut short]"
    text = (text or "[no answer]").expandtabs(4).replace("\n", "\n" + " " * _INDENT)
    show(f"{side:{_INDENT}}{text}", bold=side == "adapter")
