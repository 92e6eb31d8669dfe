import random

import numpy as np
import pytest
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors

from node.data.tokens import Encoder
from node.data.words import word_pattern
from node.models.metadata import load_metadata
from tests.tiny import make_llama_tokenizer

_BITS = [
    *"   \n\n\t\r\x04\x1c\x85\xa0\u2028\u200b'!.<|>=019\u0663²é\u0301語🙂",
    *["the", "The", "cat", "'s", "'ll", "<|im_end|>", "<|endoftext|>", "</s>", "  ", " \n"],
    *["2024", "100", " 42", "3.5", "<<6*7=", ">>", "1st", "'90s"],
]


def smol():
    return load_metadata("HuggingFaceTB/SmolLM2-135M-Instruct").tokenizer


def each_digit():
    tokenizer = gpt2()
    backend = tokenizer.backend_tokenizer
    digits = pre_tokenizers.Digits(individual_digits=True)
    backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    return tokenizer


def gpt2():
    return load_metadata("distilbert/distilgpt2").tokenizer


@pytest.mark.parametrize(
    "make_tokenizer",
    [
        smol,
        make_llama_tokenizer,
        *(pytest.param(x, marks=pytest.mark.full) for x in (gpt2, each_digit)),
    ],
)
def test_word_by_word_gives_the_tokens_and_places_of_the_whole_text(make_tokenizer, monkeypatch):
    monkeypatch.setattr("node.data.words._MAX_REMEMBERED_CHARS", 3000)
    tokenizer, chance = make_tokenizer(), random.Random(0)
    assert word_pattern(tokenizer) is not None
    encoder = Encoder(tokenizer)
    for _ in range(4):
        texts = ["".join(chance.choices(_BITS, k=chance.randrange(30))) for _ in range(150)]
        stock = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True)
        for at, placed in enumerate(encoder._encode(texts)):
            assert placed[:, 0].tolist() == stock["input_ids"][at], texts[at]
            assert np.array_equal(placed[:, 1:].ravel(), np.ravel(stock["offset_mapping"][at]))
        assert at == len(texts) - 1


@pytest.mark.parametrize(
    ("part", "value"),
    [
        ("normalizer", normalizers.Strip()),
        ("pre_tokenizer", None),
        ("pre_tokenizer", pre_tokenizers.Metaspace()),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)),
        ("post_processor", processors.ByteLevel(trim_offsets=True)),
    ],
)
def test_other_tokenizers_are_given_whole_texts(part, value):
    tokenizer = make_llama_tokenizer()
    setattr(tokenizer.backend_tokenizer, part, value)
    assert word_pattern(tokenizer) is None


@pytest.mark.parametrize("token", [AddedToken("two words"), AddedToken("<x>", rstrip=True)])
def test_a_token_that_reaches_past_a_word_rules_out_the_shortcut(token):
    tokenizer = make_llama_tokenizer()
    tokenizer.add_tokens([token])
    assert word_pattern(tokenizer) is None
