"""A conversation as the text that a model sees, with the places of its answers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from node.data.examples import BadRow, Message
from node.data.shapes import PROMPT_COMPLETION, QUESTION_ANSWER
from protocol.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PROBE = "PeertuneProbe"
_OTHER_MODEL = "Choose another model, or format the rows yourself as text."


@dataclass(frozen=True)
class Rendered:
    text: str
    answers: tuple[tuple[int, int], ...]  # Character ranges. The last one ends the text.
    needs_end_token: bool


class PlainFormat:
    """For models with no chat template."""

    adds_start_tokens = True

    def __init__(self, shape: str, end_token: str) -> None:
        self._shape = shape
        self._end_token = end_token

    @property
    def notes(self) -> list[str]:
        layout = {
            PROMPT_COMPLETION: "the prompt and then the completion, with a space between them "
            "if neither brings one",
            QUESTION_ANSWER: r'"Question: ...\nAnswer: ..."',
        }.get(self._shape, r'"User: ...\nAssistant: ..."')
        return [f"The model has no chat template, so each row is {layout}. Prompt it the same way."]

    def render(self, messages: Sequence[Message]) -> list[Rendered]:
        if self._shape == PROMPT_COMPLETION:
            return [_joined(messages[0].content, messages[1].content)]
        if self._shape == QUESTION_ANSWER:
            return [_joined(f"Question: {messages[0].content}\nAnswer:", messages[1].content)]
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
        return [Rendered(text, tuple(answers), needs_end_token=True)]


def _joined(prompt: str, answer: str) -> Rendered:
    gap = "" if prompt[-1:].isspace() or answer[:1].isspace() else " "
    text = prompt + gap + answer
    return Rendered(text, ((len(prompt), len(text)),), needs_end_token=True)


class ChatFormat:
    """The model's own template. An answer is what follows the prompt that inference would send.

    That is found by rendering the conversation up to each answer, so the template needs no
    generation tags.
    """

    # The template writes its own, as it does at inference.
    adds_start_tokens = False

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", end_token: str, special: re.Pattern[str]
    ) -> None:
        self._tokenizer = tokenizer
        self._split_count = 0
        try:
            probe = self._apply([Message("user", "Hello"), Message("assistant", _PROBE)])
        except BadRow as fault:
            raise UserError(f"Even on a plain question, {fault}. {_OTHER_MODEL}") from fault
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
        if not self._split_count:
            return []
        return [
            "The model's chat template rewrites earlier turns, so each answer became a row of "
            f"its own (conversations: {self._split_count:,})."
        ]

    def render(self, messages: Sequence[Message]) -> list[Rendered]:
        turns = [
            self._through_answer(messages[:number])
            for number, message in enumerate(messages, 1)
            if message.labelled
        ]
        whole = turns[-1]
        for message in messages:
            if message.role == "system" and _unspaced(message.content) not in _unspaced(whole.text):
                raise BadRow(
                    "rewritten by the chat template",
                    "the model's chat template leaves out the system message",
                    "Move it into the user's message",
                )
        earlier = [
            (turn.answers[0][0], len(turn.text) - self._final_end + self._turn_end)
            for turn in turns[:-1]
        ]
        pairs = zip(turns, earlier, strict=False)
        if all(whole.text.startswith(turn.text[:end]) for turn, (_, end) in pairs):
            return [Rendered(whole.text, (*earlier, *whole.answers), whole.needs_end_token)]
        self._split_count += 1
        return turns

    def _through_answer(self, messages: Sequence[Message]) -> Rendered:
        prompt = self._apply(messages[:-1], add_generation_prompt=True)
        text = self._apply(messages)
        if not text.startswith(prompt):
            prompt = prompt.rstrip()  # Some templates space a prompt and a finished turn unalike.
        answer_end = len(text) - len(self._closing)
        if not (
            text.startswith(prompt)
            and text.endswith(self._closing)
            and _unspaced(messages[-1].content) in _unspaced(text[len(prompt) : answer_end])
        ):
            raise BadRow(
                "rewritten by the chat template",
                f"the model's chat template rewrites message {len(messages)} or its prompt, so "
                "the answer cannot be marked",
                "Choose another model",
            )
        end = answer_end + self._final_end
        return Rendered(text[:end], ((len(prompt), end),), needs_end_token=not self._has_stop)

    def _apply(self, messages: Sequence[Message], *, add_generation_prompt: bool = False) -> str:
        turns = [{"role": message.role, "content": message.content} for message in messages]
        try:
            text = self._tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRow(
                "refused by the chat template",
                f"the model's chat template fails with {str(error)[:200]!r}",
            ) from error
        return str(text)


def _unspaced(text: str) -> str:
    return "".join(text.split())
