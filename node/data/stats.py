"""What a file's token rows add up to, and how they group for the held-out split."""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from node.data.prepare import TokenRow
from protocol.fair_rows import largest_fair_group
from protocol.rows import largest_group


class DatasetStats:
    """Counts and the content hash of a file's token rows.

    It keeps 16 bytes of each row, so that a file of any size can be streamed through it.
    """

    def __init__(self) -> None:
        self.rows = 0
        self.tokens = 0
        self.labelled_tokens = 0
        self.longest_row = 0
        self._highest_token = 0
        self._content = hashlib.sha256()
        self._prompts = array("q")
        self._prompts_and_tokens = array("q")

    def add(self, row: TokenRow) -> None:
        length, tokens = len(row.tokens), row.tokens.astype("<u4", copy=False).tobytes()
        self.rows += 1
        self.tokens += length
        self.labelled_tokens += int(np.count_nonzero(row.labelled))
        self.longest_row = max(self.longest_row, length)
        self._highest_token = max(self._highest_token, int(row.tokens.max()))
        self._content.update(length.to_bytes(4, "little") + tokens + row.labelled.tobytes())
        self._prompts.append(hash(row.prompt_key))
        self._prompts_and_tokens.append(hash(row.prompt_key + tokens))

    @property
    def content_hash(self) -> str:
        """The SHA-256 of each row's tokens and labels, in order."""
        return self._content.hexdigest()

    @property
    def prompts(self) -> int:
        return len(_counts(self._prompts))

    @property
    def notes(self) -> list[str]:
        sizes = _counts(self._prompts)
        notes = [
            f"{size:,} rows share one prompt, so it is held out and trained on."
            for size in sorted(sizes[sizes > largest_group(self.rows)].tolist(), reverse=True)
        ]
        groups = self._group_sizes()
        largest = largest_fair_group(groups.tolist()) if self.rows else 0
        if len(broken := groups[groups > largest]):
            notes.append(
                f"Prompts with over {largest:,} row(s) would crowd the others out of the held-out "
                f"rows, so they can be both held out and trained on (prompts: {len(broken):,})."
            )
        return notes

    def _group_sizes(self) -> NDArray[np.intp]:
        prompts = np.array(self._prompts)
        _, prompt_of, sizes = np.unique(prompts, return_inverse=True, return_counts=True)
        is_common = sizes[prompt_of] > largest_group(self.rows)
        keys = np.where(is_common, np.array(self._prompts_and_tokens), prompts)
        return np.unique(keys, return_counts=True)[1]

    def obstacle(self, name: str, vocabulary: int | None) -> str | None:
        """Say why no job could be made of these rows, if there is a reason."""
        if vocabulary is not None and self._highest_token >= vocabulary:
            return "The model's tokenizer gives tokens that the model has no embedding for."
        if self.rows < 2:
            return f"{name} gives only 1 row. A job needs at least 2, since some are held out."
        if (copies := int(_counts(self._prompts_and_tokens).max())) > largest_group(self.rows):
            return (
                f"{name}: {copies:,} of its {self.rows:,} rows are the same row, so no fair set "
                "can be held out. Remove the copies, and use --epochs to repeat the data."
            )
        return None


def _counts(keys: "array[int]") -> NDArray[np.intp]:
    return np.unique(np.array(keys), return_counts=True)[1]


def group_rows(rows: Sequence[TokenRow]) -> list[list[TokenRow]]:
    """Group rows by prompt, except where that would make the held-out rows unlike the rest."""
    groups = _holdable_groups(rows)
    largest = largest_fair_group(map(len, groups))
    fair: list[list[TokenRow]] = []
    for group in groups:
        fair += [group] if len(group) <= largest else [[row] for row in group]
    return fair


def _holdable_groups(rows: Sequence[TokenRow]) -> list[list[TokenRow]]:
    """Group rows by prompt, or by content where too many share a prompt to hold it out."""
    by_prompt = defaultdict(list)
    for row in rows:
        by_prompt[row.prompt_key].append(row)
    groups = []
    for group in by_prompt.values():
        if len(group) <= largest_group(len(rows)):
            groups.append(group)
            continue
        by_content = defaultdict(list)
        for row in group:
            by_content[row.tokens.tobytes()].append(row)
        groups += by_content.values()
    return groups
