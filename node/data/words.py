"""Tokenising each distinct word once, where that gives the very same tokens.

Cutting text into words is most of a byte-level tokenizer's time, and a file repeats its words.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Placed = NDArray[np.int32]  # A row for each token: its id, and where it starts and ends.

_TOKEN_BYTES = 3 * 4
_MAX_REMEMBERED_CHARS = 2_000_000
# GPT-2's rule never lets a token run on from a visible character into a space or a line end.
_WORD = re.compile(r"(?=.)\s*+\S*+(?:[^\S \n]\s*+\S*+)*+", re.DOTALL)
_WORD_OR_NUMBER = re.compile(r"[0-9]++|(?=.)\s*+[^\s0-9]*+(?:[^\S \n]\s*+[^\s0-9]*+)*+", re.DOTALL)
_GPT2_RULE = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_EACH_DIGIT = {"type": "Digits", "individual_digits": True}


def word_pattern(tokenizer: "PreTrainedTokenizerBase") -> re.Pattern[str] | None:
    """Matches stretches that are tokenised alike alone and in context. None if that is unsure."""
    backend = tokenizer.backend_tokenizer
    splitting = _settings(backend.pre_tokenizer)
    steps = splitting.get("pretokenizers", [splitting])
    for rules, pattern in (([_GPT2_RULE], _WORD), ([_EACH_DIGIT, _GPT2_RULE], _WORD_OR_NUMBER)):
        if (
            len(steps) == len(rules)
            and all(rule.items() <= step.items() for rule, step in zip(rules, steps, strict=True))
            and backend.normalizer is None
            and '"trim_offsets": true' not in json.dumps(_settings(backend.post_processor))
            and all(
                pattern.findall(token.content) == [token.content]
                and not (token.lstrip or token.rstrip or token.single_word)
                for token in tokenizer.added_tokens_decoder.values()
            )
        ):
            return pattern
    return None


def _settings(part: Any) -> dict[str, Any]:
    return {} if part is None else dict(json.loads(part.__getstate__()))


class WordCache:
    def __init__(
        self, pattern: re.Pattern[str], encode: Callable[[Sequence[str]], Iterator[Placed]]
    ) -> None:
        self._pattern = pattern
        self._encode = encode
        self._known: dict[str, bytes] = {}
        self._known_chars = 0

    def encode(self, texts: Sequence[str]) -> Iterator[Placed]:
        if self._known_chars > _MAX_REMEMBERED_CHARS:
            self._known, self._known_chars = {}, 0
        rows = [self._pattern.findall(text) for text in texts]
        new = list(set(chain.from_iterable(rows)).difference(self._known))
        self._known.update(zip(new, (each.tobytes() for each in self._encode(new)), strict=True))
        self._known_chars += sum(map(len, new))
        for words in rows:
            found = list(map(self._known.__getitem__, words))
            placed = np.frombuffer(bytearray().join(found), np.int32).reshape(-1, 3)
            chars = np.fromiter(map(len, words), np.int32, len(words))
            counts = np.fromiter(map(len, found), np.int32, len(words)) // _TOKEN_BYTES
            placed[:, 1:] += (chars.cumsum() - chars).repeat(counts)[:, None]
            yield placed
