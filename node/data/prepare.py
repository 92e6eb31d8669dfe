"""From a user's file to the token rows that are trained on and audited."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from node.data.columns import Columns
from node.data.examples import BadRow, Conversation, Message, Text
from node.data.jsonl import quoted
from node.data.read import DataFile, no_usable_rows
from node.data.render import ChatFormat, PlainFormat, Rendered
from node.data.tokens import Encoder
from protocol.errors import UserError
from protocol.hashing import digest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

EMPTY_TEXT = "empty text"
NO_ROOM_FOR_ANSWER = "prompt fills the maximum length"

_BATCH_CHARS = 500_000
# Pasting leaves these behind. They may be meant, so they are kept, but they tokenise unusually.
_UNSEEN = {
    "\xa0": "non-breaking spaces",
    "\u200b": "zero-width spaces",
    "\x1b[": "terminal colour codes",
    "\ufffd": "replacement characters from a failed conversion",
}


@dataclass(frozen=True)
class TokenRow:
    tokens: NDArray[np.uint32]
    labelled: NDArray[np.bool_]  # Which tokens count in the loss: never the first, at least one.
    prompt_key: bytes  # Rows that share it must stay on one side of the held-out split.


@dataclass(frozen=True)
class Prepared:
    shape: str
    rows: list[TokenRow]
    dropped: dict[str, int]  # How many rows were left out, by reason.
    truncated: int  # How many of `rows` lost their end.
    notes: list[str]  # For the user.


def prepare(
    path: Path,
    tokenizer: "PreTrainedTokenizerBase",
    *,
    max_length: int,
    train_on_prompt: bool = False,
    skip_bad_rows: bool = False,
    columns: Columns = Columns(),
) -> Prepared:
    """Tokenise and label a whole file. Raises `UserError` rather than return no rows."""
    if max_length < 2:
        raise UserError(f"A maximum length of {max_length} leaves nothing to learn. Use 2 or more.")
    file = DataFile(path, columns)
    builder = _RowBuilder(file, tokenizer, max_length, train_on_prompt)
    first_fault = None
    for place, row in file.rows():
        try:
            if isinstance(row, BadRow):
                raise row
            builder.add(row)
        except BadRow as fault:
            if not skip_bad_rows:
                raise fault.at(place) from None
            builder.dropped[fault.reason] += 1
            first_fault = first_fault or (place, fault)
    prepared = builder.finish()
    if prepared.rows:
        return prepared
    if NO_ROOM_FOR_ANSWER in prepared.dropped:
        raise UserError(
            f"{path}: every prompt fills the maximum length of {max_length} tokens, which leaves "
            "no answer to learn. Raise --max-length or shorten the prompts."
        )
    raise no_usable_rows(path, first_fault)


class _RowBuilder:
    """Gathers examples and tokenises them a batch at a time."""

    def __init__(
        self,
        file: DataFile,
        tokenizer: "PreTrainedTokenizerBase",
        max_length: int,
        train_on_prompt: bool,
    ) -> None:
        self._file = file
        self._tokenizer = tokenizer
        self._encoder = Encoder(tokenizer)
        self._max_length = max_length
        self._train_on_prompt = train_on_prompt
        self._waiting_texts: list[str] = []
        self._waiting_answers: list[tuple[Rendered, bytes]] = []
        self._waiting_chars = 0
        self._rows: list[TokenRow] = []
        self._has_conversations = False
        self._truncated = 0
        self._cut_texts = 0
        self._unanswered = 0
        self._special_tokens: Counter[str] = Counter()
        self._unseen: Counter[str] = Counter()
        self.dropped: Counter[str] = Counter()

    def add(self, example: Conversation | Text) -> None:
        if isinstance(example, Text):
            self._add_text(example.content)
        else:
            self._add_conversation(example.messages)
        if self._waiting_chars >= _BATCH_CHARS:
            self._flush()

    def finish(self) -> Prepared:
        self._flush()
        return Prepared(
            self._file.shape, self._rows, dict(self.dropped), self._truncated, self._notes()
        )

    @cached_property
    def _format(self) -> ChatFormat | PlainFormat:
        """Chosen late: the first row tells the shape, and text needs no working template."""
        if self._tokenizer.chat_template:
            return ChatFormat(self._tokenizer, self._encoder.end_token, self._encoder.special)
        return PlainFormat(self._file.shape, self._encoder.end_token)

    def _add_text(self, text: str) -> None:
        if not self._encoder.special.sub("", text).strip():
            self.dropped[EMPTY_TEXT] += 1
            return
        self._count_surprises(text)
        self._waiting_texts.append(text)
        self._waiting_chars += len(text)

    def _add_conversation(self, messages: Sequence[Message]) -> None:
        last = max(index for index, message in enumerate(messages) if message.labelled)
        kept = [self._without_end_token(message) for message in messages[: last + 1]]
        key = _prompt_key(kept)
        for rendered in self._format.render(kept):
            self._waiting_answers.append((rendered, key))
            self._waiting_chars += len(rendered.text)
        self._has_conversations = True
        self._unanswered += len(kept) < len(messages)
        for message in kept:
            self._count_surprises(message.content)

    def _without_end_token(self, message: Message) -> Message:
        """Every format ends an answer itself, so an end token typed there would be doubled."""
        content = message.content.rstrip()
        if message.role != "assistant" or not content.endswith(self._encoder.end_token):
            return message
        return replace(message, content=content.removesuffix(self._encoder.end_token))

    def _count_surprises(self, text: str) -> None:
        self._special_tokens.update(self._encoder.special.findall(text))
        for characters, name in _UNSEEN.items():
            if characters in text:
                self._unseen[name] += text.count(characters)

    def _flush(self) -> None:
        for pieces in self._encoder.encode_texts(self._waiting_texts, self._max_length):
            self._cut_texts += len(pieces) > 1
            for tokens in pieces:
                key = digest("text row", tokens.astype("<u4").tobytes())
                self._rows.append(TokenRow(tokens, np.arange(len(tokens)) > 0, key))
        if self._waiting_answers:
            rendered, keys = zip(*self._waiting_answers, strict=True)
            rows = self._encoder.encode_answers(rendered, add_start=self._format.adds_start_tokens)
            for (tokens, labelled), key in zip(rows, keys, strict=True):
                self._keep_what_fits(tokens, labelled, key)
        self._waiting_texts, self._waiting_answers, self._waiting_chars = [], [], 0

    def _keep_what_fits(
        self, tokens: NDArray[np.uint32], labelled: NDArray[np.bool_], key: bytes
    ) -> None:
        if self._train_on_prompt:
            labelled[:] = True
        labelled[0] = False
        positions = np.flatnonzero(labelled[: self._max_length])
        if not len(positions):
            self.dropped[NO_ROOM_FOR_ANSWER] += 1
            return
        self._truncated += len(tokens) > self._max_length
        # Tokens after the last label would be paid for and teach nothing.
        length = positions[-1] + 1
        self._rows.append(TokenRow(tokens[:length].copy(), labelled[:length].copy(), key))

    def _notes(self) -> list[str]:
        notes = self._file.notes
        if self._has_conversations:
            notes += self._format.notes
        if self._cut_texts:
            notes.append(
                f"Texts over {self._max_length} tokens were cut into several rows, with nothing "
                f"lost (texts: {self._cut_texts:,})."
            )
        if self._unanswered:
            notes.append(
                "Messages after the last answer were left out "
                f"(conversations: {self._unanswered:,})."
            )
        for token, count in self._special_tokens.most_common(3):
            notes.append(
                f"The file spells out {quoted(token)}, which the model reads as a special token "
                f"(places: {count:,})."
            )
        for name, count in self._unseen.items():
            notes.append(f"The text holds {name}, which were kept (places: {count:,}).")
        return notes


def _prompt_key(messages: Sequence[Message]) -> bytes:
    """The first question, whatever its case, spacing or system message."""
    question = next((message for message in messages if message.role == "user"), messages[0])
    return digest("prompt", " ".join(question.content.casefold().split()).encode())
