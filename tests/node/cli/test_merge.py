import json
import shutil

import pytest
import torch
from click.testing import CliRunner
from msgspec.structs import replace
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from node.cli.merge import atomic_folder, merge
from node.models.resolve import LocalModel, resolve_model
from node.results import adapter_folder
from node.worker import blocking_client
from node.worker.handlers import merge as merge_handler
from protocol.errors import LocalError, PeerError, UserError
from tests.node.results.samples import Requesting, in_process, stock_adapter
from tests.tiny import make_tiny_gpt2

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENS = torch.tensor([[5, 200, 17, 17, 3, 250, 90, 41]])


@pytest.fixture(autouse=True)
def _worker_in_process(monkeypatch):
    monkeypatch.setattr(blocking_client, "blocking_worker", in_process)
    monkeypatch.setattr(
        merge_handler.gc, "collect", lambda: 0
    )  # It would walk all of pytest's heap.


@pytest.fixture(scope="module")
def tied_llama(llama, tmp_path_factory):
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("tied") / "model")
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.config.tie_word_embeddings = True
    model.lm_head.weight = model.model.embed_tokens.weight
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def result(gpt2, examples, tmp_path_factory):
    node = Requesting(tmp_path_factory.mktemp("home"), gpt2)
    return node.collect(node.quote(examples))[1]


@pytest.fixture
def copy(result, tmp_path):
    return shutil.copytree(result, tmp_path / "adapter")


@pytest.fixture
def stock(copy):
    (copy / "receipt.json").unlink()
    return copy


def run(folder, out, *flags):
    arguments = [*map(str, (folder, "--out", out, *flags)), "--json"]
    return json.loads(CliRunner().invoke(merge, arguments, catch_exceptions=False).stdout)


def refused(folder, message, *flags, fault=UserError):
    before = sorted(folder.parent.iterdir())
    with pytest.raises(fault, match=message):
        run(folder, folder.parent / "new" / "merged", *flags)
    assert sorted(folder.parent.iterdir()) == before


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@torch.no_grad()
def reloaded_like_the_adapter(out, adapter, model):
    base = AutoModelForCausalLM.from_pretrained(model)
    unadapted = base(TOKENS).logits
    expected = PeftModel.from_pretrained(base, adapter)(TOKENS).logits
    merged, loading = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    assert (expected - unadapted).abs().max() > 0.05
    torch.testing.assert_close(merged(TOKENS).logits, expected, atol=2e-5, rtol=0)
    return merged


def test_a_jobs_adapter_merges_into_conv1d_layers(result, gpt2, tmp_path):
    out = tmp_path / "new" / "merged"
    summary = run(result, out)
    merged = reloaded_like_the_adapter(out, result, gpt2)
    assert merged.lm_head.weight is merged.transformer.wte.weight
    assert summary["parameters"] == merged.num_parameters()
    assert summary["files"] == sorted(path.name for path in out.iterdir())
    assert not {"adapter_config.json", "receipt.json"} & set(summary["files"])
    assert "{prompt}" in (out / "README.md").read_text()
    ours, theirs = (AutoTokenizer.from_pretrained(folder) for folder in (out, gpt2))
    assert (ours("The cat"), ours.eos_token) == (theirs("The cat"), theirs.eos_token)


@pytest.mark.parametrize(
    ("model", "settings", "untied"),
    [
        ("llama", {"target_modules": ["q_proj", "lm_head"]}, False),
        ("tied_llama", {"target_modules": "all-linear", "use_dora": True}, False),
        ("tied_llama", {"target_modules": ["lm_head"]}, True),
        ("tied_llama", {"target_modules": ["embed_tokens", "lm_head"]}, True),
        ("tied_llama", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, True),
        ("tied_llama", {"target_modules": ["q_proj"], "trainable_token_indices": [5, 17]}, False),
        ("tied_llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, False),
        ("gpt2", {"target_modules": ["c_attn", "lm_head"]}, True),
        ("gpt2", {"target_modules": ["wte"]}, True),
    ],
)
def test_a_stock_adapter_merges_to_the_same_logits(model, settings, untied, request, tmp_path):
    base = request.getfixturevalue(model)
    adapter = stock_adapter(tmp_path / "adapter", base, **settings)
    assert run(adapter, tmp_path / "merged")["untied_embeddings"] == untied
    merged = reloaded_like_the_adapter(tmp_path / "merged", adapter, base)
    assert merged.config.tie_word_embeddings == (model != "llama" and not untied)


def test_a_merged_model_stops_where_the_template_ends_an_answer(llama, tmp_path):
    adapter = stock_adapter(tmp_path / "adapter", llama, target_modules=["q_proj"])
    (adapter / "metrics.json").write_text('{"shape": "messages"}')
    tokenizer = AutoTokenizer.from_pretrained(llama)
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ eos_token }}", "<|system|>")
    tokenizer.save_pretrained(adapter)
    run(adapter, tmp_path / "merged")
    generation = AutoModelForCausalLM.from_pretrained(tmp_path / "merged").generation_config
    assert generation.eos_token_id == tokenizer.convert_tokens_to_ids(["</s>", "<|system|>"])


def test_a_narrower_type_reports_what_it_costs(result, tmp_path):
    assert 1e-4 < run(result, tmp_path / "half", "--dtype", "bfloat16")["max_logit_error"] < 0.2
    tensors = load_file(tmp_path / "half" / "model.safetensors").values()
    assert {value.dtype for value in tensors} == {torch.bfloat16}


def test_a_merge_that_changes_the_logits_is_not_kept(copy, monkeypatch):
    monkeypatch.setattr("peft.tuners.lora.layer.Linear.merge", lambda *_, **__: None)
    refused(copy, "cannot be merged: the merged model's logits")


def test_a_full_disk_leaves_nothing(copy, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(merge_handler, "_write_weights", fail)
    refused(copy, "No space left", fault=LocalError)


def test_nothing_is_overwritten(result, tmp_path):
    (tmp_path / "mine").write_text("mine")
    for out in (tmp_path, tmp_path / "mine", result):
        with pytest.raises(UserError, match="never overwritten"):
            run(result, out)
    with pytest.raises(UserError, match="Cannot write"), atomic_folder(tmp_path / "late") as draft:
        (draft / "ours").write_text("ours")
        (tmp_path / "late").mkdir()
        (tmp_path / "late" / "theirs").write_text("theirs")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["late", "mine", "theirs"]


def test_an_empty_folder_is_filled_unless_ctrl_c_comes_first(tmp_path):
    (out := tmp_path / "out").mkdir()
    with pytest.raises(KeyboardInterrupt), atomic_folder(out) as draft:
        (draft / "half").write_text("half")
        raise KeyboardInterrupt
    with atomic_folder(out) as draft:
        (draft / "whole").write_text("whole")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["out", "whole"]


def test_a_receipt_admits_only_the_pinned_base(tmp_path, gpt2, examples):
    node = Requesting(tmp_path / "home", shutil.copytree(gpt2, tmp_path / "model"))
    _, folder = node.collect(node.quote(examples))
    make_tiny_gpt2(node.model, seed=1)
    refused(folder, r"its model\.safetensors differs")
    refused(folder, r"its model\.safetensors differs", "--model", node.model)
    shutil.rmtree(node.model)
    refused(folder, "not here. Give its folder as --model")
    run(folder, tmp_path / "merged", "--model", gpt2)
    reloaded_like_the_adapter(tmp_path / "merged", folder, gpt2)


def test_a_hub_base_is_fetched_by_its_pin(gpt2, monkeypatch):
    pin = replace(resolve_model(str(gpt2)).pin, hub_name="org/model", revision="a" * 40)
    monkeypatch.setattr(adapter_folder, "fetch_pinned", lambda asked: LocalModel(asked, gpt2))
    config = {"base_model_name_or_path": "org/other"}
    assert adapter_folder._pinned_base(pin, config, None) == LocalModel(pin, gpt2)

    def gone(_pin):
        raise PeerError("org/model: the Hub has no such model.")

    monkeypatch.setattr(adapter_folder, "fetch_pinned", gone)
    with pytest.raises(UserError, match="give its folder as --model"):
        adapter_folder._pinned_base(pin, config, None)


def test_only_the_card_may_differ_from_the_receipt(copy):
    (copy / "README.md").write_text("My own words.")
    assert adapter_folder.open_adapter(copy, None)[0].shape == "prompt/completion"
    edit_config(copy, lora_alpha=1)
    refused(copy, r"adapter_config\.json has been changed")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "PROMPT_TUNING"}, "does not describe a LoRA adapter"),
        ({"megatron_config": {"a": 1}}, "would import"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"r": 3}, "does not fit.*size mismatch"),
        ({"target_modules": ["q_proj"]}, "does not fit"),
        ({"target_modules": ["c_attn"]}, "there is no place for"),
        ({"target_modules": ["c_attn", "c_fc", "c_proj", "lm_head"]}, "it lacks .*lm_head"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(changes, message, stock):
    edit_config(stock, **changes)
    refused(stock, message)


def test_damaged_and_pickled_weights_are_refused(stock):
    path = stock / "adapter_model.safetensors"
    weights = {name: value * torch.nan for name, value in load_file(path).items()}
    save_file(weights, path)
    refused(stock, "not finite")
    path.write_bytes(path.read_bytes()[:100])
    refused(stock, "is damaged")
    path.rename(stock / "adapter_model.bin")
    refused(stock, "other weight formats are never loaded")
    refused(stock / "nothing", "does not exist")
