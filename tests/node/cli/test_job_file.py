"""`submit` reads a TOML file as it reads flags."""

import pytest
from click.testing import CliRunner

from node.cli import submit as submit_module
from node.cli.job_steps import copy_result, data_argument, job_request
from node.cli.main import peertune
from node.jobs.events import JobEvent, progress_of
from protocol.errors import UserError

JOB = """
data = "train.csv"
model = "someone/model"
budget = 0.100000000000000001
lr = 1e-3
epochs = 2
batch-size = 4
target_modules = ["q_proj", "v_proj"]
target_gain = "20%"
deny_trainer = "0x1234"
skip_bad_rows = true
eval_file = "test.csv"
"""


@pytest.fixture
def request_for(tmp_path, monkeypatch):
    made = []

    def record(data, model, wait, out, yes, home, as_json, **settings):
        made.append(job_request(data, model, settings))

    def run(text, *arguments, encoding="utf-8"):
        (tmp_path / "job.toml").write_text(text, encoding)
        arguments = arguments or [tmp_path / "job.toml"]
        CliRunner().invoke(peertune, ["submit", *map(str, arguments)], catch_exceptions=False)
        return made.pop()

    monkeypatch.setattr(submit_module, "_submit", record)
    (tmp_path / "train.csv").touch()
    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_the_same_request_as_flags(request_for, tmp_path, encoding):
    flags = "--model someone/model --budget 0.100000000000000001 --lr 0.001 --epochs 2 --batch 4"
    flags += " --target-modules q_proj,v_proj --target-gain 0.2 --deny-trainer 0x1234"
    paths = [tmp_path / "train.csv", "--skip-bad-rows", "--eval-file", tmp_path / "test.csv"]
    from_file = request_for(JOB, encoding=encoding)

    assert from_file == request_for("", *paths, *flags.split())
    assert from_file["budget_wei"] == 10**17 + 1


def test_flags_override_the_file(request_for, tmp_path):
    flags = ["--config", tmp_path / "job.toml", "--steps", 7, "--lr", 0.5]
    request = request_for(JOB, tmp_path / "other.csv", *flags)

    assert (request["steps"], request["learning_rate"], request["batch_size"]) == (7, 0.5, 4)
    assert (request["data_file"], "epochs" in request) == (str(tmp_path / "other.csv"), False)


def test_a_value_that_a_flag_overrides_need_not_be_valid(request_for, tmp_path):
    request = request_for(JOB + "rank = [0, 1]", "--config", tmp_path / "job.toml", "--rank", 4)
    assert (request["rank"], request["data_file"]) == (4, str(tmp_path / "train.csv"))


def test_a_file_of_settings_is_never_taken_for_the_data(tmp_path):
    (tmp_path / "job.toml").write_text("")
    result = CliRunner().invoke(peertune, ["submit", str(tmp_path / "job.toml"), "--model", "m"])
    assert "Give FILE, or set `data`" in result.stderr


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("ranks = 8", "Did you mean rank"),
        ("yes = true", "not a setting"),
        ("rank = 0", "rank: 0 is not in the range"),
        ("Max-Length = 1", "job.toml: Max-Length: 1 is not in the range"),
        ("rank = 1.5", "not a valid integer"),
        ("rank = [1, 2]", "expected one value"),
        ("recheck = 'no'", "expected true or false"),
        ("learning_rate = 0.1", "another key has already set"),
        ("[seed]\nvalue = 1", "expected text or a number"),
        ("rank = ", "line 13"),
    ],
)
def test_a_bad_setting_is_named(request_for, line, complaint):
    with pytest.raises(UserError, match=complaint):
        request_for(JOB + line + "\n")


@pytest.mark.parametrize(("flags", "consents"), [((), False), (("--budget", "1"), True)])
def test_only_a_typed_budget_is_consent_to_spend(tmp_path, monkeypatch, flags, consents):
    given = {}
    monkeypatch.setattr(submit_module, "_submit", lambda **settings: given.update(settings))
    (tmp_path / "job.toml").write_text(JOB)
    CliRunner().invoke(peertune, ["submit", str(tmp_path / "job.toml"), *flags])
    assert given["yes"] is consents


def test_a_tilde_that_names_nobody_is_part_of_the_name(request_for):
    request = request_for('data = "~train.csv"\nmodel = "m"\nprompt_column = "~q"')
    assert request["data_file"].endswith("/~train.csv")
    assert request["prompt_column"] == "~q"


def test_a_result_that_was_deleted_is_named(tmp_path):
    with pytest.raises(UserError, match=r"Cannot read the result in .*gone"):
        copy_result({"result": str(tmp_path / "gone")}, tmp_path / "out")


def test_only_what_cannot_be_a_path_is_asked_of_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("node.data.readers.hub.fetch_dataset", lambda name, **how: (name, how))
    (tmp_path / "data").mkdir()

    assert data_argument("openai/gsm8k", "test", "main") == (
        "openai/gsm8k",
        {"split": "test", "config": "main"},
    )
    for text in ("data/missing", "dta/train.jsonl", "train"):
        assert str(data_argument(text)) == text
    with pytest.raises(UserError, match="go with a Hub dataset"):
        data_argument("data", "test")


def test_the_time_left_follows_the_present_trainer():
    def steps(attempt, *times):
        return [
            JobEvent(f"0 step {attempt} {n}", "", n, 1.0, time) for n, time in enumerate(times, 1)
        ]

    lapsed = [*steps(0, 0.0, 1.0, 2.0), JobEvent("0 lapse 0", "It stalled.", resumes_from=0)]

    assert progress_of(lapsed[:3], 10)["eta_s"] == 7
    assert progress_of(lapsed, 10) == {
        "steps_done": 0,
        "loss": None,
        "eta_s": None,
        "latest": "It stalled.",
    }
    assert progress_of([*lapsed, *steps(1, 100.0, 110.0)], 10)["eta_s"] == 80
