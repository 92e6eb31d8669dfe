import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from protocol import pay
from protocol.adapter import Layout, MalformedAdapterError, Tensor, read_adapter, write_adapter
from protocol.errors import PeerError
from protocol.hashing import HashStream, content_hash
from protocol.job_plan import JobPlan
from protocol.ledger import Phase, Task
from protocol.merge import merge, merge_files
from protocol.rows import Split, commit_rows, split_block
from protocol.task import Origin, Shard
from tests.node.markets import terms_of
from tests.protocol.samples import LAYOUT, SEED, SEEDED, SPEC, UNAUDITED, make_row, with_recipe

DATA, BUNDLE = commit_rows([[make_row(n)] for n in range(41)])
WHOLE = replace(SPEC, data=DATA)


def split_of(spec):
    return Split(spec, BUNDLE.groups, SEED)


@SEEDED
@given(st.integers(3, 400), st.data())
def test_the_tasks_cover_each_step_once_and_know_their_slot(steps, data):
    whole = replace(with_recipe(total_steps=400), steps=steps)
    whole = with_recipe(whole, total_steps=steps)
    plan = JobPlan(whole, data.draw(st.integers(1, steps)), 2)
    specs = plan.round_specs()
    assert [x.first_step + at for x in specs for at in range(x.steps)] == list(range(steps))
    assert max(x.steps for x in specs) - min(x.steps for x in specs) <= 1
    for round_ in range(plan.rounds):
        assert plan.slot_of(plan.task_spec(round_, 1)) == (round_, 1)


def test_a_checkpoint_cannot_pass_for_a_whole_job():
    with pytest.raises(ValueError, match="itself a part"):
        JobPlan(JobPlan(SPEC, 2).task_spec(0))


def test_one_task_is_the_whole():
    assert JobPlan(SPEC).task_spec(0) == SPEC


def test_cutting_a_job_changes_neither_its_batches_nor_its_held_out_rows():
    whole, specs = split_of(WHOLE), JobPlan(WHOLE, 3).round_specs()
    cut = [split_of(spec).batch(step) for spec in specs for step in range(spec.steps)]
    assert cut == [whole.batch(step) for step in range(WHOLE.steps)]
    assert all(split_of(spec).held_out == whole.held_out for spec in specs)


@pytest.mark.parametrize("trainers", [2, 7, 20])
def test_the_shards_divide_the_training_rows_evenly(trainers):
    splits = [split_of(JobPlan(WHOLE, 2, trainers).task_spec(1, at)) for at in range(trainers)]
    sizes = [len(split.training) for split in splits]
    assert sorted(row for x in splits for row in x.training) == split_of(WHOLE).training
    assert min(sizes) >= max(1, max(sizes) - 1)
    assert all(set(x.batch(0)) <= set(x.training) for x in splits)


@pytest.mark.parametrize("shard", [Shard(2, 2), Shard(0, 21)])
def test_a_shard_that_could_be_empty_is_no_spec(shard):
    with pytest.raises(ValueError, match="no such shard"):
        replace(WHOLE, shard=shard)


def posted(spec, block):
    return Task(spec.hash, replace(terms_of("me"), spec_hash=spec.hash), block, Phase.OPEN)


def test_a_later_task_takes_its_split_from_the_block_after_its_origin():
    first = posted(SPEC, 5)
    later = replace(SPEC, origin=Origin(first.id, SPEC.body_hash))
    assert split_block(first, SPEC, {}) == 6
    assert split_block(posted(later, 90), later, {first.id: first}) == 6


@pytest.mark.parametrize(
    ("changes", "origin_block", "fault"),
    [({"data": DATA}, 5, "other rows"), ({}, 91, "not posted before"), ({}, None, "not posted")],
)
def test_rows_cannot_be_chosen_after_their_seed(changes, origin_block, fault):
    later = replace(SPEC, origin=Origin(SPEC.hash, SPEC.body_hash), **changes)
    tasks = {SPEC.hash: posted(SPEC, origin_block)} if origin_block else {}
    with pytest.raises(PeerError, match=fault):
        split_block(posted(later, 90), later, tasks)


def test_each_task_is_asked_for_its_share_of_the_gain():
    def gains(whole):
        rewards = (pay.reward_for(x, pay.Reward()) for x in JobPlan(whole, 2).round_specs())
        return [(each.min_gain_ppm, each.target_gain_ppm) for each in rewards]

    assert pay.reward_for(SPEC, pay.Reward()) == pay.Reward()
    assert gains(SPEC) == [(5000, 50_000)] * 2
    assert gains(UNAUDITED) == [(5000, 50_000), (0, 50_000)]


ENDS = [HashStream("ends", at).uniform(LAYOUT.size) for at in range(3)]


def test_the_merge_is_the_mean_rounded_once():
    huge = np.full(2, np.finfo(np.float32).max)
    assert merge([huge, huge]).tolist() == huge.tolist()
    assert merge([np.float32([x]) for x in (2**24, 1, 1, -(2**24))]).tolist() == [0.5]


def test_the_merged_file_has_not_drifted():
    merged = merge_files(LAYOUT.hash, (write_adapter(LAYOUT, end) for end in ENDS))
    assert read_adapter(LAYOUT, merged) == pytest.approx(sum(ENDS) / 3, abs=1e-6)
    assert content_hash(merged).hex()[:24] == "842815a55fc5d9efdc1b3103"


def test_files_of_another_layout_are_not_merged():
    with pytest.raises(MalformedAdapterError, match="not those of the task"):
        merge_files(SEED, [write_adapter(LAYOUT, end) for end in ENDS])
    header = json.dumps({"t": {"dtype": "F32", "shape": [1] * 70, "data_offsets": [0, 4]}}).encode()
    deep = len(header).to_bytes(8, "little") + header + bytes(4)
    with pytest.raises(MalformedAdapterError, match="not those of the task"):
        merge_files(Layout((Tensor("t", (1,) * 70),)).hash, [deep])
