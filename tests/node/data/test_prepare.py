import json
from datetime import date
from importlib.resources import files
from itertools import groupby

import numpy as np
import pytest
from transformers import AutoTokenizer

from node.data.prepare import EMPTY_TEXT, NO_ROOM_FOR_ANSWER, prepare
from node.models.resolve import resolve_model
from protocol.errors import UserError
from tests.tiny import CHAT_TEMPLATE, make_gpt2_tokenizer, make_llama_tokenizer, write_examples

END = "<|endoftext|>"
PAIR = {"prompt": "Where is it?", "completion": "At home."}


def chat(*contents):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": c} for i, c in enumerate(contents)]}


@pytest.fixture
def llama():
    return make_llama_tokenizer()


@pytest.fixture
def gpt2():
    return make_gpt2_tokenizer()


@pytest.fixture(scope="module")
def instruct():
    folder = resolve_model("HuggingFaceTB/SmolLM2-135M-Instruct").folder
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def run(tmp_path):
    def run(tokenizer, *rows, max_length=128, **options):
        path = tmp_path / "train.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        prepared = prepare(path, tokenizer, max_length=max_length, **options)
        for row in prepared.rows:
            assert (row.tokens.dtype, row.labelled.dtype) == (np.uint32, np.bool_)
            assert len(row.tokens) == len(row.labelled) <= max_length
            assert row.labelled[-1] and not row.labelled[0]
        return prepared

    return run


def shown(tokenizer, prepared):
    """Each row as text, with its labelled stretches in «»."""
    texts = []
    for row in prepared.rows:
        text = ""
        for labelled, pairs in groupby(zip(row.labelled, row.tokens, strict=True), lambda p: p[0]):
            piece = tokenizer.decode([int(token) for _, token in pairs])
            text += f"«{piece}»" if labelled else piece
        texts.append(text)
    return texts


@pytest.mark.parametrize(
    ("row", "shape"),
    [
        (PAIR, "prompt/completion"),
        ({"question": "Where is it?", "answer": "At home."}, "question/answer"),
        (chat("Where is it?", "At home."), "messages"),
    ],
)
def test_answers_go_through_the_chat_template_with_one_bos(run, llama, row, shape):
    prepared = run(llama, row)
    assert shown(llama, prepared) == [
        "<s><|user|>\nWhere is it?</s>\n<|assistant|>\n«At home.</s>»"
    ]
    assert (prepared.shape, prepared.dropped, prepared.truncated) == (shape, {}, 0)
    assert prepared.notes == []


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (PAIR, f"Where is it?« At home.{END}»"),
        ({"prompt": "It is", "completion": " here"}, f"It is« here{END}»"),
        ({"prompt": "Name:\n", "completion": "cat"}, f"Name:\n«cat{END}»"),
        ({"question": "Where?", "answer": "Here."}, f"Question: Where?\nAnswer:« Here.{END}»"),
        (
            chat("a", "b", "c", "d"),
            f"User: a\nAssistant:« b{END}»\nUser: c\nAssistant:« d{END}»",
        ),
    ],
)
def test_a_model_with_no_template_gets_the_plain_format(run, gpt2, row, expected):
    prepared = run(gpt2, row)
    assert shown(gpt2, prepared) == [expected]
    assert "no chat template" in prepared.notes[0]


def test_rows_that_hold_the_template_get_neither_it_nor_its_tokens_twice(run, llama):
    turns = chat("a", "b")["messages"]
    text = llama.apply_chat_template(turns, tokenize=False)
    assert shown(llama, run(llama, {"text": text})) == [f"<s>«{text[3:].rstrip()}»"]

    prompt = llama.apply_chat_template(turns[:1], tokenize=False, add_generation_prompt=True)
    with pytest.raises(UserError, match=r"line 1: .* would be applied twice"):
        run(llama, {"prompt": prompt, "completion": "b"})


def test_too_many_rows_are_refused_before_or_while_they_are_tokenised(run, gpt2, monkeypatch):
    monkeypatch.setattr("node.data.readers.limits.MAX_ROWS", 3)
    with pytest.raises(UserError, match="more than 3 rows"):
        run(gpt2, {"text": "x y z " * 20}, max_length=8)
    with pytest.raises(UserError, match="more than 3 rows"):
        run(gpt2, {"text": None}, PAIR, PAIR, PAIR)  # Reading it would stop at its first row.


def test_the_first_answer_token_is_labelled_when_it_merges_with_the_prompt(run, gpt2):
    prepared = run(gpt2, {"prompt": "It is the ", "completion": "cat"})
    assert gpt2.tokenize("the cat")[-1] == "Ġcat"
    assert shown(gpt2, prepared) == [f"It is the« cat{END}»"]


def test_the_end_token_is_labelled_when_it_is_also_the_padding(run, gpt2, instruct):
    gpt2.pad_token = gpt2.eos_token
    for tokenizer in (gpt2, instruct):
        assert tokenizer.pad_token_id == tokenizer.eos_token_id
        for row in run(tokenizer, PAIR).rows + run(tokenizer, {"text": "a b"}).rows:
            assert row.tokens[-1] == tokenizer.eos_token_id


def test_start_and_end_tokens_typed_into_the_file_are_not_doubled(run, llama):
    texts = run(llama, {"text": "cat"}, {"text": "<s>cat</s>"})
    assert shown(llama, texts) == ["<s>«cat</s>»"] * 2
    assert '"<s>", which the model reads as a special token' in texts.notes[0]
    assert shown(llama, run(llama, chat("a", "b</s>")))[0].endswith("«b</s>»")
    llama.chat_template = None
    rows = [{"prompt": "a", "completion": "b"}, {"prompt": "<s>a", "completion": "b</s>\n"}]
    assert shown(llama, run(llama, *rows)) == ["<s>a« b</s>»"] * 2


def test_masks_are_right_on_a_real_template_with_no_generation_tags(run, instruct):
    assert "endgeneration" not in instruct.chat_template
    row = chat("Say assistant", "assistant", "Again 🙂", "🙂 user")
    prepared = run(instruct, row)
    assert shown(instruct, prepared)[0].endswith(
        "<|im_end|>\n<|im_start|>user\nSay assistant<|im_end|>\n"
        "<|im_start|>assistant\n«assistant<|im_end|>»\n<|im_start|>user\nAgain 🙂<|im_end|>\n"
        "<|im_start|>assistant\n«🙂 user<|im_end|>»"
    )
    stock = instruct.apply_chat_template(row["messages"])["input_ids"]
    assert prepared.rows[0].tokens.tolist() == stock[:-1]


def test_only_answers_to_learn_from_are_labelled(run, gpt2):
    messages = [
        {"role": "assistant", "content": "hello"},
        {"role": "system", "content": "s"},
        *chat("a")["messages"],
        {"role": "assistant", "content": "wrong", "weight": 0},
        *chat("b", "right", "unanswered")["messages"],
    ]
    prepared = run(gpt2, {"messages": messages})
    assert shown(gpt2, prepared) == [
        f"Assistant: hello{END}\nSystem: s\nUser: a\nAssistant: wrong{END}\n"
        f"User: b\nAssistant:« right{END}»"
    ]
    assert "after the last answer" in prepared.notes[1]


def test_a_template_that_rewrites_earlier_turns_gives_a_row_for_each_answer(run, llama):
    llama.chat_template = CHAT_TEMPLATE.replace(
        "message.content", "message.content if loop.last else message.content.split('|')[-1]"
    )
    prepared = run(llama, chat("a", "hm|b", "c", "so|d"))
    assert shown(llama, prepared) == [
        "<s><|user|>\na</s>\n<|assistant|>\n«hm|b</s>»",
        "<s><|user|>\na</s>\n<|assistant|>\nb</s>\n<|user|>\nc</s>\n<|assistant|>\n«so|d</s>»",
    ]
    assert prepared.rows[0].prompt_key == prepared.rows[1].prompt_key
    assert "rewrites earlier turns" in prepared.notes[0]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("message.content", "message.content.split('|')[-1]"),
        ("<|assistant|>\n{% endif", "<|assistant|>\n<think>{% endif"),
    ],
)
def test_a_template_that_rewrites_the_answer_or_its_prompt_is_refused(run, llama, old, new):
    llama.chat_template = CHAT_TEMPLATE.replace(old, new)
    with pytest.raises(UserError, match=r"line 1\b.*chat template rewrites message 2"):
        run(llama, chat("a", "hm|b"))


def test_a_template_that_leaves_out_the_system_message_is_refused(run, llama):
    llama.chat_template = CHAT_TEMPLATE.replace("messages", "messages if message.role != 'system'")
    messages = [{"role": "system", "content": "Be brief."}, *chat("a", "b")["messages"]]
    with pytest.raises(UserError, match="leaves out the system message"):
        run(llama, {"messages": messages})


def test_a_template_that_closes_the_whole_conversation_keeps_one_row(run, llama):
    llama.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content | trim }}<|system|>\n{% endfor %}"
        "{{ 'assistant: ' if add_generation_prompt else eos_token }}"
    )
    assert shown(llama, run(llama, chat("a", " b\n", "c", "d"))) == [
        "user: a<|system|>\nassistant:« b<|system|>»\n"
        "user: c<|system|>\nassistant:« d<|system|>\n</s>»"
    ]


def test_a_template_with_no_end_token_gets_one(run, gpt2):
    gpt2.chat_template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}"
    )
    assert shown(gpt2, run(gpt2, chat("a", "b"))) == [f"user:a\nassistant:«b\n{END}»"]


def test_a_templates_own_objection_names_the_line(run, llama):
    objection = "{{ raise_exception('Too long') if messages | length > 2 }}"
    llama.chat_template = objection + CHAT_TEMPLATE
    with pytest.raises(UserError, match=r"line 2: .*'Too long'"):
        run(llama, chat("a", "b"), chat("a", "b", "c", "d"))


@pytest.mark.parametrize("template", ["{% broken", "nothing"])
def test_a_useless_template_is_refused_but_text_still_works(run, llama, template):
    llama.chat_template = template
    with pytest.raises(UserError, match="Choose another model"):
        run(llama, PAIR, skip_bad_rows=True)
    assert shown(llama, run(llama, {"text": "cat"})) == ["<s>«cat</s>»"]


def test_a_tokenizer_with_no_end_token_is_refused(run, gpt2):
    gpt2.eos_token = None
    with pytest.raises(UserError, match="no end token"):
        run(gpt2, PAIR)


def test_the_prompt_can_be_trained_on(run, gpt2):
    assert shown(gpt2, run(gpt2, PAIR, train_on_prompt=True)) == [f"Where« is it? At home.{END}»"]


def test_truncation_keeps_what_has_labels_and_counts_the_rest(run, gpt2):
    rows = [{"prompt": " cat" * count, "completion": "dog fox"} for count in (1, 2, 3, 4)]
    prepared = run(gpt2, *rows, max_length=4)
    assert shown(gpt2, prepared) == [
        f" cat« dog fox{END}»",
        " cat cat« dog fox»",
        " cat cat cat« dog»",
    ]
    assert (prepared.truncated, prepared.dropped) == (2, {NO_ROOM_FOR_ANSWER: 1})
    with pytest.raises(UserError, match="Raise --max-length"):
        run(gpt2, rows[-1], max_length=4)


def test_null_content_is_never_trained_on(run, llama):
    rows = [chat("a", "b"), chat("c", None), chat(None, "d")]
    with pytest.raises(UserError, match='line 2: message 2: "content" is null'):
        run(llama, *rows)
    prepared = run(llama, *rows, skip_bad_rows=True)
    assert shown(llama, prepared) == ["<s><|user|>\na</s>\n<|assistant|>\n«b</s>»"]
    assert prepared.dropped == {"null value": 2}
    with pytest.raises(UserError, match="no row can be used"):
        run(llama, *rows[1:], skip_bad_rows=True)


def test_empty_texts_are_dropped_and_counted(run, gpt2):
    prepared = run(gpt2, {"text": ""}, {"text": " \n"}, {"text": END}, {"text": "a"})
    assert shown(gpt2, prepared) == [f"a«{END}»"]
    assert prepared.dropped == {EMPTY_TEXT: 3}


@pytest.mark.parametrize("max_length", [2, 7, 64])
@pytest.mark.parametrize("make_tokenizer", [make_llama_tokenizer, make_gpt2_tokenizer])
def test_long_text_is_cut_so_that_each_token_is_predicted_once(run, make_tokenizer, max_length):
    tokenizer = make_tokenizer()
    text = " ".join(map(str, range(100)))
    prepared = run(tokenizer, {"text": text}, max_length=max_length)
    whole = [*tokenizer(text, verbose=False)["input_ids"], tokenizer.eos_token_id]
    assert [token for row in prepared.rows for token in row.tokens[row.labelled]] == whole[1:]
    assert prepared.rows[0].tokens[0] == whole[0]
    assert min(len(row.tokens) for row in prepared.rows) > max_length // 2
    assert prepared.truncated == 0


def test_plain_text_becomes_rows(tmp_path, llama):
    path = tmp_path / "notes.txt"
    path.write_text("Cats\n\nThe cat is at home.\n\nThe dog is at home too.\n")
    prepared = prepare(path, llama, max_length=64)
    assert prepared.shape == "plain text"
    assert shown(llama, prepared) == [
        "<s>«Cats\nThe cat is at home.</s>»",
        "<s>«The dog is at home too.</s>»",
    ]


def test_the_user_is_told_of_characters_that_they_cannot_see(run, gpt2):
    assert run(gpt2, {"text": "a\xa0b\xa0\x1b[32mc"}).notes == [
        "The text holds non-breaking spaces, which were kept (places: 2).",
        "The text holds terminal colour codes, which were kept (places: 1).",
    ]


def test_rows_share_a_key_when_they_share_a_prompt(run, llama):
    system = {"role": "system", "content": "s"}
    with_system = {"messages": [system, *chat("a b", "x")["messages"]]}
    rows = run(llama, chat("a b", "x"), chat(" A  b", "y", "c", "z"), with_system, chat("c", "x"))
    keys = [row.prompt_key for row in rows.rows]
    assert keys[0] == keys[1] == keys[2] != keys[3]
    keys = [row.prompt_key for row in run(llama, *({"text": text} for text in "aab")).rows]
    assert keys[0] == keys[1] != keys[2]


def test_batching_changes_nothing(tmp_path, llama, monkeypatch):
    path = write_examples(tmp_path / "train.jsonl", 50)
    at_once = shown(llama, prepare(path, llama, max_length=64))
    monkeypatch.setattr("node.data.prepare._BATCH_CHARS", 300)
    assert shown(llama, prepare(path, llama, max_length=64)) == at_once
    assert len(set(at_once)) == 50


def test_the_demos_sample_is_clean(instruct):
    prepared = prepare(files("node.data") / "sample.jsonl", instruct, max_length=80)
    assert len({row.prompt_key for row in prepared.rows}) == len(prepared.rows) == 200
    assert (prepared.dropped, prepared.truncated, prepared.notes) == ({}, 0, [])


TOOL_TEMPLATE = (
    "{% if tools %}<|system|>{{ tools | map(attribute='function') | list | tojson }}</s>{% endif %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}</s>{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
)
CALL = {"id": "c1", "function": {"name": "find", "arguments": '{"petId": 7, "Tag": "007"}'}}
TOOL_USE = {
    "tools": [{"type": "function", "function": {"name": "find"}}],
    "messages": [
        {"role": "user", "content": "Where?"},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "home"},
        {"role": "assistant", "content": "At home."},
    ],
}
PLAIN_TOOLS = '<tools>\n{"name": "find"}\n</tools>\n\nWhere?'
PLAIN_CALL = '<tool_call>{"name": "find", "arguments": {"petId": 7, "Tag": "007"}}</tool_call>'


@pytest.mark.parametrize(
    "template",
    [TOOL_TEMPLATE, TOOL_TEMPLATE.replace("arguments | tojson", "arguments")],
    ids=["arguments as an object", "arguments as text"],
)
def test_a_call_with_null_content_is_labelled_and_never_says_none(run, llama, template):
    llama.chat_template = template
    prepared = run(llama, TOOL_USE)
    assert shown(llama, prepared) == [
        '<|system|>[{"name": "find"}]</s><|user|>Where?</s>'
        '<|assistant|>«find{"petId": 7, "Tag": "007"}</s>»<|tool|>home</s>'
        "<|assistant|>«At home.</s>»"
    ]
    assert prepared.notes == []


def test_a_call_may_close_with_a_stop_token_of_its_own(run, llama):
    closing = "{% endfor %}{{ '<s>' if m.tool_calls else '</s>' }}"
    llama.chat_template = TOOL_TEMPLATE.replace("{% endfor %}</s>", closing)
    assert '«find{"petId": 7, "Tag": "007"}<s>»<|tool|>' in shown(llama, run(llama, TOOL_USE))[0]


def test_a_template_that_cannot_show_tools_gets_them_in_the_plain_form(run, instruct):
    prepared = run(instruct, TOOL_USE, max_length=256)
    assert shown(instruct, prepared)[0].endswith(
        f"user\n{PLAIN_TOOLS}<|im_end|>\n<|im_start|>assistant\n«{PLAIN_CALL}<|im_end|>»\n"
        "<|im_start|>user\n<tool_response>home</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n«At home.<|im_end|>»"
    )
    assert "cannot show tool use" in prepared.notes[0]


@pytest.mark.parametrize(
    ("old", "new"),
    [("if tools", "if false"), ("in messages", "in messages if m.role != 'tool'")],
)
def test_a_template_that_shows_only_part_of_tool_use_is_not_trusted_with_it(run, llama, old, new):
    llama.chat_template = TOOL_TEMPLATE.replace(old, new)
    assert f"«{PLAIN_CALL}</s>»" in shown(llama, run(llama, TOOL_USE, max_length=256))[0]


def test_a_template_that_drops_a_second_call_is_refused(run, llama):
    llama.chat_template = TOOL_TEMPLATE.replace("m.tool_calls", "(m.tool_calls or [])[:1]")
    answer = {"role": "assistant", "tool_calls": [CALL, CALL]}
    with pytest.raises(UserError, match="rewrites message 2"):
        run(llama, {"messages": [*chat("a")["messages"], answer]})


def test_a_model_with_no_template_gets_tools_in_the_plain_form(run, gpt2):
    prepared = run(gpt2, TOOL_USE, max_length=256)
    assert shown(gpt2, prepared) == [
        f"User: {PLAIN_TOOLS}\nAssistant:« {PLAIN_CALL}{END}»\n"
        f"User: <tool_response>home</tool_response>\nAssistant:« At home.{END}»"
    ]
    assert "<tool_call>" in prepared.notes[1]


@pytest.mark.parametrize("extra", [{"label": False}, {"rejected": "c"}, {"image": "a.png"}])
def test_skipping_bad_rows_does_not_skip_preference_or_image_data(run, gpt2, extra):
    with pytest.raises(UserError, match=r"line 2: .* (preference|image) data") as caught:
        run(gpt2, PAIR, PAIR | extra, skip_bad_rows=True)
    assert "--skip-bad-rows" not in str(caught.value)


def test_a_row_without_tools_gives_the_template_none(run, llama):
    llama.chat_template = "{{ tools is none }}" + CHAT_TEMPLATE
    assert shown(llama, run(llama, PAIR))[0].startswith("True<s>")


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("messages.clear()", "unsafe"),
        ("messages.__class__.__mro__", "unsafe"),
        ("range(100001) | length", "Range too big"),
    ],
)
def test_a_template_runs_in_a_sandbox(run, llama, code, cause):
    llama.chat_template = "{{ " + code + " }}" + CHAT_TEMPLATE
    with pytest.raises(UserError, match=cause):
        run(llama, PAIR)


@pytest.mark.parametrize("call", ['strftime_now("%d %b %Y")', "strftime_now( '%d %b %Y' )"])
def test_a_template_that_asks_for_the_date_is_told_the_given_one(call, llama, run):
    llama.chat_template = f"{{% if strftime_now is defined %}}{{{{ {call} }}}}{{% endif %}}"
    llama.chat_template += CHAT_TEMPLATE
    (row,) = run(llama, PAIR, today=date(2020, 2, 29)).rows
    assert llama.decode(row.tokens).startswith("29 Feb 2020<s>")
