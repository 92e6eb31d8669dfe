import pytest
from msgspec.structs import replace

from node.cli.submit import submit
from node.jobs.plan import plan_job, plan_reward, plan_spec, with_openable_groups
from node.jobs.request import JobRequest
from protocol.adapter import Layout, Tensor
from protocol.errors import UserError
from protocol.opening import trainer_disk_bytes
from protocol.pay import Reward
from protocol.rules import PRODUCTION_RULES, PRODUCTION_TARIFF
from protocol.task import Audit, AuditMode, Bounds, Schedule
from protocol.v1 import pay as pay_v1
from tests.protocol.samples import with_recipe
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


@pytest.fixture(scope="module")
def plan(llama, examples, tmp_path_factory):
    bench = Workbench(tmp_path_factory.mktemp("plan"), llama, examples)

    def plan(**settings):
        request = JobRequest(str(examples), str(llama), **{"steps": 100} | settings)
        spec = plan_spec(request, bench.model.pin, bench.prepared, 8)
        return spec, plan_reward(request, spec)

    return plan


@pytest.mark.parametrize(
    ("settings", "bounds"),
    [
        ({}, None),
        ({"open_recipe": True}, Bounds(50, 100_000, 1_000_000)),
        ({"open_recipe": True, "steps": 1, "learning_rate": 4}, Bounds(1, 2 * 10**9, 10**10)),
        ({"min_steps": 100}, Bounds(100, 100_000, 1_000_000)),
        ({"min_learning_rate": 3e-3}, Bounds(50, 3_000_000, 3_000_000)),
        ({"max_learning_rate": 1e-9}, Bounds(50, 1, 1)),
    ],
)
def test_any_bound_opens_the_recipe_and_the_others_make_room(settings, bounds, plan):
    assert plan(**settings)[0].bounds == bounds


def test_a_full_audit_has_no_more_groups_than_the_fewest_steps(plan):
    assert plan(min_steps=3, audit=AuditMode.FULL)[0].audit.groups == 3


@pytest.mark.parametrize(
    ("settings", "reward"),
    [
        ({}, Reward(250_000, 10_000, 100_000)),
        ({"open_recipe": True}, Reward(bonus_ppm=1_500_000)),
        ({"min_steps": 1}, Reward(bonus_ppm=20_000_000)),
        ({"open_recipe": True, "bonus": 0}, Reward(bonus_ppm=0)),
        ({"bonus": 0.5, "min_gain": 0.07, "target_gain": 0.29}, Reward(500_000, 70_000, 290_000)),
    ],
)
def test_the_reward_follows_its_flags(settings, reward, plan):
    assert plan(**settings)[1] == reward


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"min_steps": 101}, "--min-steps 101"),
        ({"min_learning_rate": 2e-3, "max_learning_rate": 1e-3}, "--min-lr 0.002"),
        ({"min_gain": 0.1}, "below --target-gain"),
        ({"min_gain": 0.011, "audit": AuditMode.NONE}, "at most 1%"),
    ],
)
def test_flags_that_contradict_each_other_are_named(settings, named, plan):
    with pytest.raises(UserError, match=named):
        plan(**settings)


@pytest.fixture(scope="module")
def cut(llama, examples, tmp_path_factory):
    bench = Workbench(tmp_path_factory.mktemp("cut"), llama, examples)
    smollm2 = replace(bench.prepared, layout=Layout((Tensor("all", (4_884_480,)),)))

    def cut(**settings):
        request = JobRequest(str(examples), str(llama), **settings)
        return plan_job(request, plan_spec(request, bench.model.pin, smollm2, 2))

    return cut


@pytest.mark.parametrize(
    "settings",
    [{"steps": 10_000}, {"steps": 999, "max_log_gb": 0.7}, {"steps": 999, "audit": AuditMode.FULL}],
)
def test_a_job_is_cut_into_the_fewest_tasks_that_fit_the_disk(settings, cut):
    course, budget = cut(**settings), settings.get("max_log_gb", 20) * 1e9
    fewer = replace(course, rounds=course.rounds - 1)
    largest = [max(map(trainer_disk_bytes, each.round_specs())) for each in (course, fewer)]
    assert largest[0] <= budget < largest[1]


def test_a_thousand_default_steps_are_one_task(cut):
    assert cut(steps=1000).tasks == 1


@pytest.mark.parametrize(
    ("settings", "checked"),
    [
        ({"steps": 10_000}, 60),
        ({"steps": 10_000, "audit_steps": 500}, 500),
        ({"steps": 10_000, "rounds": 40}, 120),
        ({"steps": 500, "trainers": 4, "audit": AuditMode.SAMPLE}, 60),
    ],
)
def test_the_tasks_share_one_sample_but_have_three_steps_each(settings, checked, cut):
    course = cut(**settings)
    assert course.trainers * sum(piece.audit.steps for piece in course.round_specs()) == checked


def test_the_defaults_for_several_trainers(cut):
    course, alone = cut(trainers=4, epochs=80), cut(epochs=80)
    whole = course.whole

    assert (whole.audit.mode, whole.recipe.precision) == (AuditMode.FULL, "float32")
    assert (alone.whole.steps, whole.steps, course.rounds) == (950, 238, 4)
    rounds = [cut(trainers=4, steps=steps).rounds for steps in (3, 31, 32, 64, 400, 401)]
    assert rounds == [1, 1, 2, 4, 4, 5]
    assert whole.recipe.learning_rate == pytest.approx(8e-4)
    assert cut(trainers=16).whole.recipe.learning_rate == 1e-3
    assert cut(trainers=4, learning_rate=2e-4).whole.recipe.learning_rate == 2e-4


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"steps": 3, "rounds": 4}, "--rounds can be at most 3"),
        ({"steps": 99, "trainers": 32, "rounds": 33}, "--rounds can be at most 32"),
        ({"trainers": 51}, "100 rows are too few"),
        ({"steps": 600_000, "trainers": 2}, "1,000,000 steps"),
        ({"steps": 10_000, "rounds": 2}, "--rounds 8 or more"),
        ({"max_log_gb": 0.01}, "Even in 12 round"),
        ({"rounds": 2, "open_recipe": True}, "open recipe must be one task"),
        ({"steps": 10_000, "open_recipe": True}, "open recipe must be one task"),
    ],
)
def test_a_job_that_cannot_be_cut_so_says_why(settings, named, cut):
    with pytest.raises(UserError, match=named):
        cut(**settings)


@pytest.mark.parametrize(("steps", "keeps_all"), [(20, True), (300, False)])
def test_a_full_audit_has_as_many_groups_as_a_trainer_can_open_to(steps, keeps_all):
    sizes = {"model_parameters": 135 * 10**6, "adapter_parameters": 49 * 10**5, "steps": steps}
    whole = with_recipe(batch_size=8, total_steps=steps)
    whole = replace(whole, audit=Audit(AuditMode.FULL, steps, 8), **sizes)
    network = PRODUCTION_TARIFF, PRODUCTION_RULES
    spec = with_openable_groups(JobRequest("", ""), whole, *network)
    terms = pay_v1.fair_terms(spec, *network, "requester", 1, recheck=False)
    terms = replace(terms, check_s=pay_v1.ample_check_s(spec, *network))

    assert pay_v1.risk_to_trainer(terms, spec, PRODUCTION_TARIFF) is None
    assert spec == whole if keeps_all else 2 < spec.audit.groups < 8
