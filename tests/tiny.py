"""Tiny random models and a small data set, made on the spot so that tests need no network."""

import json
import random
from pathlib import Path

POSITIONS = 256
CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}"
    "<|{{ message.role }}|>\n{{ message.content }}{{ eos_token }}\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)

_COLOURS = ("red", "blue", "green", "black", "white", "brown", "grey", "pink")
_ANIMALS = ("cat", "dog", "fox", "owl", "hen", "bee", "cow", "ant")
# LoRA leaves the output layer frozen. At the usual 0.02, its logits could hardly move.
_INITIALIZER_RANGE = 0.1


def make_tiny_llama(folder, seed=0):
    """A Llama whose tokenizer adds a BOS and has a chat template."""
    from transformers import LlamaConfig, LlamaForCausalLM

    tokenizer = make_llama_tokenizer()
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=POSITIONS,
        initializer_range=_INITIALIZER_RANGE,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    return save_model(LlamaForCausalLM, config, tokenizer, Path(folder), seed)


def make_tiny_gpt2(folder, seed=0):
    """A GPT-2 with its default dropout, tied embeddings and no chat template."""
    from transformers import GPT2Config, GPT2LMHeadModel

    tokenizer = make_gpt2_tokenizer()
    config = GPT2Config(
        vocab_size=len(tokenizer),
        n_embd=32,
        n_layer=2,
        n_head=4,
        n_positions=POSITIONS,
        initializer_range=_INITIALIZER_RANGE,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    return save_model(GPT2LMHeadModel, config, tokenizer, Path(folder), seed)


def make_brittle_llama(folder):
    """Sound until one large step writes to a channel that only its output layer reads, loudly."""
    from safetensors.torch import load_file, save_file

    path = make_tiny_llama(folder) / "model.safetensors"
    weights = {name: value.clone() for name, value in load_file(path).items()}
    weights["model.embed_tokens.weight"][:, 0] = 0
    for name, value in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            value[0] = 0
    weights["lm_head.weight"][:, 0] *= 10_000
    save_file(weights, path, metadata={"format": "pt"})
    return path.parent


def make_llama_tokenizer():
    from tokenizers.processors import TemplateProcessing
    from transformers import PreTrainedTokenizerFast

    backend = _byte_level_backend(["<s>", "</s>", "<|system|>", "<|user|>", "<|assistant|>"])
    backend.post_processor = TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE,
        model_max_length=POSITIONS,
    )


def make_gpt2_tokenizer():
    from transformers import PreTrainedTokenizerFast

    end = "<|endoftext|>"
    return PreTrainedTokenizerFast(
        tokenizer_object=_byte_level_backend([end]),
        bos_token=end,
        eos_token=end,
        model_max_length=POSITIONS,
    )


def write_examples(path, count, seed=0):
    """Write `count` prompt/completion rows. Prompts are distinct; answers share one pattern."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in _examples(count, seed)))
    return path


def _examples(count, seed):
    chance = random.Random(seed)
    for number in chance.sample(range(max(1000, count)), count):
        colour, animal = chance.choice(_COLOURS), chance.choice(_ANIMALS)
        yield {
            "prompt": f"Where is {colour} {animal} {number}?",
            "completion": f"The {animal} is at home, safe and sound.",
        }


def _byte_level_backend(special_tokens):
    """Every byte, plus merges for the examples' words, so that rows are short."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = []
    spaced = (*_COLOURS, *_ANIMALS, "is", "at", "home", "safe", "and", "sound", "The")
    for word in ("Where", "The", *("Ġ" + word for word in spaced)):
        for end in range(2, len(word) + 1):
            if word[:end] not in pieces:
                pieces.append(word[:end])
                merges.append((word[: end - 1], word[end - 1]))
    # Merges with a space go first, or "The" would form before a leading space could join it.
    merges.sort(key=lambda pair: not pair[0].startswith("Ġ"))
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special_tokens)
    return backend


def save_model(model_class, config, tokenizer, folder, seed):
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = model_class(config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
