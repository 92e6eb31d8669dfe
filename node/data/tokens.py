"""Text to tokens and labels, built together."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from node.data.render import Rendered
from protocol.errors import UserError

if TYPE_CHECKING:
    from tokenizers import Encoding
    from transformers import PreTrainedTokenizerBase

Tokens = NDArray[np.uint32]
Labels = NDArray[np.bool_]


class Encoder:
    """A tokenizer that also labels the tokens to learn.

    It adds the start and end tokens itself, so that neither is ever doubled or left unlabelled.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        if not tokenizer.is_fast:
            raise UserError(
                "The model's tokenizer cannot say where its tokens lie in the text, so answers "
                "cannot be marked. Choose a model that has a tokenizer.json."
            )
        if tokenizer.eos_token is None:
            raise UserError(
                "The model's tokenizer has no end token, so the model could not learn to stop. "
                'Set "eos_token" in its tokenizer_config.json.'
            )
        self._tokenizer = tokenizer
        self.end_token = str(tokenizer.eos_token)
        self._end_id: int = tokenizer.eos_token_id
        added = tokenizer.added_tokens_decoder.values()
        names = {token.content for token in added if token.special} | {self.end_token}
        self.special = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))

        bare = tokenizer("a", add_special_tokens=False)["input_ids"]
        # Without its files, a tokenizer still loads, but with an empty vocabulary.
        if not bare or bare[-1] in tokenizer.all_special_ids:
            raise UserError(
                "The model's tokenizer has no vocabulary. Add its tokenizer.json to the folder."
            )
        with_special = tokenizer("a")["input_ids"]
        self._start_ids: list[int] = with_special[: with_special.index(bare[0])]

    def encode_answers(
        self, rows: Sequence[Rendered], *, add_start: bool
    ) -> Iterator[tuple[Tokens, Labels]]:
        """Tokenise each row whole. A token that spans an answer's edge counts as answer."""
        for row, encoding in zip(rows, self._encode([row.text for row in rows]), strict=True):
            ids = encoding.ids
            opening = self._missing_start(ids) if add_start else []
            closing = self._missing_end(ids) if row.needs_end_token else []
            tokens = np.array(opening + ids + closing, np.uint32)
            labels = np.zeros(len(tokens), np.bool_)
            in_answer = labels[len(opening) : len(opening) + len(ids)]
            offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int32, 2 * len(ids))
            starts, ends = offsets[::2], offsets[1::2]
            for start, end in row.answers:
                in_answer |= (ends > start) & ((starts < end) | (ends <= end))
            labels[len(opening) + len(ids) :] = True
            yield tokens, labels

    def encode_texts(self, texts: Sequence[str], max_length: int) -> Iterator[list[Tokens]]:
        """Cut each text into even chunks, so that every token but the first is predicted once."""
        for encoding in self._encode(texts):
            ids = encoding.ids
            whole = self._missing_start(ids) + ids + self._missing_end(ids)
            count = -(-(len(whole) - 1) // (max_length - 1))
            cuts = [1 + (len(whole) - 1) * index // max(count, 1) for index in range(count + 1)]
            # A row's first token is never predicted, so it is the start token or a repeat.
            yield [
                np.array([whole[0 if self._start_ids else cut - 1], *whole[cut:end]], np.uint32)
                for cut, end in pairwise(cuts)
            ]

    def _encode(self, texts: Sequence[str]) -> list["Encoding"]:
        # Calling the tokenizer would set the same, and then copy each result several times.
        backend = self._tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = False
        return list(backend.encode_batch(list(texts), add_special_tokens=False))

    def _missing_start(self, ids: list[int]) -> list[int]:
        return [] if ids[: len(self._start_ids)] == self._start_ids else self._start_ids

    def _missing_end(self, ids: list[int]) -> list[int]:
        return [] if ids[-1:] == [self._end_id] else [self._end_id]
