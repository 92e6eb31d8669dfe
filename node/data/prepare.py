"""From a user's file to the token rows that are trained on and audited."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from node.common.data_errors import DataFileError, blamed_on
from node.data.readers.examples import BadRow, Columns, Conversation, Example, Message, Text
from node.data.readers.jsonl import quoted
from node.data.readers.limits import require_rows
from node.data.readers.read import DataFile, no_usable_rows
from node.data.render import ChatFormat, PlainFormat, Rendered
from node.data.tokens import Encoder
from protocol.errors import UserError
from protocol.hashing import digest
from protocol.task import MAX_ROW_TOKENS

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

DEFAULT_MAX_LENGTH = 1024
EMPTY_TEXT = "empty text"
NO_ROOM_FOR_ANSWER = "prompt fills the maximum length"

_AUTO_COLUMNS = Columns()
_BATCH_CHARS = 500_000
# Pasting leaves these behind. They may be meant, so they are kept, but they tokenise unusually.
_UNUSUAL_CHARACTERS = {
    "\xa0": "non-breaking spaces",
    "\u200b": "zero-width spaces",
    "\x1b[": "terminal colour codes",
    "\ufffd": "replacement characters from a failed conversion",
}


@dataclass(frozen=True)
class TokenRow:
    """One row to train on: its tokens, and which of them count in the loss."""

    tokens: NDArray[np.uint32]
    labelled: NDArray[np.bool_]  # Which tokens count in the loss: never the first, at least one.
    prompt_key: bytes  # Rows that share it must stay on one side of the held-out split.


@dataclass(frozen=True)
class PreparedData:
    """A whole file's token rows, with counts of what was dropped or cut short."""

    shape: str
    rows: list[TokenRow]
    dropped: dict[str, int]  # How many rows were left out, by reason.
    truncated: int  # How many of `rows` lost their end.
    notes: list[str]  # For the user.

    def report(self, max_length: int) -> list[str]:
        """Return the notes, and a line for each kind of loss."""
        lost = [f"Rows dropped: {count:,} ({reason})." for reason, count in self.dropped.items()]
        if self.truncated:
            lost.append(f"Rows cut short at {max_length} tokens: {self.truncated:,}.")
        return self.notes + lost


def resolve_max_length(asked: int | None, positions: int | None) -> int:
    """Return the longest row to allow. `positions` is the model's own limit, if it has one."""
    longest = min(positions or MAX_ROW_TOKENS, MAX_ROW_TOKENS)
    if asked is not None and asked > longest:
        raise UserError(f"--max-length {asked} is over this model's limit of {longest}.")
    return asked or min(DEFAULT_MAX_LENGTH, longest)


def prepare(
    path: Path,
    tokenizer: "PreTrainedTokenizerBase",
    *,
    max_length: int,
    train_on_prompt: bool = False,
    skip_bad_rows: bool = False,
    columns: Columns = _AUTO_COLUMNS,
    today: date | None = None,
) -> PreparedData:
    """Tokenise and label a whole file. Raises `UserError` rather than return no rows."""
    stream = RowStream(DataFile(path, columns), tokenizer, max_length, train_on_prompt, today)
    rows = list(stream.rows(skip_bad_rows=skip_bad_rows))
    return PreparedData(stream.shape, rows, dict(stream.dropped), stream.truncated, stream.notes)


class RowStream:
    """A file's rows, tokenised a batch at a time. The counts and notes are whole at its end."""

    def __init__(
        self,
        file: DataFile,
        tokenizer: "PreTrainedTokenizerBase",
        max_length: int,
        train_on_prompt: bool,
        today: date | None = None,
    ) -> None:
        if max_length < 2:
            raise UserError(
                f"A maximum length of {max_length} leaves nothing to learn. Use 2 or more."
            )
        self._file = file
        self._tokenizer = tokenizer
        self._encoder = Encoder(tokenizer)
        self._max_length = max_length
        self._train_on_prompt = train_on_prompt
        self._today = today
        self._pending_texts: list[str] = []
        self._pending_answers: list[tuple[Rendered, bytes]] = []
        self._pending_chars = 0
        self._has_conversations = False
        self._count = 0
        self.truncated = 0
        self._cut_texts = 0
        self._unanswered = 0
        self._special_tokens: Counter[str] = Counter()
        self._unusual_characters: Counter[str] = Counter()
        self.dropped: Counter[str] = Counter()
        self.first_faults: dict[str, str] = {}  # For each reason, where and what.

    @property
    def shape(self) -> str:
        return self._file.shape

    def rows(self, *, skip_bad_rows: bool) -> Iterator[TokenRow]:
        """Yield the rows, once. Raises `UserError` rather than give none."""
        first_fault = None
        for location, example in self._file.rows():
            try:
                self._add(example)
            except BadRow as fault:
                if not (skip_bad_rows and fault.can_skip):
                    raise fault.at(location) from None
                self.dropped[fault.reason] += 1
                self.first_faults.setdefault(fault.reason, f"{location}: {fault}")
                first_fault = first_fault or (location, fault)
            if self._pending_chars >= _BATCH_CHARS:
                yield from self._flush()
        yield from self._flush()
        if self._count:
            return
        if NO_ROOM_FOR_ANSWER in self.dropped:
            raise DataFileError(
                f"{self._file.path}: every prompt fills the maximum length of {self._max_length} "
                "tokens, which leaves no answer to learn. Raise --max-length or shorten the "
                "prompts.",
                self._file.path,
            )
        raise no_usable_rows(self._file.path, first_fault)

    def _add(self, example: Example | BadRow) -> None:
        if isinstance(example, BadRow):
            raise example
        if isinstance(example, Text):
            self._add_text(example.content)
        else:
            self._add_conversation(example)

    @cached_property
    def _format(self) -> ChatFormat | PlainFormat:
        """The format of conversations. It is chosen late: the first row tells the shape, and text
        needs no working template.
        """
        if self._tokenizer.chat_template:
            encoder = self._encoder
            return ChatFormat(self._tokenizer, encoder.end_token, encoder.special, self._today)
        return PlainFormat(self._file.shape, self._encoder.end_token)

    def _add_text(self, text: str) -> None:
        if not self._encoder.special.sub("", text).strip():
            self.dropped[EMPTY_TEXT] += 1
            return
        if text.rstrip().endswith(self._encoder.end_token):
            text = text.rstrip()  # As a template leaves it, with a line end after the end token.
        self._count_unusual_text(text)
        self._pending_texts.append(text)
        self._pending_chars += len(text)

    def _add_conversation(self, conversation: Conversation) -> None:
        messages = conversation.messages
        last = max(index for index, message in enumerate(messages) if message.labelled)
        kept = [self._without_end_token(message) for message in messages[: last + 1]]
        key = prompt_key(conversation)
        for rendered in self._format.render(Conversation(tuple(kept), conversation.tools)):
            self._pending_answers.append((rendered, key))
            self._pending_chars += len(rendered.text)
        self._has_conversations = True
        self._unanswered += len(kept) < len(messages)
        for message in kept:
            self._count_unusual_text(message.content)

    def _without_end_token(self, message: Message) -> Message:
        """Remove an end token typed after an answer, since every format adds its own."""
        content = message.content.rstrip()
        if message.role != "assistant" or not content.endswith(self._encoder.end_token):
            return message
        return replace(message, content=content.removesuffix(self._encoder.end_token))

    def _count_unusual_text(self, text: str) -> None:
        if found := self._encoder.special.findall(text):
            self._special_tokens.update(found)
        for characters, name in _UNUSUAL_CHARACTERS.items():
            if characters in text:
                self._unusual_characters[name] += text.count(characters)

    def _flush(self) -> list[TokenRow]:
        batch = []
        for chunks in self._encoder.encode_texts(self._pending_texts, self._max_length):
            self._cut_texts += len(chunks) > 1
            for tokens in chunks:
                key = digest("text row", tokens.astype("<u4").tobytes())
                batch.append(TokenRow(tokens, np.arange(len(tokens)) > 0, key))
        if self._pending_answers:
            rendered, keys = zip(*self._pending_answers, strict=True)
            rows = self._encoder.encode_answers(rendered, add_start=self._format.adds_start_tokens)
            for (tokens, labelled), key in zip(rows, keys, strict=True):
                if row := self._truncate(tokens, labelled, key):
                    batch.append(row)
        self._pending_texts, self._pending_answers, self._pending_chars = [], [], 0
        self._count += len(batch)
        with blamed_on(self._file.path):
            require_rows(self._file.path, self._count)  # A long text is several rows.
        return batch

    def _truncate(
        self, tokens: NDArray[np.uint32], labelled: NDArray[np.bool_], key: bytes
    ) -> TokenRow | None:
        if self._train_on_prompt:
            labelled[:] = True
        labelled[0] = False
        positions = np.flatnonzero(labelled[: self._max_length])
        if not len(positions):
            self.dropped[NO_ROOM_FOR_ANSWER] += 1
            return None
        self.truncated += len(tokens) > self._max_length
        # Tokens after the last label would be paid for and teach nothing.
        length = positions[-1] + 1
        return TokenRow(tokens[:length].copy(), labelled[:length].copy(), key)

    @property
    def notes(self) -> list[str]:
        notes = list(self._file.notes)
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
        for name, count in self._unusual_characters.items():
            notes.append(f"The text holds {name}, which were kept (places: {count:,}).")
        return notes


def prompt_key(example: Example) -> bytes:
    """Hash the first question, or a whole text, whatever its case, spacing or system message."""
    if isinstance(example, Text):
        prompt = example.content
    else:
        questions = (message for message in example.messages if message.role == "user")
        prompt = next(questions, example.messages[0]).content
    return digest("prompt", " ".join(prompt.casefold().split()).encode())
