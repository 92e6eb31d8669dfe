"""Whether a task's rows are fair to those who are paid by their count and by their loss.

These rules never change the split or a measured value, on which all nodes must agree.
"""

from collections import Counter
from collections.abc import Iterable

from protocol.rows import held_out_count
from protocol.task import Dataset

MAX_BIAS = 0.5
# Rows are priced at the mean length that the requester claims. A shard's can fairly be longer.
TRAINED_FACTOR = 4
# A sample of rows that a trainer accepts is over this limit less than once in 10^8 tasks.
_CHECKED_FACTOR, _CHECKED_LONGEST_ROWS = 2 * TRAINED_FACTOR, 16


def held_out_bias(groups_by_size: Counter[int]) -> float:
    """Estimate the share of the held-out rows that large prompt groups take beyond their own.

    A group is drawn in proportion to its size, and then brings all of its rows.
    """
    rows = {size: size * groups for size, groups in groups_by_size.items()}
    all_rows = sum(rows.values())
    weights = {size: rows[size] * min(size, held_out_count(all_rows)) for size in rows}
    all_weights = sum(weights.values())
    excess = (weights[size] * all_rows - rows[size] * all_weights for size in rows)
    return sum(max(each, 0) for each in excess) / (all_rows * all_weights)


def largest_fair_group(sizes: Iterable[int]) -> int:
    """Return the size above which groups must be broken into single rows, to keep the bias low."""
    groups_by_size = Counter(sizes)
    while held_out_bias(groups_by_size) > MAX_BIAS:
        largest = max(groups_by_size)
        groups_by_size[1] += largest * groups_by_size.pop(largest)
    return max(groups_by_size)


def is_too_heavy_to_train(data: Dataset, lengths: list[int]) -> bool:
    """Whether rows of these lengths are far longer, on average, than was priced."""
    return sum(lengths) * data.rows > TRAINED_FACTOR * len(lengths) * data.tokens


def max_checked_tokens(data: Dataset, rows: int) -> int:
    """Return the most tokens that a verifier runs for a fee that pays for so many rows."""
    priced = _CHECKED_FACTOR * rows * data.tokens // data.rows
    return priced + _CHECKED_LONGEST_ROWS * data.longest_row
