"""A conversation as the text that a model sees, with the ranges of its answers."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from node.data.readers.examples import BadRow, Conversation, Message, ToolCall
from node.data.readers.schemas import PROMPT_COMPLETION, QUESTION_ANSWER
from node.data.readers.tools import PLAIN_FORM, in_plain_form, json_text
from protocol.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_Tools = Sequence[dict[str, Any]]

_PROBE = "PeertuneProbe"
_DATE_CALL = re.compile(r"""\bstrftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
# Some templates require an id of nine letters and digits.
_TOOL_PROBE = Conversation(
    (
        Message("user", "Hello"),
        Message("assistant", "", True, (ToolCall("probe", {"ProbeKey": 1}, "call00001"),)),
        Message("tool", "ProbeResult", call_id="call00001", tool_name="probe"),
        Message("assistant", _PROBE, labelled=True),
    ),
    tuple(
        {
            "name": name,
            "description": "A probe.",
            "parameters": {
                "type": "object",
                "properties": {"ProbeKey": {"type": "integer", "description": "A number."}},
                "required": ["ProbeKey"],
            },
        }
        for name in ("probe", "never_called")
    ),
)
_REWRITTEN = "rewritten by the chat template"
_OTHER_MODEL = "Choose another model, or format the rows yourself as text."


@dataclass(frozen=True)
class Rendered:
    """A conversation as text, with the ranges of the answers to learn."""

    text: str
    answers: tuple[tuple[int, int], ...]  # Character ranges. The last one ends the text.
    needs_end_token: bool


class PlainFormat:
    """The layout of conversations for a model with no chat template."""

    adds_start_tokens = True

    def __init__(self, shape: str, end_token: str) -> None:
        self._shape = shape
        self._end_token = end_token
        self._layouts: dict[str, None] = {}
        self._has_tools = False

    @property
    def notes(self) -> list[str]:
        layouts = ", or else ".join(self._layouts)
        notes = [
            f"The model has no chat template, so each row is {layouts}. Prompt it the same way."
        ]
        return [*notes, f"In that form, {PLAIN_FORM}."] if self._has_tools else notes

    def render(self, conversation: Conversation) -> list[Rendered]:
        if conversation.uses_tools:
            self._has_tools = True
            conversation = in_plain_form(conversation)
        messages = conversation.messages
        roles = [message.role for message in messages]
        is_pair = roles in (["user", "assistant"], ["system", "user", "assistant"])
        if is_pair and self._shape in (PROMPT_COMPLETION, QUESTION_ANSWER):
            return [self._pair(messages)]
        return [self._dialogue(messages)]

    def _pair(self, messages: Sequence[Message]) -> Rendered:
        *system, prompt, answer = (message.content for message in messages)
        if self._shape == QUESTION_ANSWER:
            layout, prompt = r'"Question: ...\nAnswer: ..."', f"Question: {prompt}\nAnswer:"
        else:
            layout = (
                "the prompt and then the completion, with a space between them if neither brings "
                "one"
            )
        self._layouts[layout] = None
        return _joined("\n\n".join([*system, prompt]), answer)

    def _dialogue(self, messages: Sequence[Message]) -> Rendered:
        self._layouts[r'"User: ...\nAssistant: ..."'] = None
        text = ""
        answers = []
        for number, message in enumerate(messages, 1):
            turn = _joined(f"{text}{message.role.capitalize()}:", message.content)
            is_last = number == len(messages)
            text = turn.text
            if message.role == "assistant" and not is_last:
                text += self._end_token
            if message.labelled:
                answers.append((turn.answers[0][0], len(text)))
            if not is_last:
                text += "\n"
        return Rendered(text, tuple(answers), needs_end_token=True)


def _joined(prompt: str, answer: str) -> Rendered:
    gap = "" if prompt[-1:].isspace() or answer[:1].isspace() else " "
    text = prompt + gap + answer
    return Rendered(text, ((len(prompt), len(text)),), needs_end_token=True)


@lru_cache(4)
def _with_date(template: str, today: date) -> str:
    """Write `today` into a template that asks for the date. transformers offers only the clock."""
    return _DATE_CALL.sub(lambda call: repr(today.strftime(call[2])), template)


class ChatFormat:
    """The layout of conversations by the model's own chat template.

    An answer is what follows the prompt that inference would send. That is found by rendering the
    conversation up to each answer, so the template needs no generation tags.
    """

    # The template writes its own, as it does at inference.
    adds_start_tokens = False

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        end_token: str,
        special: re.Pattern[str],
        today: date | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._today = today or date.today()  # One for all rows, and the job's own in a replay.
        self._special = special
        self._split_count = 0
        self._plain_tools_count = 0
        self._arguments_as_text = False
        try:
            probe = self._apply([Message("user", "Hello"), Message("assistant", _PROBE)], ())
            asked = self._apply([Message("user", _PROBE)], (), add_generation_prompt=True)
        except BadRow as fault:
            raise UserError(f"Even on a plain question, {fault}. {_OTHER_MODEL}") from fault
        self._after_prompt = asked.partition(_PROBE)[2].strip()
        _, found, self._closing = probe.rpartition(_PROBE)
        if not found:
            raise UserError(f"The model's chat template leaves out the answers. {_OTHER_MODEL}")
        # The model must write the closing as far as its stop token, and nothing after that.
        stop = special.search(self._closing)
        self._has_stop = stop is not None
        self._turn_end = stop.end() if stop else len(self._closing)
        end_at = self._closing.find(end_token)
        self._final_end = end_at + len(end_token) if end_at >= 0 else self._turn_end

    @property
    def notes(self) -> list[str]:
        notes = []
        if self._split_count:
            notes.append(
                "The model's chat template rewrites earlier turns, so each answer became a row of "
                f"its own (conversations: {self._split_count:,})."
            )
        if self._plain_tools_count:
            notes.append(
                f"The model's chat template cannot show tool use, so {PLAIN_FORM}. Prompt it the "
                f"same way (conversations: {self._plain_tools_count:,})."
            )
        return notes

    def render(self, conversation: Conversation) -> list[Rendered]:
        if self._after_prompt and any(
            message.role == "user" and message.content.rstrip().endswith(self._after_prompt)
            for message in conversation.messages
        ):
            raise BadRow(
                "already in the chat template",
                "the prompt already holds the model's chat template, which would be applied twice",
                "Give the bare prompt, or give prompt and answer together as text,",
            )
        is_plain = conversation.uses_tools and not self._renders_tools
        rows = self._rows(in_plain_form(conversation) if is_plain else conversation)
        self._plain_tools_count += is_plain
        self._split_count += len(rows) > 1
        return rows

    @cached_property
    def _renders_tools(self) -> bool:
        """Whether the template renders tool use. Also finds if it wants arguments as text."""
        for as_text in (False, True):
            self._arguments_as_text = as_text
            with suppress(BadRow):
                # An object that is printed without `tojson` comes out in Python's notation.
                if "{'ProbeKey': 1}" not in self._rows(_TOOL_PROBE)[0].text:
                    return True
        return False

    def _rows(self, conversation: Conversation) -> list[Rendered]:
        messages = conversation.messages
        turns = [
            self._render_to_answer(messages[:number], conversation.tools)
            for number, message in enumerate(messages, 1)
            if message.labelled
        ]
        whole, _ = turns[-1]
        _require_context(conversation, whole.text)
        earlier = turns[:-1]
        if not all(whole.text.startswith(turn.text[:end]) for turn, end in earlier):
            return [turn for turn, _ in turns]
        answers = (*((turn.answers[0][0], end) for turn, end in earlier), *whole.answers)
        return [Rendered(whole.text, answers, whole.needs_end_token)]

    def _render_to_answer(self, messages: Sequence[Message], tools: _Tools) -> tuple[Rendered, int]:
        """Render the row that ends with this answer, and find its end if other turns follow."""
        prompt = self._apply(messages[:-1], tools, add_generation_prompt=True)
        text = self._apply(messages, tools)
        if not text.startswith(prompt):
            prompt = prompt.rstrip()  # Some templates space a prompt and a finished turn unalike.
        answer, start = messages[-1], len(prompt)
        if text.startswith(prompt):
            if text.endswith(self._closing):
                answer_end = len(text) - len(self._closing)
                if _is_rendered_in(answer, text[start:answer_end]):
                    end = answer_end + self._final_end
                    row = Rendered(text[:end], ((start, end),), needs_end_token=not self._has_stop)
                    return row, answer_end + self._turn_end
            elif answer.calls:  # A call may close with a stop token of its own.
                end = max((stop.end() for stop in self._special.finditer(text, start)), default=0)
                if _is_rendered_in(answer, text[start:end]):
                    return Rendered(text[:end], ((start, end),), needs_end_token=False), end
        raise BadRow(
            _REWRITTEN,
            f"the model's chat template rewrites message {len(messages)} or its prompt, so "
            "the answer cannot be marked",
            "Choose another model",
        )

    def _apply(
        self, messages: Sequence[Message], tools: _Tools, *, add_generation_prompt: bool = False
    ) -> str:
        schemas: Any = [{"type": "function", "function": tool} for tool in tools] or None
        try:
            template = self._tokenizer.get_chat_template(tools=schemas)
            text = self._tokenizer.apply_chat_template(
                [self._turn(message) for message in messages],
                tools=schemas,
                chat_template=_with_date(template, self._today),
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRow(
                "refused by the chat template",
                f"the model's chat template fails with {str(error)[:200]!r}",
            ) from error
        return str(text)

    def _turn(self, message: Message) -> dict[str, Any]:
        turn: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.calls:
            turn["tool_calls"] = [self._call(call) for call in message.calls]
        if message.call_id:
            turn["tool_call_id"] = message.call_id
        if message.tool_name:
            turn["name"] = message.tool_name
        return turn

    def _call(self, call: ToolCall) -> dict[str, Any]:
        arguments = json_text(call.arguments) if self._arguments_as_text else call.arguments
        entry = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
        return entry | {"id": call.id} if call.id else entry


def _is_rendered_in(message: Message, text: str) -> bool:
    names = [call.name for call in message.calls]
    return _contains(text, message.content) and all(
        text.count(call.name) >= names.count(call.name)
        and all(_contains(text, key) for key in call.arguments)
        for call in message.calls
    )


def _require_context(conversation: Conversation, text: str) -> None:
    """Refuse a row whose system message or tool use the template silently left out."""
    for message in conversation.messages:
        if message.role == "system" and not _contains(text, message.content):
            raise BadRow(
                _REWRITTEN,
                "the model's chat template leaves out the system message",
                "Move it into the user's message",
            )
    if conversation.uses_tools:
        parts = [tool["name"] for tool in conversation.tools]
        parts += [call.name for message in conversation.messages for call in message.calls]
        parts += [message.content for message in conversation.messages if message.role == "tool"]
        if not all(
            _contains(text, part) or _contains(text, json_text(part)[1:-1]) for part in parts
        ):
            raise BadRow(
                _REWRITTEN,
                "the model's chat template leaves out a tool, a call or a result",
                "Choose another model",
            )


def _contains(text: str, part: str) -> bool:
    """Whether `part` is in `text` but for white space, which templates may change."""
    return part in text or "".join(part.split()) in "".join(text.split())
