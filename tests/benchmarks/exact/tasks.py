"""The models and rows that the parts share."""

import copy
import json
import random

from msgspec.structs import replace
from transformers import LlamaConfig, LlamaForCausalLM

from protocol.exact.arithmetic import FEATURE_BLOCK
from protocol.task import Precision
from tests.benchmarks.common import data_file
from tests.tiny import POSITIONS, make_llama_tokenizer, save_model, write_examples
from tests.workbench import Workbench

SMOL = "HuggingFaceTB/SmolLM2-135M"
TRAINING_ROWS, TEST_ROWS = "gsm8k_train_first3000.jsonl", "gsm8k_test.jsonl"
TINY_RECIPE = {"precision": Precision.EXACT, "rank": 8, "alpha": 16, "learning_rate": 2e-3}


def smol_task(folder, rows=TRAINING_ROWS, **settings):
    """SmolLM2 on GSM8K in exact arithmetic, with the default recipe unless `settings` differ."""
    return Workbench(folder, SMOL, data_file(rows), precision=Precision.EXACT, **settings)


def in_precision(bench, precision):
    """The same task, on the same rows, in float32 or bfloat16."""
    twin = copy.copy(bench)
    recipe = replace(bench.spec.recipe, precision=precision, arithmetic=None)
    twin.spec = replace(bench.spec, recipe=recipe)
    return twin


def make_ragged_llama(folder):
    """A random Llama whose widths end in part of a block, and whose heads share keys."""
    tokenizer = make_llama_tokenizer()
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=FEATURE_BLOCK + 16,
        intermediate_size=2 * FEATURE_BLOCK + 16,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        max_position_embeddings=POSITIONS,
        initializer_range=0.1,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    return save_model(LlamaForCausalLM, config, tokenizer, folder, seed=0)


def write_mixed_rows(path, count):
    """One row in four joins four of the tiny examples, so that it spans two blocks of tokens."""
    examples = list(map(json.loads, write_examples(path, 4 * count).read_text().splitlines()))
    chance, lines = random.Random(0), []
    for first in range(0, len(examples), 4):
        some = examples[first : first + chance.choice((1, 1, 1, 4))]
        lines.append(json.dumps({key: " ".join(each[key] for each in some) for key in some[0]}))
    path.write_text("\n".join(lines) + "\n")
    return path
