import json

import pytest

from node.data.readers import json_stream
from node.data.readers.examples import Text
from node.data.readers.limits import MAX_ROW_CHARS
from node.data.readers.read import DataFile
from tests.node.data.reading import SAVED_AS, examples, first_error, notes, pair

ROWS = [{"prompt": 'Café "[{"?', "completion": "a\\"}, {"prompt": "b", "completion": 42}]
EXPECTED = [pair('Café "[{"?', "a\\"), pair("b", "42")]
CHAT = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
LINES = [json.dumps(row) for row in ROWS]
LAYOUTS = {
    "array": json.dumps(ROWS),
    "indented": json.dumps(ROWS, indent=2),
    "a row to a line": "[\n" + ",\n".join(LINES) + "\n]\n",
    "joined arrays": "\n".join(f"[{line}]" for line in LINES),
    "indented objects": "\n".join(json.dumps(row, indent="\t") for row in ROWS),
    "objects on one line": "".join(LINES),
    "wrapped": json.dumps({"version": 1, "tags": ["a"], "data": ROWS, "meta": {"by": "b"}}),
    "wrapped and indented": json.dumps({"data": ROWS}, indent=1),
    "wrapped, a row to a line": '{"data": [\n' + ",\n".join(LINES) + "\n]}",
    "wrapped under a shape's name": json.dumps({"conversations": ROWS}),
}


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.txt"])
@pytest.mark.parametrize("text", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_gives_the_same_rows(save, text, name):
    assert examples(save(text, name)) == EXPECTED


@pytest.mark.parametrize("encode", SAVED_AS.values(), ids=SAVED_AS)
def test_an_array_as_people_save_it_gives_the_same_rows(save, encode):
    text = "[\n" + ",\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS) + "\n]"
    assert examples(save(encode(text), "a.json")) == EXPECTED


def test_two_rows_on_one_line_of_jsonl_are_both_read(save):
    assert examples(save(f"{LINES[0]}{LINES[1]}\n{LINES[0]}")) == [*EXPECTED, EXPECTED[0]]


def test_one_conversation_is_a_row_and_not_a_wrapper(save):
    assert examples(save(json.dumps(CHAT, indent=2), "a.json")) == [pair("a", "b")]


def test_the_user_is_told_which_list_was_read(save):
    assert 'from the list "data"' in notes(save(LAYOUTS["wrapped"], "a.json"))


def test_wrapped_rows_of_no_known_shape_list_their_own_keys(save):
    path = save('{"data": [{"in": "a", "out": "b"}]}', "a.json")
    assert 'the keys "in", "out"' in first_error(path)
    assert examples(path, prompt="in", completion="out") == [pair("a", "b")]


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("wrap", [list, lambda rows: {"data": rows}])
def test_a_file_may_be_far_longer_than_a_row(save, monkeypatch, wrap, indent):
    monkeypatch.setattr(json_stream, "MAX_ROW_CHARS", 100)
    texts = ["é]" * (number % 9) + str(number) for number in range(200)]
    saved = json.dumps(wrap([{"text": text} for text in texts]), indent=indent)
    assert examples(save(saved, "a.json")) == list(map(Text, texts))
    at = saved.index('199"') + 4
    with pytest.raises(json.JSONDecodeError) as expected:
        json.loads(broken := saved[:at] + "?" + saved[at:])
    where = f" line {expected.value.lineno}: not valid JSON at column {expected.value.colno} "
    assert first_error(save(broken, "a.json")).startswith(where)


def test_a_bad_row_has_its_line_and_number_and_can_be_skipped(save):
    path = save('[\n{"text": "a"},\n\n{"text": "b", "Text": "c"}, 5,\n{"text": "d"}]', "a.json")
    assert first_error(path).startswith(' line 4 (row 2): the key "text" appears twice')
    assert [(location.line, location.row) for location, _ in DataFile(path).rows()][2:] == [
        (4, 3),
        (5, 4),
    ]
    assert examples(path)[3] == Text("d")


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ('[\n{"text": "a"},\n]', 2, "a trailing comma"),
        ('[\n{"text": "a",\n}]', 3, "a trailing comma"),
        ('[\n{"text": "a"}\n{"text": "b"}]', 3, "expected ',' or ']'"),
        ('[\n{"text": "a},\n{"text": "b"}]', 2, "a missing quote"),
        ('[\n{"text": "a"},\n// b\n{"text": "b"}]', 3, "a comment"),
        ('[\n{"text": "a"},\n{"text": "b"}', 3, "cut short"),
        ('[\n{"text": "a"},\n{"text": ', 3, "cut short"),
        ('[\n{"text": "a"},\n{"text": "b', 3, "unterminated string"),
        ('[\n{"text": "a"}]\nThe end', 3, "expected { or ["),
        ("[\n{'text': 'a'}]", 2, "Python's notation"),
        ('{\n"text": "a"\n},\n{"text": "b"}', 3, "a comma outside an array"),
        ('```json\n[\n {\n  "text": "a"\n }\n]\n```', 1, "a Markdown fence"),
        ('{"train": [{"text": "a"}],\n"test": [{"text": "b"}]}', 2, 'both "train" and "test"'),
    ],
)
def test_broken_json_refuses_the_file_with_the_line_and_the_cause(save, text, line, cause):
    message = first_error(save(text, "a.json"))
    assert message.startswith(f" line {line}: ")
    assert cause in message
    assert "--skip-bad-rows" not in message


def test_the_limit_on_a_row_and_one_more(save):
    room = MAX_ROW_CHARS - len('{"text": ""}')
    assert len(examples(save(json.dumps([{"text": "a" * room}] * 2), "a.json"))) == 2
    for rows in ([{"text": "a" * (room + 1)}], {"messages": CHAT["messages"] * 20_000}):
        assert "longer than 1,000,000" in first_error(save(json.dumps(rows), "a.json"))
