import csv
import json
import shutil
from pathlib import Path

import httpx
import pytest
import torch
from msgspec.structs import replace
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from node.net.host import open_network
from node.net.interface import RefusedError
from node.net.peer_id import peer_key_of
from node.store.home import Home
from protocol.codec import decode, encode
from protocol.hashing import content_hash
from protocol.identity import Keys
from protocol.jsonform import from_json
from protocol.messages import Item, Want
from protocol.receipt import FileHash, ReceiptV2
from protocol.rows import RowBundle
from tests.chains import wait_until
from tests.driver import call, call_json, judgements, paid
from tests.end_to_end.network import run, run_json
from tests.tiny import write_examples


@pytest.fixture(scope="module")
def job(network, tmp_path_factory):
    own_rows = write_examples(tmp_path_factory.mktemp("own") / "own.jsonl", 6, seed=1)
    job = network.outcome(network.submit("--eval-file", own_rows))
    return network.ask("download", job["job"], "--out", tmp_path_factory.mktemp("out") / "adapter")


@pytest.mark.both_chains
def test_honest_work_is_accepted_by_three_other_nodes(job):
    verifiers = {vote["verifier"] for vote in job["votes"]}
    assert job["verdict"] == "accepted"
    assert job["loss_after"] < 0.9 * job["loss_before"]
    assert len(verifiers - {job["requester"], job["trainer"]}) == 3
    assert [(vote["vote"], vote["signed"]) for vote in job["votes"]] == [("accepted", True)] * 3
    assert judgements(job) == ["paid"] * 3
    assert job["gas_used"] <= 1_200_000


@pytest.mark.both_chains
def test_the_job_costs_its_estimate_and_everyone_collects(network, job):
    assert paid(job, "trainer", "bonus") == paid(job, "trainer", "base") // 4
    assert paid(job, "requester", "refund") == job["budget_wei"] - job["cost_wei"]
    assert job["cost_wei"] == pytest.approx(job["estimate_wei"], rel=0.01)
    payees = [payment["to"] for payment in job["payments"]]
    wait_until(lambda: not any(map(network.state().owed_wei, payees)), poll_s=0.25)


def test_stock_peft_shows_the_losses_that_the_verifiers_reported(network, job):
    held_out = network.home / "jobs" / job["job"] / "held_out_rows"
    rows = decode(held_out.read_bytes(), RowBundle).proven.rows
    base = AutoModelForCausalLM.from_pretrained(network.model)
    model = PeftModel.from_pretrained(base, job["out"])

    def loss():
        total = 0
        for row in rows:
            tokens = torch.tensor([row.tokens.tolist()])
            labels = tokens.masked_fill(~torch.tensor(row.labelled.tolist()), -100)
            total += model(tokens, labels=labels).loss.item() * row.labelled.sum()
        return total / sum(row.labelled.sum() for row in rows)

    # The job is exact, so its verifiers ran the base model rounded to integers.
    assert loss() == pytest.approx(job["loss_after"], rel=5e-4)
    with model.disable_adapter():
        assert loss() == pytest.approx(job["loss_before"], rel=5e-4)


def test_progress_is_told_step_by_step(network, job):
    output = run("logs", job["job"], "--home", network.home).stdout
    assert [f"Step {step}/10" in output for step in range(1, 11)] == [True] * 10


def test_the_result_holds_the_losses_and_the_receipt_covers_every_file(job):
    folder = Path(job["out"])
    metrics = json.loads((folder / "metrics.json").read_text())
    own = metrics["eval_file"]
    assert own == job["evaluation"]
    assert own["rows"] == 6 and own["loss_after"] < 0.9 * own["loss_before"]
    assert metrics["held_out"]["loss_after"] == job["loss_after"]
    assert [each["step"] for each in metrics["training_loss"]] == list(range(1, 11))
    covered = {file["name"] for file in json.loads((folder / "receipt.json").read_text())["files"]}
    assert {path.name for path in folder.iterdir()} == covered | {"receipt.json"}
    assert covered >= {"README.md", "tokenizer.json"}


def test_merge_and_chat_need_no_node(job, tmp_path):
    run_json("merge", job["out"], "--out", tmp_path / "merged")
    found = run_json("chat", job["out"], "Where is red cat 7?", "--max-tokens", 8)

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    inputs = tokenizer(found["rendered_prompt"], add_special_tokens=False, return_tensors="pt")
    answer = merged.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(answer, skip_special_tokens=True).strip() == found["adapter"]
    assert found["adapter"] != found["base"]


@pytest.mark.both_chains
def test_verify_says_whether_it_reached_the_chain(job):
    online, offline = (call_json("verify", job["out"], *flags) for flags in ([], ["--offline"]))
    assert (online["checked_on_chain"], offline["checked_on_chain"]) == (True, False)
    assert online["payments"] == job["payments"]
    assert online["catch_chance"] == pytest.approx({"1%": 2 / 9, "10%": 2 / 9, "50%": 5 / 6})
    text = " ".join(call("verify", job["out"]).stdout.split())
    assert "3 of 10 steps were recomputed" in text
    assert "Poison" in text


@pytest.mark.parametrize(
    "name", ["adapter_model.safetensors", "adapter_config.json", "receipt.json"]
)
def test_verify_fails_on_any_changed_file(name, job, tmp_path):
    copy = shutil.copytree(job["out"], tmp_path / "adapter")
    data = bytearray((copy / name).read_bytes())
    data[len(data) // 2] ^= 1
    (copy / name).write_bytes(data)

    assert "does not verify" in call_json("verify", copy, status=1)["error"]


def rewritten_by_its_requester(network, job, tmp_path, rewrite):
    copy = shutil.copytree(job["out"], tmp_path / "adapter")
    receipt = rewrite(from_json(json.loads((copy / "receipt.json").read_text()), ReceiptV2), copy)
    (copy / "receipt.json").write_bytes(receipt.signed(Keys(Home(network.home).seed())).to_bytes())
    return copy


@pytest.mark.both_chains
def test_the_chain_exposes_a_rewritten_history(network, job, tmp_path):
    def rewrite(receipt, _):
        (part,) = receipt.tasks
        state = replace(part.state, posted_block=part.state.posted_block + 1)
        return replace(receipt, tasks=(replace(part, state=state),))

    copy = rewritten_by_its_requester(network, job, tmp_path, rewrite)
    assert call("verify", copy, "--offline").returncode == 0
    assert "the chain's record" in call_json("verify", copy, status=1)["error"]


def test_a_requester_cannot_sign_for_another_config(network, job, tmp_path):
    def rewrite(receipt, folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_alpha": 9999}))
        config = FileHash(path.name, content_hash(path.read_bytes()))
        return replace(receipt, files=(receipt.files[0], config, *receipt.files[2:]))

    copy = rewritten_by_its_requester(network, job, tmp_path, rewrite)
    assert "does not describe the training" in call_json("verify", copy, status=1)["error"]


@pytest.mark.both_chains
def test_unsigned_votes_are_believed_only_from_the_chain(network, job, tmp_path):
    def rewrite(receipt, _):
        (part,) = receipt.tasks
        return replace(receipt, tasks=(replace(part, reports=part.reports[:1]),))

    copy = rewritten_by_its_requester(network, job, tmp_path, rewrite)
    assert "too few of its votes" in call_json("verify", copy, "--offline", status=1)["error"]
    assert call("verify", copy).returncode == 0


@pytest.mark.both_chains
def test_the_ledger_needs_nothing_but_the_chain(network, job, tmp_path):
    export = tmp_path / "ledger.csv"
    flags = [
        "--join",
        network.folder / "network.toml",
        "--home",
        tmp_path / "none",
        "--csv",
        export,
    ]
    (task,) = [task for task in call_json("ledger", *flags)["tasks"] if task["task"] == job["task"]]
    rows = [
        row for row in csv.DictReader(export.read_text().splitlines()) if row["task"] == job["task"]
    ]

    assert task["payments"] == job["payments"]
    assert len(rows) == len(job["payments"]) + len(job["deposits"])
    assert sum(int(row["amount_wei"]) for row in rows) == 0
    assert {move["account"] for move in network.ask("ledger")["movements"]} == {job["requester"]}


async def test_a_stranger_is_served_nothing(network, job, tmp_path):
    trainer = call_json("status", "--home", network.folder / "trainer")["multiaddrs"]
    want = encode(Want(bytes.fromhex(job["task"][2:]), Item.ADAPTER))
    async with open_network(bytes(32), []) as stranger:
        await stranger.join(trainer)
        with pytest.raises(RefusedError, match="not entitled"):
            await stranger.fetch(peer_key_of(trainer[0]), want, tmp_path / "got", max_bytes=2**24)


def test_the_api_needs_the_homes_token(network):
    url = network.ask("status")["api_url"] + "/api/v1/jobs"
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        assert httpx.get(url, headers=headers, trust_env=False).status_code == 401


def test_an_earlier_result_is_not_overwritten(network, job):
    error = network.ask("download", job["job"], "--out", job["out"], status=1)["error"]
    assert "already holds" in error
