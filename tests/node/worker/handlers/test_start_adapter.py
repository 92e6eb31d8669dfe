"""`--from`: a job starts from what PEFT itself would compute with the adapter."""

import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from node.jobs.folder import JobFolder
from node.results.metrics import json_file
from protocol.adapter_config import adapter_config
from protocol.errors import UserError
from protocol.hashing import content_hash
from protocol.receipt import ADAPTER_FILE, CONFIG_FILE
from tests.node.results.samples import Requesting, stock_adapter

TOKENS = torch.arange(5, 25)[None]


@pytest.fixture(scope="module")
def node(tmp_path_factory, llama):
    return Requesting(tmp_path_factory.mktemp("home"), llama)


@pytest.fixture
def plain(tmp_path, llama):
    return stock_adapter(tmp_path / "given", llama)


def logits(model, adapter=None):
    base = AutoModelForCausalLM.from_pretrained(model)
    with torch.no_grad():
        return (PeftModel.from_pretrained(base, adapter) if adapter else base)(TOKENS).logits


def start_of(node, job, folder):
    start = JobFolder(node.home, job.id).start.read_bytes()
    assert content_hash(start) == job.spec.start_adapter
    folder.mkdir()
    (folder / ADAPTER_FILE).write_bytes(start)
    (folder / CONFIG_FILE).write_bytes(
        json_file(adapter_config(job.spec, "", job.quote.transposed))
    )
    return folder


def edit_tensors(folder, change):
    tensors = {name: value.clone() for name, value in load_file(folder / ADAPTER_FILE).items()}
    save_file(change(tensors), folder / ADAPTER_FILE)


def edit_config(folder, **changes):
    config = json.loads((folder / CONFIG_FILE).read_text())
    (folder / CONFIG_FILE).write_text(json.dumps(config | changes))


@pytest.mark.parametrize(
    ("model", "settings", "rank"),
    [
        ("llama", {}, 4),
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.1}, 4),
        ("llama", {"rank_pattern": {"v_proj": 7}, "alpha_pattern": {r"1\.self_attn.q_proj": 3}}, 7),
        ("llama", {"layers_to_transform": [1], "target_modules": ["up_proj", "k_proj"]}, 4),
        ("llama", {"target_modules": r".*0\.mlp\.(gate|down)_proj"}, 4),
        ("gpt2", {"target_modules": ["attn.c_proj"], "fan_in_fan_out": True}, 4),
    ],
)
def test_the_start_computes_what_the_adapter_did(
    model, settings, rank, request, examples, tmp_path
):
    base = request.getfixturevalue(model)
    given, node = stock_adapter(tmp_path / "given", base, **settings), Requesting(tmp_path, base)
    job = node.quote(examples, start_adapter=str(given))
    expected = logits(base, given)

    assert job.spec.recipe.rank == rank
    assert (expected - logits(base)).abs().max() > 0.1
    assert (logits(base, start_of(node, job, tmp_path / "start")) - expected).abs().max() < 1e-5


def test_half_precision_is_widened_and_the_base_may_go_unnamed(node, plain, examples, tmp_path):
    edit_tensors(plain, lambda tensors: {name: x.bfloat16() for name, x in tensors.items()})
    job = node.quote(examples, start_adapter=str(plain), model="")
    start = load_file(start_of(node, job, tmp_path / "start") / ADAPTER_FILE)
    assert all(start[name].equal(x.float()) for name, x in load_file(plain / ADAPTER_FILE).items())


def test_a_jobs_own_result_is_taken_bit_for_bit(node, examples):
    _, result = node.collect(node.quote(examples, rank=3, alpha=5.0))
    job = node.quote(examples, start_adapter=str(result))
    assert job.spec.start_adapter == content_hash((result / ADAPTER_FILE).read_bytes())
    assert (job.spec.recipe.rank, job.spec.recipe.alpha) == (3, 5)


def _first_changed(change):
    return lambda tensors: tensors | {min(tensors): change(tensors[min(tensors)])}


def _renamed(old, new):
    return lambda tensors: {name.replace(old, new): x for name, x in tensors.items()}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"use_dora": True}, '"use_dora".*peertune merge'),
        ({"modules_to_save": ["lm_head"]}, '"modules_to_save"'),
        ({"init_lora_weights": "pissa_niter_4"}, '"init_lora_weights"'),
        ({"loftq_config": {"loftq_bits": 4}}, '"loftq_config"'),
        ({"bias": "all"}, '"bias"'),
        ({"lora_alpha": "many"}, "no usable alpha"),
        ({"lora_alpha": 0}, "no usable alpha"),
        ({"lora_alpha": 1e9}, "out of range"),
        ({"alpha_pattern": {"(": 1}}, "no usable alpha"),
        ({"peft_type": "IA3"}, "does not describe a LoRA"),
        (_first_changed(lambda a: a / 0), "not finite"),
        (_first_changed(lambda a: a[:, 1:].contiguous()), "another model"),
        (_first_changed(lambda a: a[1:]), "no matching A and B"),
        (_first_changed(lambda a: a.int()), "no matching A and B"),
        (_renamed("layers.1", "layers.9"), "another model"),
        (_renamed("q_proj", "query"), "not a layer that a job can train"),
        (_renamed("lora_A.weight", "lora_embedding_A"), "no LoRA factor|no matching"),
        (lambda _: {}, "no tensors"),
    ],
)
def test_what_is_not_plain_lora_is_refused_by_name(damage, message, node, plain, examples):
    edit_tensors(plain, damage) if callable(damage) else edit_config(plain, **damage)
    kept = set(node.home.path.glob("jobs/*"))
    with pytest.raises(UserError, match=message):
        node.quote(examples, start_adapter=str(plain))
    assert set(node.home.path.glob("jobs/*")) == kept


def test_a_cut_file_and_a_rank_of_ones_own_are_refused(node, plain, examples):
    with pytest.raises(UserError, match="sets the rank"):
        node.quote(examples, start_adapter=str(plain), rank=8)
    (plain / ADAPTER_FILE).write_bytes((plain / ADAPTER_FILE).read_bytes()[:-9])
    with pytest.raises(UserError, match="not a safetensors file"):
        node.quote(examples, start_adapter=str(plain))


def test_the_adapters_own_chat_template_is_kept(node, plain, llama, examples):
    tokenizer = AutoTokenizer.from_pretrained(llama)
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ bos_token }}", "Ahoy! ")
    tokenizer.save_pretrained(plain)
    job = node.quote(examples, start_adapter=str(plain))

    assert job.quote.prompting.before.startswith("Ahoy! ")
    assert job.spec.data.tokens > node.quote(examples).spec.data.tokens
    assert any("flatter" in note for note in job.quote.notes)
