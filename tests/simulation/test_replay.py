"""`verify --replay` on the results of exact jobs, with the command's worker in this process."""

import csv
import json
import shutil
from datetime import date
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from node.results.read import read_receipt
from node.results.replay_files import parse_replay_file
from node.worker import blocking_client
from node.worker.handlers import prepare, replay
from protocol.hashing import content_hash
from protocol.identity import Keys
from protocol.receipt import ADAPTER_FILE, REPLAY_FILE, REPLAY_START_FILE, FileHash
from protocol.rules import DEVNET_RULES
from protocol.v2 import sample
from tests.adversaries.conduct import set_conduct
from tests.driver import call, call_json
from tests.node.results.samples import in_process, stock_adapter
from tests.simulation.devnet import URL, ScriptedDispatcher, simulated_devnet
from tests.tiny import CHAT_TEMPLATE, make_brittle_llama, make_tiny_llama

EXACT = ("--precision", "exact", "--batch-size", 2, "--rank", 2, "--steps", 6)
REAL_WORKER = blocking_client.blocking_worker


@pytest.fixture(autouse=True)
def worker_in_process(monkeypatch):
    monkeypatch.setattr(blocking_client, "blocking_worker", in_process)


def replaying(folder, data, *flags):
    return "verify", folder, "--offline", "--home", folder / "no-home", "--replay", data, *flags


def replayed(folder, data, *flags, status=0):
    return call_json(*replaying(folder, data, *flags), status=status)["replay"]


def refusal(folder, data, *flags):
    return call_json(*replaying(folder, data, *flags), status=1)["error"]


def hash_of(folder):
    return "0x" + content_hash((folder / ADAPTER_FILE).read_bytes()).hex()


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def one_bit(step):
    return {"training": "FlippedBitOnce", "forged_step": step}


class _Yesteryear(date):
    today = staticmethod(lambda: date(2020, 2, 29))


def unusual_job(network, folder):
    """Write a start adapter whose template prints the date, and rows that need every flag."""
    start = stock_adapter(folder / "start", network.model, target_modules=["v_proj"])
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(network.model / name, start)
    (start / "chat_template.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + CHAT_TEMPLATE)
    rows = [{"ask": row["prompt"], "say": row["completion"]} for row in rows_of(network.examples)]
    data = write_jsonl(folder / "unusual.jsonl", [*rows, {"ask": "?", "say": []}])
    flags = ["--prompt-column", "ask", "--completion-column", "say", "--skip-bad-rows"]
    flags += ["--train-on-prompt", "--max-length", 30, "--precision", "exact", "--steps", 2]
    with patch.object(prepare, "date", _Yesteryear), patch.object(network, "examples", data):
        job = network.submit(*flags, "--from", start)
    shutil.rmtree(start)
    return job


@pytest.fixture(scope="module")
def done(dispatcher, examples, tmp_path_factory):
    """Every test's job. They run in one order, so each always gets the same draws."""
    folder, jobs = tmp_path_factory.mktemp("results"), {}

    def finish(name, job):
        jobs[name] = network.outcome(job)
        assert network.verify(job, folder / name)["checked_on_chain"]

    def run(name, *flags, **conduct):
        finish(name, network.submit(*EXACT, *flags, **conduct))

    brittle = ScriptedDispatcher(folder / "brittle")
    make_brittle_llama(brittle.model)
    with simulated_devnet(brittle, examples, verifiers=3) as network:
        run("diverged")
    with simulated_devnet(dispatcher, examples, verifiers=3, rules=DEVNET_RULES) as network:
        for name, roots in (("shown", None), ("hidden", "withheld")):
            run(name, "--steps", 3, "--audit", "none", step_roots=roots, **one_bit(2))
    with simulated_devnet(dispatcher, examples, ("trainer", "other"), verifiers=3) as network:
        rate = ["--min-lr", 0.003, "--max-lr", 0.003]
        run("open", "--steps", 8, "--min-steps", 2, *rate, "--bonus", 0)
        cheat = {"other": {"training": "SwappedAdapter"}}
        only_it = cheat | {"trainer": {"no_bids": True}}
        job = network.submit(*EXACT, "--attempts", 2, homes=only_it)
        network.task_when(job, lambda task: task.commitment)
        set_conduct(network.folder, homes=cheat)
        finish("plain", job)
        run("shards", "--trainers", 2, "--rounds", 2, "--steps", 2, "--audit", "sample")
        early = ["--checkpoint", 1, "--out", folder / "early"]
        network.ask("download", jobs["shards"]["job"], *early)
        finish("unusual", unusual_job(network, folder))
        # The audit must miss the forged step, however the blocks fall.
        with patch.object(sample, "_draw_steps", lambda *_: [0, 6, 7]):
            run("forged", "--steps", 16, "--rounds", 2, **one_bit(11))
        run("unaudited", "--steps", 3, "--audit", "none", **one_bit(2))
        yield SimpleNamespace(network=network, folder=folder, jobs=jobs)


@pytest.fixture
def plain(done):
    return done.folder / "plain"


@pytest.fixture
def copy(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "copy")


def test_a_plain_job_gives_the_same_adapter_in_a_real_worker(plain, examples, monkeypatch):
    monkeypatch.setattr(blocking_client, "blocking_worker", REAL_WORKER)
    ended = call(*replaying(plain, examples, "--device", "cpu", "--json"))
    found = json.loads(ended.stdout)["replay"]

    assert (ended.returncode, found.pop("elapsed_s") > 0) == (0, True)
    assert found == {
        "same": True,
        "adapter": hash_of(plain),
        "difference": None,
        "steps": 6,
        "steps_matched": 6,
        "tasks": 1,
        "tasks_matched": 1,
        "diverged_at": None,
    }
    assert "Step 4 of 6, at " in ended.stderr


def test_an_exact_result_says_how_to_replay_it_and_speaks_of_no_tolerance(plain):
    shown = call("verify", plain, "--offline").stdout
    for text in (shown, (plain / "README.md").read_text()):
        assert "--replay DATA" in text
        assert "toleran" not in text


def test_the_same_rows_saved_another_way_replay_alike(plain, examples, tmp_path):
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, ["completion", "prompt"], delimiter=";")
        writer.writeheader()
        writer.writerows(rows_of(examples))
    ended = call(*replaying(plain, tmp_path / "rows.csv"))
    assert ended.returncode == 0
    assert "The replay gave the same adapter" in ended.stdout


@pytest.mark.parametrize(
    ("edit", "how"),
    [
        (lambda rows: rows[1:], "it gives 99 rows, and the job had 100"),
        (lambda rows: [rows[0] | {"completion": "No."}, *rows[1:]], "its 100 rows have"),
        (lambda rows: rows[::-1], "a word was changed or the order is another"),
        (
            lambda rows: [{"text": row["prompt"]} for row in rows],
            "read as text, and the job's as prompt/completion",
        ),
    ],
)
def test_other_data_is_never_blamed_on_the_trainer(edit, how, plain, examples, tmp_path):
    error = refusal(plain, write_jsonl(tmp_path / "rows.jsonl", edit(rows_of(examples))))
    assert "rows.jsonl is not the data that this job was trained on" in error
    assert how in error
    assert "tokenised differently" not in error


def test_other_rows_under_other_libraries_name_both_versions(
    plain, examples, tmp_path, monkeypatch
):
    monkeypatch.setattr(replay, "library_versions", lambda: "tokenizers 99")
    error = refusal(plain, write_jsonl(tmp_path / "rows.jsonl", rows_of(examples)[::-1]))
    assert f"used {prepare.library_versions()}, and this machine has tokenizers 99" in error


def test_the_model_is_found_by_its_hashes(plain, dispatcher, examples, tmp_path):
    other = make_tiny_llama(tmp_path / "other", seed=1)
    assert "its model.safetensors differs" in refusal(plain, examples, "--model", other)
    shutil.copy(dispatcher.model / "model.safetensors", other)
    (other / "tokenizer.json").unlink()  # The result has the one that made the rows.
    assert replayed(plain, examples, "--model", other)["same"]


@pytest.mark.parametrize("name", ["chat_template.jinja", REPLAY_FILE])
def test_a_changed_tokenizer_or_replay_file_is_named(name, copy, examples):
    (copy / name).write_bytes((copy / name).read_bytes() + b" ")
    assert f"{name} has been changed" in refusal(copy, examples)


def test_a_result_verifies_without_its_replay_file(copy, examples):
    (copy / REPLAY_FILE).unlink()
    found = call_json("verify", copy, "--offline")
    assert (found["replayable"], REPLAY_FILE in found["files"]) == (False, False)
    assert "cannot be replayed: replay.json is missing" in refusal(copy, examples)


def test_the_replays_flags_need_it(plain):
    ended = call("verify", plain, "--device", "cpu")
    assert (ended.returncode, "--device goes with --replay" in ended.stderr) == (2, True)


@pytest.mark.parametrize(("name", "tasks"), [("shards", 4), ("early", 2)])
def test_rounds_and_trainers_are_replayed_with_their_merges(name, tasks, done, examples):
    folder = done.folder / name
    found = replayed(folder, examples)
    assert (found["adapter"], found["tasks_matched"]) == (hash_of(folder), tasks)
    assert len(parse_replay_file((folder / REPLAY_FILE).read_bytes()).step_roots) == tasks


def test_a_rejected_task_is_left_out_and_its_replacement_replayed(done, examples):
    assert [task["outcome"] for task in done.jobs["plain"]["earlier_tasks"]] == ["forged"]
    found = replayed(done.folder / "plain", examples)
    assert (found["adapter"], found["tasks"]) == (hash_of(done.folder / "plain"), 1)


def test_a_replay_has_the_jobs_row_settings_date_and_start_adapter(done, tmp_path):
    folder = shutil.copytree(done.folder / "unusual", tmp_path / "copy")
    data = done.folder / "unusual.jsonl"

    day = parse_replay_file((folder / REPLAY_FILE).read_bytes()).rows.day
    assert date.fromordinal(day) == _Yesteryear.today()
    assert replayed(folder, data)["adapter"] == hash_of(folder)
    assert b"lora_A" not in (folder / REPLAY_START_FILE).read_bytes()
    (folder / REPLAY_START_FILE).unlink()
    assert f"{REPLAY_START_FILE} is missing" in refusal(folder, data)


def test_an_open_recipe_is_replayed_as_its_trainer_declared(done, examples):
    job, folder = done.jobs["open"], done.folder / "open"
    assert (job["steps_done"], job["recipe"]["learning_rate"]) == (2, 0.003)
    found = replayed(folder, examples)
    assert (found["adapter"], found["steps"], found["diverged_at"]) == (hash_of(folder), 2, None)


def test_a_job_that_diverged_is_found_to_have_stopped_rightly(done, examples):
    found = replayed(done.folder / "diverged", examples)
    assert (found["same"], found["diverged_at"]) == (True, 2)


def test_one_forged_bit_is_named_though_the_audit_missed_it(done, examples):
    job, found = done.jobs["forged"], replayed(done.folder / "forged", examples, status=3)

    assert (job["verdict"], job["complete"]) == ("accepted", True)
    assert (found["same"], found["adapter"], found["steps_matched"]) == (False, None, 10)
    assert "Step 11 is the first that differs" in found["difference"].pop("explanation")
    assert found["difference"] == {
        "kind": "step",
        "step": 11,
        "round": 2,
        "shard": 1,
        "task": job["task"],
        "trainer": job["trainer"],
    }


def outcome_of(folder, examples):
    ended = call(*replaying(folder, examples))
    assert ended.returncode == 3
    return " ".join(ended.stdout.partition("The replay differs")[2].split())


def test_with_no_audit_the_logs_summary_still_names_the_step(done, examples):
    outcome = outcome_of(done.folder / "unaudited", examples)
    assert "Step 2 is the first that differs" in outcome
    assert done.jobs["unaudited"]["trainer"] in outcome


def test_on_version_1_a_trainer_can_hide_the_step_but_not_its_name(done, examples):
    assert "Step 2 is the first that differs" in outcome_of(done.folder / "shown", examples)
    outcome = outcome_of(done.folder / "hidden", examples)
    assert "steps 1 to 3 differs from the replay's. The step cannot be named" in outcome
    assert done.jobs["hidden"]["trainer"] in outcome


def test_a_requester_cannot_sign_a_replay_file_that_frames_its_trainer(copy, examples):
    receipt, honest = read_receipt(copy), parse_replay_file((copy / REPLAY_FILE).read_bytes())
    (roots,) = honest.step_roots

    def signed_with(**changes):
        data = replace(honest, **changes).to_bytes()
        (copy / REPLAY_FILE).write_bytes(data)
        files = [x for x in receipt.files if x.name != REPLAY_FILE]
        files.append(FileHash(REPLAY_FILE, content_hash(data)))
        signed = replace(receipt, files=tuple(files)).signed(Keys(b"requester"))
        (copy / "receipt.json").write_bytes(signed.to_bytes())
        return copy

    assert receipt.course.whole.origin  # It keeps the split of a task that is not in its receipt.
    found = call_json("verify", signed_with(split_seed=bytes(32)), "--rpc", URL, status=1)
    assert "the split's seed in replay.json differs from the chain's" in found["error"]
    offline = call(*replaying(copy, examples))
    assert offline.returncode == 3
    assert "could have changed it to blame an honest trainer" in " ".join(offline.stdout.split())
    damaged = signed_with(step_roots=(replace(roots, box=roots.box[::-1]),))
    assert "in replay.json, the step roots are not" in refusal(damaged, examples)
    assert "is not a version 1 replay file" in refusal(signed_with(version=2), examples)
