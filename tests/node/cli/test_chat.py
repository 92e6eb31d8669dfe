import json
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from node.cli.chat import chat
from node.data.prepare import prepare
from node.worker import blocking_client
from node.worker.handlers.prompts import PromptBuilder, save_tokenizer
from node.worker.messages import OpenChat, Prompting, PromptStyle, Reply, SampleAnswers
from protocol.errors import LocalError, UserError
from tests.node.results.samples import Requesting, in_process
from tests.node.worker.test_client import WORKER
from tests.tiny import CHAT_TEMPLATE, make_gpt2_tokenizer, make_llama_tokenizer

ASKED, SAID = "Where is red cat 7?", "The cat is at home"
ROLES = ("system", "user", "assistant", "user", "assistant")
TALK = ("Be safe.", "Hello", "The owl", ASKED, SAID)
MESSAGES = [{"role": role, "content": text} for role, text in zip(ROLES, TALK, strict=True)]
TOKENIZERS = {"llama": make_llama_tokenizer, "gpt2": make_gpt2_tokenizer}


@pytest.mark.parametrize("model", [*TOKENIZERS, "llama without its template"])
@pytest.mark.parametrize(
    ("row", "system", "turns"),
    [
        ({"prompt": ASKED, "completion": SAID}, None, [ASKED]),
        ({"prompt": ASKED + " ", "completion": SAID}, None, [ASKED + " "]),
        ({"question": ASKED, "answer": SAID, "system": "Be safe."}, "Be safe.", [ASKED]),
        ({"instruction": ASKED, "output": SAID}, None, [ASKED]),
        ({"prompt": MESSAGES[3:4], "completion": MESSAGES[4:]}, None, [ASKED]),
        ({"messages": MESSAGES}, TALK[0], TALK[1:4]),
        ({"text": f"{ASKED} {SAID}"}, None, [ASKED]),
    ],
)
def test_a_prompt_is_the_start_of_its_training_row(model, row, system, turns, tmp_path):
    tokenizer = TOKENIZERS[model.split()[0]]()
    if "without" in model:
        tokenizer.chat_template = None
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    prepared = prepare(tmp_path / "rows.jsonl", tokenizer, max_length=256)
    tokens = prepared.rows[0].tokens.tolist()

    prompt = PromptBuilder(tokenizer, prepared.shape).tokens(system, turns)
    assert tokens[: len(prompt)] == prompt
    rest = tokenizer.decode(tokens[len(prompt) :]).removesuffix(tokenizer.eos_token).strip()
    assert rest == SAID


def test_an_answer_stops_at_the_templates_own_end():
    tokenizer = make_llama_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE.replace("{{ eos_token }}", "<|system|>")
    stops = PromptBuilder(tokenizer, "messages").describe().stop_tokens
    assert tokenizer.convert_ids_to_tokens(stops) == ["</s>", "<|system|>"]


def test_a_tokenizer_with_several_templates_is_saved_flat(tmp_path):
    tokenizer = make_llama_tokenizer()
    tokenizer.chat_template = {"default": CHAT_TEMPLATE, "tool_use": "tools"}
    save_tokenizer(tokenizer, tmp_path)
    assert all(path.is_file() for path in tmp_path.iterdir())
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == tokenizer.chat_template


def test_plain_text_takes_no_system_message():
    with pytest.raises(UserError, match="takes no --system"):
        PromptBuilder(make_llama_tokenizer(), "text").tokens("Be safe.", [ASKED])


@pytest.fixture(scope="module")
def result(llama, examples, tmp_path_factory):
    node = Requesting(tmp_path_factory.mktemp("home"), llama)
    return node.collect(node.quote(examples))[1]


def run(*arguments, typed=None):
    return CliRunner().invoke(chat, list(map(str, arguments)), typed, catch_exceptions=False)


def test_the_answers_are_those_of_stock_peft_and_of_the_base(result, llama, monkeypatch):
    monkeypatch.setattr(blocking_client, "blocking_worker", in_process)
    found = json.loads(run(result, ASKED, "--max-tokens", 8, "--json").stdout)

    tokenizer, base = (
        AutoTokenizer.from_pretrained(llama),
        AutoModelForCausalLM.from_pretrained(llama),
    )
    inputs = tokenizer.apply_chat_template(
        MESSAGES[3:4], add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )

    @torch.no_grad()
    def answer(model):
        tokens = model.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
        return tokenizer.decode(tokens, skip_special_tokens=True).strip()

    assert found["rendered_prompt"] == f"<s><|user|>\n{ASKED}</s>\n<|assistant|>\n"
    assert found["base"] == answer(base) != found["adapter"]
    assert found["adapter"] == answer(PeftModel.from_pretrained(base, result))
    assert found["cut_short"] == ["base", "adapter"]


def test_sampling_follows_the_seed(result, monkeypatch):
    monkeypatch.setattr(blocking_client, "blocking_worker", in_process)
    flags = ("--max-tokens", 6, "--temperature", 1, "--seed")
    first, again, other = (run(result, ASKED, *flags, seed).stdout for seed in (1, 1, 2))
    assert first == again != other


def test_a_prompt_that_is_too_long_does_not_end_the_session(result, monkeypatch):
    monkeypatch.setattr(blocking_client, "blocking_worker", in_process)
    finished = run(result, "--max-tokens", 2, typed=f"{'x y ' * 200}\n{ASKED}\n")
    assert "leaves no room for an answer in this model's 256" in finished.stderr
    assert finished.stdout.count("\nadapter  ") == 1


@pytest.fixture
def scripted(monkeypatch):
    script = SimpleNamespace(takes_turns=True, says=None, asked=[])

    def answer(order, _kind):
        if isinstance(order, OpenChat):
            return Prompting(PromptStyle.PLAIN, "", "", script.takes_turns, (0,))
        script.asked.append(order.turns)
        return Reply("", script.says or ("tuned" if order.with_adapter else "raw"), True)

    @contextmanager
    def worker(_device):
        yield SimpleNamespace(run=answer)

    monkeypatch.setattr(blocking_client, "blocking_worker", worker)
    return script


def test_each_side_remembers_its_own_answers_until_a_reset(result, scripted):
    run(result, typed="a\n\nb\n/reset\nc\n")
    assert scripted.asked[2:] == [("a", "raw", "b"), ("a", "tuned", "b"), ("c",), ("c",)]
    scripted.takes_turns, scripted.asked = False, []
    run(result, typed="a\nb\n")
    assert scripted.asked == [("a",), ("a",), ("b",), ("b",)]


def test_a_models_output_stays_text(result, scripted):
    scripted.says = "\x1b]0;title\x07\r\u202e\x9b2J\nadapter  forged"
    lines = CliRunner().invoke(chat, [str(result), "a"], color=True).stdout.split("\n")
    assert lines[0] == "base     \ufffd]0;title\ufffd\ufffd\ufffd\ufffd2J"
    assert lines[1] == "         adapter  forged\x1b[0m"
    assert json.loads(run(result, "a", "--json").stdout)["adapter"] == scripted.says


def test_unusable_prompts_are_refused_before_anything_loads(result, scripted):
    for prompt, message in ((" ", "is empty"), ("caf\udce9", "not UTF-8")):
        with pytest.raises(UserError, match=message):
            run(result, prompt)
    assert "--json needs a PROMPT" in run(result, "--json").stderr
    assert not scripted.asked


def test_a_blocking_worker_answers_and_its_death_is_explained(tmp_path, monkeypatch):
    (tmp_path / "stand_in.py").write_text(WORKER.replace("report(StepDone", "str(StepDone"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with blocking_client.blocking_worker("cpu", "stand_in") as worker:
        with pytest.raises(UserError, match="your fault"):
            worker.run(SampleAnswers("refuse", "", ""), SampleAnswers)
        assert worker.run(SampleAnswers("ab", "", ""), SampleAnswers).after == "0.5"
        with pytest.raises(LocalError, match="was killed, perhaps for lack of memory"):
            worker.run(SampleAnswers("die", "", ""), SampleAnswers)
