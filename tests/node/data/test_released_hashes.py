"""Files as people save them give the content hashes that release 122ce77 gave."""

import json

import pytest

from node.data.prepare import prepare
from node.data.stats import DatasetStats
from node.models.metadata import load_metadata

_FILLER = [f"The cat number {number} sat on the mat." for number in range(2000)]
_PAIRS = [
    {"prompt": "Un café?", "completion": "It\u2019s “5 €”."},
    {"prompt": 1.5, "completion": "b"},
]
_CALL = {"id": "c1", "function": {"name": "find", "arguments": {"petId": 7}}}
_CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Où? 語 🙂\u200b"},
    {"role": "assistant", "content": " <<6*7=42>>\n\n  e\u0301 👨\u200d👩\u200d👧"},
    {"role": "user", "content": "Find it<|im_end|>"},
    {"role": "assistant", "content": None, "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "home"},
    {"role": "assistant", "content": "At home."},
]
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-32")
_UNMARKED = (*_UNICODE, "utf-16-le", "utf-16-be")
_WESTERN = (*_UNMARKED, "cp1252")


def _json(value, **options):
    return json.dumps(value, ensure_ascii=False, **options)


FILES = {
    "short.csv": ("prompt,completion\nCafé?,Sí\n", _WESTERN),
    "short.jsonl": ("\n".join(map(_json, _PAIRS)), _WESTERN),
    "wrapped.json": (_json({"version": 1, "data": _PAIRS}, indent=1), _WESTERN),
    "late-accent.txt": ("\n".join([*_FILLER, "It ends in a café."]), _WESTERN),
    "padded.csv": ('Rows\n\nprompt; completion\n"a; ""é""" ; "b\r\n c" \nd; 007\n', _WESTERN),
    "unquoted.tsv": ('prompt\tcompletion\n"Hi"\t"Hi" back\n"Open\t5" nails\n', _WESTERN),
    "one-column.csv": ('text\nWell, yes; no\n"Two\nlines"\n', _WESTERN),
    "chat.jsonl": (_json({"messages": _CHAT}), _UNICODE),
    "colours.txt": ("\x1b[32mok\x1b[0m The build has passed.\n" * 2, _UNICODE),
    "russian.jsonl": ('{"prompt": "Который час?", "completion": "Уже полдень."}\n', _UNMARKED),
}
RELEASED = {
    "short.csv": "f02884b135c6d7daade767fddc66c8d9879258d573108a69632affc83d360d3b",
    "short.jsonl": "aaa1816d57b260089397a19b563267b917b78478c2f45cb984b4c2f62ea8b8d9",
    "wrapped.json": "aaa1816d57b260089397a19b563267b917b78478c2f45cb984b4c2f62ea8b8d9",
    "late-accent.txt": "784b36ace525030de29371e4bd81c5b4d9ec342fcd94c1dc415cb5cbc24c03ec",
    "padded.csv": "b1c1c08b4da418b9b1402e2706250fafcf51bcbff6022f29c552fe4592aaf3b6",
    "unquoted.tsv": "a40c410ca5b59dfd456fff44d677ab9c29114e8fb3a4828a0a0323bc0aefc12d",
    "one-column.csv": "d29c4de6004640b97ad542a1703978ce16b2817a7c349b6a4dd4810d4ed2fada",
    "chat.jsonl": "dd2733ded3887e0669df46743e47ed658701edf023588e1cb2d1ea3515379848",
    "colours.txt": "4e4d1e06a6338bf94561a9c1d0b9f6558e05dcc4945557bd4db3633c271b6d8d",
    "russian.jsonl": "2466543515e60b05887773b393d0858766221f5c458b037985e18b8ac8d85e7b",
}


@pytest.fixture(scope="module")
def tokenizer():
    return load_metadata("HuggingFaceTB/SmolLM2-135M-Instruct").tokenizer


@pytest.mark.parametrize(
    ("name", "encoding"), [(name, each) for name, (_, saved) in FILES.items() for each in saved]
)
def test_a_file_gives_its_released_hash(save, tokenizer, name, encoding):
    stats = DatasetStats()
    path = save(FILES[name][0].encode(encoding), name)
    for row in prepare(path, tokenizer, max_length=256).rows:
        stats.add(row)
    assert stats.content_hash == RELEASED[name]
