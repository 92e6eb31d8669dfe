import json

import pytest

from node.data.readers.examples import BadRow, Columns, Conversation, Message, Text, ToolCall
from node.data.readers.jsonl import parse_record
from node.data.readers.schemas import ShapeReader, is_header
from protocol.errors import UserError

USER = {"role": "user", "content": "a"}
ANSWER = {"role": "assistant", "content": "b"}
PAIR = (Message("user", "a"), Message("assistant", "b", labelled=True))
ARGUMENTS = {"cityName": "007", "maxDays": 3, " Near ": [1.5, True, None, {"ID": 2**70}]}
FUNCTION = {"name": "getWeather", "parameters": {"properties": {"maxDays": {"maxItems": 3}}}}
CALL = {"name": "getWeather", "arguments": ARGUMENTS}


def read(row, **columns):
    reader = ShapeReader(Columns(**columns))
    return reader.example(parse_record(json.dumps(row))), reader


def exact(value):
    """3, 3.0, "3" and True differ here, as does the order of keys."""
    return json.dumps(value)


@pytest.mark.parametrize(
    ("row", "shape"),
    [
        ({"prompt": "a", "completion": "b"}, "prompt/completion"),
        ({"prompt": "a", "completion": [ANSWER]}, "prompt/completion"),
        ({"prompt": "a", "completion": [USER, ANSWER]}, "prompt/completion"),
        ({"prompt": [USER], "completion": [ANSWER]}, "prompt/completion messages"),
        ({"prompt": [USER], "completion": "b"}, "prompt/completion messages"),
        (
            {"prompt": json.dumps([USER]), "completion": json.dumps([ANSWER])},
            "prompt/completion messages",
        ),
        ({"question": "a", "answer": "b"}, "question/answer"),
        ({"messages": [USER, ANSWER]}, "messages"),
        ({"messages": json.dumps([USER, ANSWER]), "tools": "", "images": "[]"}, "messages"),
        ({"messages": [USER | {"tool_calls": None, "weight": None}, ANSWER]}, "messages"),
        ({"instruction": "a", "output": "b"}, "Alpaca"),
        ({"instruction": "a", "input": None, "output": "b", "text": "### a b"}, "Alpaca"),
        ({"instruction": "", "input": "a", "output": "b"}, "Alpaca"),
        ({"instruction": "a", "context": " ", "response": "b"}, "Dolly"),
        (
            {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
            "ShareGPT",
        ),
        ({"conversations": [USER, ANSWER]}, "ShareGPT"),
        ({"mr": "a", "ref": "b"}, "prompt/completion"),
    ],
)
def test_every_shape_gives_the_same_conversation(row, shape):
    example, reader = read(row)
    assert (example, reader.shape) == (Conversation(PAIR), shape)
    assert is_header([f" {key.upper()}" for key in row], Columns())


def test_the_user_is_told_what_was_guessed_or_left_out():
    assert '"mr" was taken as the prompt' in read({"mr": "a", "ref": "b"})[1].notes[0]
    assert read({"id": 1, "messages": [USER, ANSWER | {"reasoning": "hm"}]})[1].notes == [
        'Not trained on: the keys "id".',
        'Not trained on: the messages\' keys "reasoning".',
    ]


@pytest.mark.parametrize(("context", "answer"), [("input", "output"), ("context", "response")])
def test_an_instruction_keeps_its_context_system_text_and_history(context, answer):
    row = {"instruction": "i", context: "c", answer: "o", "system": "s", "history": [["a", "b"]]}
    example, reader = read(row)
    last = Message("user", "i\n\nc"), Message("assistant", "o", labelled=True)
    assert example.messages == (Message("system", "s"), *PAIR, *last)
    assert reader.notes == []


def test_answers_inside_a_prompt_are_only_context():
    example, _ = read({"prompt": [USER, ANSWER, USER], "completion": [ANSWER]})
    assert [message.labelled for message in example.messages] == [False, False, False, True]


def test_an_answer_that_looks_like_messages_stays_text():
    example, _ = read({"prompt": "a", "completion": json.dumps([ANSWER])})
    assert example.messages[1].content == json.dumps([ANSWER])


@pytest.mark.parametrize(("weight", "labelled"), [(0, False), (False, False), (1.0, True)])
def test_a_weight_of_zero_makes_an_answer_context(weight, labelled):
    example, _ = read({"messages": [USER, ANSWER | {"weight": weight}, USER, ANSWER]})
    assert example.messages[1].labelled == labelled


@pytest.mark.parametrize("key", ["train", "training"])
def test_a_turn_that_is_not_to_be_trained_on_is_context(key):
    example, reader = read({"messages": [USER, ANSWER | {key: False}, USER, ANSWER | {key: True}]})
    assert [message.labelled for message in example.messages] == [False, False, False, True]
    assert reader.notes == []


SYSTEM = {"role": "system", "content": "s"}
LATER = {"role": "user", "content": "and then?"}


@pytest.mark.parametrize(
    ("prompt", "whole"),
    [
        ("a", [SYSTEM, USER, ANSWER]),
        ("a ", [USER, ANSWER]),
        ("and then?", [USER, ANSWER, LATER, ANSWER]),
        ([USER, ANSWER, LATER], [USER, ANSWER, LATER, ANSWER]),
    ],
)
def test_an_answer_that_holds_its_prompt_does_not_double_it(prompt, whole):
    example, _ = read({"prompt": prompt, "chosen": whole}, completion="chosen")
    assert [message.content for message in example.messages] == [turn["content"] for turn in whole]
    assert [message for message in example.messages if message.labelled] == [example.messages[-1]]


def test_an_answer_to_another_prompt_is_refused():
    with pytest.raises(BadRow, match="does not hold the prompt"):
        read({"prompt": "c", "completion": [USER, ANSWER]})
    assert read({"prompt": [SYSTEM], "completion": [USER, ANSWER]})[0].messages[1:] == PAIR


@pytest.mark.parametrize(
    ("turns", "labels"), [([ANSWER, USER, ANSWER], [False, False, True]), ([ANSWER], [True])]
)
def test_a_greeting_is_context_wherever_the_system_text_stands(turns, labels):
    example, _ = read({"messages": [SYSTEM, *turns]})
    assert example == read({"system": "s", "messages": turns})[0]
    assert [message.labelled for message in example.messages[1:]] == labels


def test_a_question_keeps_its_context():
    example, reader = read({"question": "a", "context": "c", "answer": "b", "label": 0})
    assert example.messages[0].content == "a\n\nc"
    assert reader.notes == ['Not trained on: the keys "label".']
    example, _ = read({"question": "a", "context": ["c", "d"], "answer": "b"})
    assert example.messages[0].content == "a\n\nc\n\nd"
    with pytest.raises(BadRow, match='"context"') as caught:
        read({"question": "a", "context": {"title": "c"}, "answer": "b"})
    assert "--prompt-column question" in caught.value.fix


def test_text_parts_are_joined():
    parts = [{"type": "text", "text": "It "}, {"type": "text", "text": "is", "image_url": None}]
    example, _ = read({"messages": [USER, ANSWER | {"content": parts}]})
    assert example.messages[1].content == "It is"


@pytest.mark.parametrize(
    "turn",
    [
        {"role": "assistant", "content": None, "tool_calls": [{"function": CALL}]},
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "assistant", "tool_calls": [CALL | {"arguments": json.dumps(ARGUMENTS)}]},
        {"role": "assistant", "content": "", "function_call": CALL},
        {"from": "function_call", "value": json.dumps(CALL)},
    ],
)
@pytest.mark.parametrize("in_cells", [False, True])
def test_calls_keep_their_numbers_and_the_case_of_their_keys(turn, in_cells):
    row = {"messages": [USER, turn], "tools": [{"type": "function", "function": FUNCTION}]}
    example, _ = read({key: json.dumps(value) for key, value in row.items()} if in_cells else row)
    call = ToolCall("getWeather", ARGUMENTS)
    assert example.messages[1] == Message("assistant", "", labelled=True, calls=(call,))
    assert exact(example.messages[1].calls[0].arguments) == exact(ARGUMENTS)
    assert exact(example.tools) == exact([FUNCTION])


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("", ""),
        ({"Temp": 21}, '{"Temp": 21}'),
        ([1], "[1]"),
        ([{"type": "text", "text": "a"}], "a"),
    ],
)
def test_a_tools_result_may_be_any_json(content, text):
    result = {"role": "tool", "content": content, "tool_call_id": "c1"}
    example, _ = read({"messages": [USER, result, ANSWER]})
    assert example.messages[1] == Message("tool", text, call_id="c1")


def calling(arguments):
    return {"messages": [USER, ANSWER | {"tool_calls": [CALL | {"arguments": arguments}]}]}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (calling('{"a": '), 'message 2: call 1: "arguments" is not valid JSON'),
        (calling("[1]"), "is a list, expected an object"),
        (calling('{"a": 1e999}'), "too large"),
        (calling({"a": float("nan")}), "NaN"),
        (calling({"\ud83d": 1}), "half of a Unicode character"),
        (calling('{"a": ' + "[" * 100), "nested more than"),
        ({"messages": [USER | {"tool_calls": [CALL]}, ANSWER]}, "only the assistant"),
        ({"messages": [USER, ANSWER], "tools": [{}]}, 'tool 1: "name" is missing'),
        ({"messages": [USER, {"role": "tool", "content": None}, ANSWER]}, '"content" is null'),
        ({"messages": str([USER, ANSWER])}, "Python's notation"),
        ({"prompt": str([USER]), "completion": str([ANSWER])}, "Python's notation"),
        ({"messages": [USER, ANSWER | {"content": [{"type": "refusal"}]}]}, '"refusal"'),
        ({"messages": [USER, ANSWER | {"weight": 0}]}, "no assistant answer"),
        ({"messages": []}, "no assistant answer"),
        ({"prompt": [], "completion": "b"}, '"prompt" is empty'),
        ({"prompt": [USER, ANSWER], "completion": [USER]}, "no assistant answer"),
        ({"instruction": "a", "input": ["c"], "output": "b"}, '"input" is a list'),
        ({"instruction": " ", "output": "b"}, '"instruction" is empty'),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "pairs"),
        ({"system": "s", "messages": [USER | {"role": "system"}, USER, ANSWER]}, "system text"),
        ({"src": "a", "dst": "b"}, '"src", "dst", which make no known shape'),
    ],
)
def test_a_bad_row_names_its_cause(row, cause):
    with pytest.raises(BadRow, match=cause) as caught:
        read(row)
    assert caught.value.can_skip


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "preference"),
        ({"messages": [USER, ANSWER], "rejected": [USER, ANSWER]}, "preference"),
        (
            {"input": {}, "preferred_output": [ANSWER], "non_preferred_output": [ANSWER]},
            "preference",
        ),
        ({"prompt": "a", "completion": "b", "label": False}, "preference"),
        ({"prompt": "a", "completion": "b", "label": "FALSE"}, "preference"),
        ({"prompt": "a", "completion": "b", "label": 0}, "preference"),
        ({"text": "a", "image": "a.png"}, "image"),
        ({"messages": [USER | {"images": ["a.png"]}, ANSWER]}, "image"),
        ({"messages": [USER | {"content": [{"type": "image"}]}, ANSWER]}, "image"),
        ({"messages": [USER | {"content": [{"image_url": {"url": "a"}}]}, ANSWER]}, "image"),
        ({"messages": [USER | {"content": [{"type": "input_audio"}]}, ANSWER]}, "audio"),
    ],
)
def test_preference_and_image_data_are_refused_by_name(row, kind):
    with pytest.raises(BadRow, match=f"marks {kind} data") as caught:
        read(row)
    assert not caught.value.can_skip


def test_named_columns_win_over_any_shape():
    row = {"text": "t", "Ask": "a", "chosen": "b", "rejected": "c", "system": "s"}
    example, reader = read(row, prompt=" ASK", completion="chosen")
    assert (example, reader.shape) == (Conversation(PAIR), "prompt/completion")
    assert reader.notes == ['Not trained on: the keys "rejected", "system", "text".']
    assert read(row, text="ask")[0] == Text("a")
    assert read({"prompt": "a", "reply": "b"}, completion="reply")[0] == Conversation(PAIR)
    assert is_header(["ask"], Columns(text="Ask"))
    assert not is_header(["text"], Columns(text="Ask"))
    assert not is_header(["prompt"], Columns())
    with pytest.raises(BadRow, match=r'"body" is missing \(found "text", "ask"'):
        read(row, text="body")


@pytest.mark.parametrize("columns", [Columns("a", "b", "c"), Columns("a", "A")])
def test_columns_that_clash_are_refused(columns):
    with pytest.raises(UserError, match="--text-column"):
        ShapeReader(columns)


@pytest.mark.parametrize("key", ["\ud800", "\0"])
def test_a_damaged_key_of_a_tool_is_a_bad_row(key):
    with pytest.raises(BadRow, match='"tools" holds'):
        read({"messages": [USER, ANSWER], "tools": [FUNCTION | {key: "a"}]})
