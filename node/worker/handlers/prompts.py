"""Builds prompts in the format that an adapter was trained on, and saves its tokenizer."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from node.data.readers.detect import PLAIN_TEXT
from node.data.readers.examples import BadRow, Conversation, Message, Role
from node.data.readers.schemas import PROMPT_COMPLETION, QUESTION_ANSWER, TEXT
from node.data.render import ChatFormat, PlainFormat, Rendered
from node.data.tokens import Encoder
from node.worker.compute.loading import load_tokenizer
from node.worker.messages import Prompting, PromptStyle, SaveTokenizer
from protocol.errors import UserError

_PROMPT = "PeertunePrompt"
# A common word, so that a space before it joins it, as it does the first word of most answers.
_ANSWER = Message("assistant", "The", labelled=True)


class PromptBuilder:
    """Builds a prompt by rendering a training row and cutting off its answer.

    With no `shape`, it uses the chat template if there is one, and otherwise bare text.
    """

    def __init__(self, tokenizer: Any, shape: str | None) -> None:
        self._encoder = encoder = Encoder(tokenizer)
        self._end_id: int = tokenizer.eos_token_id
        self._shape = shape
        self._format: ChatFormat | PlainFormat | None = None
        if shape not in (TEXT, PLAIN_TEXT):
            if tokenizer.chat_template:
                self._format = ChatFormat(tokenizer, encoder.end_token, encoder.special)
            elif shape is not None:
                self._format = PlainFormat(shape, encoder.end_token)

    def describe(self) -> Prompting:
        if self._format is None:
            return Prompting(PromptStyle.TEXT, "", "", False, (self._end_id,))
        row = self._row(None, [_PROMPT])
        before, _, after = row.text[: row.answers[-1][0]].partition(_PROMPT)
        ((tokens, _),) = self._encoder.encode_answers([row], add_start=False)
        stops = tuple(sorted({self._end_id, int(tokens[-1])}))
        if isinstance(self._format, ChatFormat):
            return Prompting(PromptStyle.CHAT_TEMPLATE, before, after, True, stops)
        takes_turns = self._shape not in (PROMPT_COMPLETION, QUESTION_ANSWER)
        return Prompting(PromptStyle.PLAIN, before, after, takes_turns, stops)

    def tokens(self, system: str | None, turns: Sequence[str]) -> list[int]:
        """Tokenise a chat. `turns` alternate between user and model, and the user's is last."""
        if self._format is not None:
            row, add_start = self._row(system, turns), self._format.adds_start_tokens
        elif system is None:
            row, add_start = Rendered(turns[-1], (), needs_end_token=False), True
        else:
            raise UserError("This adapter continues plain text, so it takes no --system.")
        ((tokens, labelled),) = self._encoder.encode_answers([row], add_start=add_start)
        prompt: list[int] = (tokens[: labelled.argmax()] if row.answers else tokens).tolist()
        if not prompt:
            raise UserError("The prompt gives no tokens.")
        return prompt

    def _row(self, system: str | None, turns: Sequence[str]) -> Rendered:
        assert self._format
        roles: tuple[Role, ...] = ("user", "assistant")
        messages = [] if system is None else [Message("system", system)]
        messages += map(Message, itertools.cycle(roles), turns)
        try:
            return self._format.render(Conversation((*messages, _ANSWER)))[-1]
        except BadRow as error:
            raise UserError(f"The prompt cannot be used: {error}.") from error


def export_tokenizer(request: SaveTokenizer) -> Prompting:
    """Save a model's tokenizer for a result folder, and describe how to prompt with it."""
    tokenizer = load_tokenizer(request.model_folder)
    save_tokenizer(tokenizer, Path(request.folder))
    return PromptBuilder(tokenizer, request.shape).describe()


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Save a tokenizer through transformers.

    A copy of the base's files would not do: they often need its config.json to name their class.
    """
    # Several templates would otherwise go in a folder of their own.
    has_several = isinstance(tokenizer.chat_template, dict)
    tokenizer.save_pretrained(folder, save_jinja_files=not has_several)
