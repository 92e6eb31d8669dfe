import pytest

from node.cli.submit import submit
from node.jobs.request import JobRequest
from protocol.errors import UserError
from protocol.task import AuditMode, Schedule
from tests.tiny import write_examples
from tests.workbench import Workbench


def test_the_default_recipe(llama, examples, tmp_path):
    spec = Workbench(tmp_path, llama, examples).spec
    recipe = spec.recipe

    assert (recipe.rank, recipe.alpha, recipe.learning_rate) == (16, 32, 2e-4)
    assert (recipe.schedule, recipe.warmup_steps, recipe.clip_norm) == (Schedule.COSINE, 1, 1)
    assert (recipe.batch_size, spec.steps) == (8, 12)  # 95 rows are left to train on.
    assert len(recipe.target_modules) == 7
    assert (spec.audit.mode, spec.audit.steps) == (AuditMode.SAMPLE, 3)


def test_every_setting_has_a_flag():
    flags = {parameter.name for parameter in submit.params}
    assert set(JobRequest.__struct_fields__) - flags == {"data_file"}


@pytest.mark.parametrize(
    ("steps", "asked", "checked"),
    [(2, None, 2), (1000, None, 30), (9000, None, 60), (1000, 200, 200), (1000, 5, 30), (9, 50, 9)],
)
def test_a_flag_raises_the_sample_and_never_lowers_it(
    steps, asked, checked, llama, examples, tmp_path
):
    spec = Workbench(tmp_path, llama, examples, steps=steps, audit_steps=asked).spec
    assert spec.audit.steps == checked


def test_rows_that_share_a_prompt_stay_on_one_side(llama, tmp_path):
    lines = write_examples(tmp_path / "data.jsonl", 20).read_text().splitlines()
    answers = [line.replace("sound.", f"sound {n}.") for n in range(4) for line in lines]
    (tmp_path / "data.jsonl").write_text("\n".join(answers))
    rows = Workbench(tmp_path, llama, tmp_path / "data.jsonl").rows

    prompts = {row.tokens[: row.labelled.argmax()].tobytes() for row in rows.tree.rows.values()}
    assert (len(rows.tree.rows), len(prompts)) == (76, 19)


def test_one_prompt_for_every_row_is_allowed_with_a_note(llama, tmp_path):
    rows = (f'{{"prompt": "A poem", "completion": "Verse {n}"}}\n' for n in range(40))
    (tmp_path / "data.jsonl").write_text("".join(rows))
    notes = Workbench(tmp_path, llama, tmp_path / "data.jsonl").prepared.notes
    assert any("40 rows share one prompt" in note for note in notes)


def test_a_file_of_one_repeated_row_is_refused(llama, tmp_path):
    (tmp_path / "data.jsonl").write_text('{"prompt": "A poem", "completion": "Verse"}\n' * 40)
    with pytest.raises(UserError, match="40 of its 40 rows are the same"):
        Workbench(tmp_path, llama, tmp_path / "data.jsonl")


def test_a_length_beyond_the_model_is_refused(gpt2, examples, tmp_path):
    with pytest.raises(UserError, match="limit of 256"):
        Workbench(tmp_path, gpt2, examples, max_length=257)
