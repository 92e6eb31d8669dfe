"""Holding the rows that a peer sent to `protocol.fair_rows`, before any work is spent on them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np

from node.common.files import read_frame
from protocol import fair_rows
from protocol.codec import decode
from protocol.errors import PeerError
from protocol.opening import BlockOpening, OpeningHeader, StepOpening, max_frame_bytes
from protocol.rows import RowBundle, RowTree, Split
from protocol.task import Spec
from protocol.v2 import pay

_SAFE_SHARE = 0.8  # Of what a seat will run. A sample is seldom that much above its mean.


def why_not_train(training_rows: Path, spec: Spec, *, pay_needs_gain: bool) -> str | None:
    """Say what is unfair in a file of training rows that matches its task, if anything is."""
    bundle = decode(training_rows.read_bytes(), RowBundle)
    if fair_rows.is_too_heavy_to_train(spec.data, [row.length for row in bundle.proven.rows]):
        return "the rows are far longer than those that were priced"
    if pay_needs_gain and _is_biased(bundle):
        return "a few prompts would fill the held-out rows, on which all of the pay depends"
    return None


def why_not_checked(training_rows: Path, spec: Spec) -> str | None:
    """Say why version 2's seats would be likely to give up their shares, if they would."""
    rows = decode(training_rows.read_bytes(), RowBundle).proven.rows
    expected = pay.share_rows(spec) * sum(row.length for row in rows) / len(rows)
    if expected > _SAFE_SHARE * pay.MAX_UNPAID_FACTOR * pay.share_tokens(spec):
        return "the rows are far longer than those that the verifiers' fees were priced for"
    return None


def why_not_measure(held_out_rows: Path, spec: Spec) -> str | None:
    """Say what is unfair in a file of held-out rows that matches its task, if anything is."""
    bundle = decode(held_out_rows.read_bytes(), RowBundle)
    rows = bundle.proven.rows
    if sum(row.length for row in rows) > fair_rows.max_checked_tokens(spec.data, len(rows)):
        return "they are far longer than those that were priced"
    return "a few prompts are likely to fill them" if _is_biased(bundle) else None


def _is_biased(bundle: RowBundle) -> bool:
    sizes = np.frombuffer(bundle.groups, "<u4").tolist()
    return fair_rows.held_out_bias(Counter(sizes)) > fair_rows.MAX_BIAS


def is_opening_too_heavy(
    opening: Path, spec: Spec, split_seed: bytes, steps_done: int, steps: list[int]
) -> bool:
    """Whether the batches of the sampled `steps` are far longer than the fee pays for.

    Only rows that are proved count, or a forger could dodge its audit by making some up.
    """
    rows = (len(steps) + (steps_done < spec.steps)) * spec.recipe.batch_size
    tokens_left = fair_rows.max_checked_tokens(spec.data, rows)
    if rows * spec.data.longest_row <= tokens_left:
        return False
    # The audit stops at the same fault, and says what it is.
    with suppress(PeerError), opening.open("rb") as file:
        for batch, tree in _proven_batches(file, spec, split_seed, steps_done, steps):
            tokens_left -= sum(tree.rows[index].length for index in batch)
            if tokens_left < 0:
                return True
    return False


def _proven_batches(
    file: IO[bytes], spec: Spec, split_seed: bytes, steps_done: int, steps: list[int]
) -> Iterator[tuple[list[int], RowTree]]:
    limit = max_frame_bytes(spec)
    header = read_frame(file, OpeningHeader, limit)
    split = Split(spec, header.groups, split_seed)
    # A group of a full audit can have no blocks to fold, and is then sent none.
    with suppress(PeerError):
        for _ in range(steps_done):
            position = file.tell()
            read_frame(file, BlockOpening, limit)
        position = file.tell()
    file.seek(position)
    for step in steps:
        batch = split.batch(step)
        yield batch, RowTree(spec.data, batch, read_frame(file, StepOpening, limit).rows)
    if steps_done < spec.steps and header.diverged_rows:
        batch = split.batch(steps_done)
        yield batch, RowTree(spec.data, batch, header.diverged_rows)
