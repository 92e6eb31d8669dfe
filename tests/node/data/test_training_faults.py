"""The known faults that show only once the rows are split and trained on."""

import json

import numpy as np
import pytest

from protocol.adapter import initial_weights
from protocol.codec import decode
from protocol.rows import RowBundle, Split
from tests.workbench import Workbench


@pytest.fixture(scope="module")
def bench(llama, tmp_path_factory):
    """30 prompts, far apart in the file, each with three answers of very unlike lengths."""
    folder = tmp_path_factory.mktemp("faults")
    rows = (
        {"prompt": f"Where is cat {number}?", "completion": "At home." + " safe" * length}
        for length in (0, 5, 40)
        for number in range(30)
    )
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Workbench(folder, llama, folder / "a.jsonl")


def test_no_prompt_is_in_both_the_training_and_the_held_out_rows(bench):
    bundle = decode((bench.folder / "rows").read_bytes(), RowBundle)
    prompts = [row.tokens[: row.labelled.argmax()].tobytes() for row in bundle.proven.rows]
    assert len(set(prompts)) == 30
    for seed in range(20):
        split = Split(bench.spec, bundle.groups, bytes([seed]) * 32)
        assert len(split.held_out) == 5
        assert {prompts[at] for at in split.held_out}.isdisjoint(
            prompts[at] for at in split.training
        )


def test_the_loss_is_averaged_per_token_and_not_per_micro_batch(bench):
    engine, rows = bench.engine(), bench.rows.batch(0)
    weights = initial_weights(engine.layout, 0)
    losses = [engine.loss(weights, [row]) for row in rows]
    per_token = np.average(losses, weights=[row.labelled.sum() for row in rows])
    assert per_token != pytest.approx(np.mean(losses), rel=1e-3)

    together = engine.step(weights, rows)
    engine.batcher.max_pass_tokens = max(row.length for row in rows)
    apart = engine.step(weights, rows)

    assert [together.loss, apart.loss] == pytest.approx([per_token] * 2, rel=1e-5)
    gap = np.linalg.norm(apart.gradient - together.gradient)
    assert gap < 1e-4 * np.linalg.norm(together.gradient)
