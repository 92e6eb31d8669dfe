"""The commands that start networks of their own, run as a user runs them."""

import json
import signal
import subprocess

import psutil
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from node.cli.demo import SAMPLE
from tests.chains import anvil_chain, wait_until
from tests.driver import paid
from tests.end_to_end.network import TIMEOUT_S, run, run_json, started
from tests.release.pins import changed_demo_keys
from tests.tiny import make_brittle_llama

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUICK = ["--steps", 10, "--lr", 0.01, "--seed", 0]


def all_gone(processes):
    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(alive, processes))


def test_the_demo_trains_the_real_model_into_an_adapter_that_stock_peft_loads(tmp_path):
    job = run_json("demo", "--steps", 6, "--seed", 0, "--batch", 2, "--nodes", 5, "--out", tmp_path)

    assert job["verdict"] == "accepted"
    assert [vote["judgement"] for vote in job["votes"]] == ["paid"] * 3
    assert job["example"]["before"] != job["example"]["after"]
    assert changed_demo_keys(job) == []
    assert run_json("verify", tmp_path)["checked_on_chain"] is False

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(MODEL), tmp_path)

    def loss():
        losses = []
        for row in map(json.loads, SAMPLE.read_text().splitlines()[:8]):
            question = [{"role": "user", "content": row["prompt"]}]
            prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)[
                "input_ids"
            ]
            answer = tokenizer(row["completion"] + tokenizer.eos_token)["input_ids"]
            labels = torch.tensor([[-100] * len(prompt) + answer])
            with torch.no_grad():
                losses.append(model(torch.tensor([prompt + answer]), labels=labels).loss.item())
        return sum(losses) / len(losses)

    with model.disable_adapter():
        before = loss()
    assert loss() < 0.9 * before
    assert job["loss_after"] < 0.9 * job["loss_before"]


@pytest.mark.parametrize(
    "stop", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.full)]
)
def test_an_interrupted_demo_leaves_no_process(stop, llama, examples, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    flags = ["--data", examples, "--model", llama, "--nodes", 3, "--steps", 5000]
    with started("demo", *flags, "--out", tmp_path / "out", stderr=subprocess.PIPE) as demo:
        assert any(line.startswith("Step") for line in demo.stderr)
        children = psutil.Process(demo.pid).children(recursive=True)
        demo.send_signal(stop)
        errors = demo.stderr.read()
        demo.wait()

    # The chain, three nodes and their workers. The verifier's has run the start-up test.
    assert len(children) == 7
    if stop == signal.SIGINT:
        assert (demo.returncode, "Traceback" in errors) == (130, False)
        assert all_gone(children)
        assert not list(tmp_path.glob("peertune-*"))
    wait_until(lambda: all_gone(children))


@pytest.mark.full
def test_by_hand_a_new_node_funds_itself_stakes_and_trains_and_the_devnet_resumes(
    gpt2, examples, tmp_path
):
    devnet = ["devnet", "--dir", tmp_path / "net", "--model", gpt2, "--nodes", 5, "--json"]
    home, out = tmp_path / "mine", tmp_path / "out"
    with started(*devnet, stdout=subprocess.PIPE) as first:
        where = json.loads(first.stdout.readline())
        roles = ["--trainer", "--verifier", "--price", 1, "--model", gpt2]
        with started("node", "--bootstrap", where["bootstrap"], "--home", home, *roles):
            wait_until((home / "running.json").exists, TIMEOUT_S)
            mine = run_json("status", "--home", home)
            flags = ["--model", gpt2, "--budget", 1, "--wait", "--out", out, *QUICK]
            flags += ["--allow-trainer", mine["address"]]
            job = run_json("--home", where["requester_home"], "submit", examples, *flags)
            history = run_json("ledger", "--home", home)["movements"]

    assert (job["verdict"], job["trainer"]) == ("accepted", mine["address"])
    assert mine["address"] not in [vote["verifier"] for vote in job["votes"]]
    kinds = ["stake", "stake", "entry fee", "bond", "base", "bonus", "bond"]
    assert [move["kind"] for move in history] == kinds
    PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(gpt2), out)

    with started(*devnet, stdout=subprocess.PIPE) as second:
        assert json.loads(second.stdout.readline()) == where
        assert run_json("status", job["job"], "--home", where["requester_home"]) == {
            key: value for key, value in job.items() if key != "out"
        }
        assert run_json("verify", out)["checked_on_chain"] is True


@pytest.mark.full
def test_a_demo_on_another_evm_that_diverges_is_paid_for_the_steps_that_it_did(examples, tmp_path):
    flags = ["--model", make_brittle_llama(tmp_path / "model"), "--lr", 1, "--steps", 8]
    with anvil_chain() as url:
        flags += ["--nodes", 3, "--rpc", url]
        job = run_json("demo", "--data", examples, *flags, "--out", tmp_path)
        assert run_json("verify", tmp_path, "--rpc", url)["checked_on_chain"] is True
    receipt = json.loads((tmp_path / "receipt.json").read_text())
    price_wei = receipt["tasks"][0]["state"]["price_wei"]

    assert job["verdict"] == "accepted"
    assert job["steps_done"] == 1
    assert paid(job, "trainer", "base", "bonus") == price_wei * 2 // 8
    assert "Training diverged" in run("verify", tmp_path, "--offline").stdout


@pytest.mark.full
def test_a_hub_model_with_no_pool_gets_one_on_demand(llama, examples, tmp_path):
    devnet = ["devnet", "--dir", tmp_path, "--model", llama, "--nodes", 3, "--json"]
    with started(*devnet, stdout=subprocess.PIPE) as running:
        home = json.loads(running.stdout.readline())["requester_home"]
        flags = ["--model", "distilbert/distilgpt2", "--steps", 2, "--batch", 1, "--wait", "-y"]
        assert run_json("submit", examples, "--home", home, *flags)["verdict"] == "accepted"
