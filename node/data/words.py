"""Tokenising each distinct word once, where that gives the very same tokens.

Cutting text into words is most of a byte-level tokenizer's time, and a file repeats its words.
"""

import json
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Placed = NDArray[np.int32]  # A row for each token: its id, and where it starts and ends.

_NO_TOKEN = -1
_ENTRY_BYTES = 16
_MAX_REMEMBERED_CHARS = 2_000_000
# GPT-2's rule never lets a token run on from a visible character into a space or a line end.
_WORD = re.compile(r"(?=.)\s*+\S*+(?:[^\S \n]\s*+\S*+)*+", re.DOTALL)
# Nor from an ASCII digit into another ASCII character, or back. So "<<6*7=42>>" is no new word.
_WORD_OR_DIGITS = re.compile(
    r" ?(?:[!-/:-~]++(?=[0-9 \n])|[0-9]++(?=[ -~\n]))|" + _WORD.pattern, re.DOTALL
)
# Where each digit is a token, a number can be cut anywhere, and few short ones exist.
_WORD_OR_NUMBER = re.compile(
    r"[0-9]{1,3}+|(?=.)\s*+[^\s0-9]*+(?:[^\S \n]\s*+[^\s0-9]*+)*+", re.DOTALL
)
_GPT2_RULE = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_EACH_DIGIT = {"type": "Digits", "individual_digits": True}


def word_pattern(tokenizer: "PreTrainedTokenizerBase") -> re.Pattern[str] | None:
    """Matches stretches that are tokenised alike alone and in context. None if that is unsure."""
    backend = tokenizer.backend_tokenizer
    splitting = _settings(backend.pre_tokenizer)
    steps = splitting.get("pretokenizers", [splitting])
    for rules, pattern in (
        ([_GPT2_RULE], _WORD_OR_DIGITS),
        ([_GPT2_RULE], _WORD),
        ([_EACH_DIGIT, _GPT2_RULE], _WORD_OR_NUMBER),
    ):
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
        self._has_empty_words = False

    def encode(self, texts: Sequence[str]) -> Iterator[Placed]:
        if self._known_chars > _MAX_REMEMBERED_CHARS:
            self._known, self._known_chars = {}, 0
        rows = [self._pattern.findall(text) for text in texts]
        found = [self._recall(words) for words in rows]
        unmet = (words for words, entries in zip(rows, found, strict=True) if entries is None)
        self._learn(list(set(chain.from_iterable(unmet)).difference(self._known)))
        entries = [
            each or self._recall(words) or b"" for words, each in zip(rows, found, strict=True)
        ]
        table = np.frombuffer(b"".join(entries), np.int32).reshape(-1, 4)
        counts = np.array([len(each) // _ENTRY_BYTES for each in entries], np.intp)
        ends = counts.cumsum()
        # One sum runs through the whole batch, so each text takes off what came before it.
        reached = np.concatenate([[0], table[:, 3].cumsum()])
        placed = table[:, :3].copy()
        placed[:, 1:] += (reached[1:] - reached[ends - counts].repeat(counts))[:, None]
        for start, end in pairwise([0, *ends.tolist()]):
            own = placed[start:end]
            yield own[own[:, 0] != _NO_TOKEN] if self._has_empty_words else own

    def _recall(self, words: list[str]) -> bytes | None:
        try:
            return b"".join(map(self._known.__getitem__, words))
        except KeyError:
            return None

    def _learn(self, words: list[str]) -> None:
        """Places count back from the word's end. A fourth column adds up to where that is."""
        for word, placed in zip(words, self._encode(words), strict=True):
            # A vocabulary may lack some bytes, but their word still takes up room in the text.
            self._has_empty_words |= not len(placed)
            entry, length = array("i"), len(word)
            for token, start, end in placed.tolist() or [(_NO_TOKEN, 0, 0)]:
                entry.extend((token, start - length, end - length, 0))
            entry[3] = length
            self._known[word] = entry.tobytes()
            self._known_chars += length
