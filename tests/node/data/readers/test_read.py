import gzip
import json
import os
import random
import sys

import pytest

from node.data.readers import limits
from node.data.readers.examples import BadRow, Columns, Text
from node.data.readers.limits import MAX_DEPTH, MAX_ROW_CHARS
from node.data.readers.read import DataFile, check_readable
from node.data.readers.schemas import MAX_MESSAGES
from tests.node.data.reading import SAVED_AS, examples, first_error, pair, refusal

CLEAN = (
    '{"prompt": "Café?", "completion": "It\u2019s “open”."}\n{"prompt": "b", "completion": "c"}\n'
)
PROSE = "The café is open today.\nIt\u2019s “busy”, so book ahead.\n"
USER = {"role": "user", "content": "a"}
ANSWER = {"role": "assistant", "content": "b"}


@pytest.mark.parametrize("encode", SAVED_AS.values(), ids=SAVED_AS)
def test_a_file_as_people_save_it_gives_the_same_rows(save, encode):
    assert examples(save(encode(CLEAN))) == [pair("Café?", "It\u2019s “open”."), pair("b", "c")]
    assert examples(save(encode(PROSE), "a.txt")) == [Text(line) for line in PROSE.splitlines()]


def test_keys_and_roles_may_have_any_case_and_spaces(save):
    assert examples(save('{" Prompt": "a", "COMPLETION ": "b"}')) == [pair("a", "b")]
    messages = [{"Role": " User", "Content": "a"}, {"ROLE": "Assistant", "content": "b"}]
    assert examples(save(json.dumps({"Messages": messages}))) == [pair("a", "b")]


@pytest.mark.parametrize("number", ["42", "1.50", "-0", "1e3", "9" * 5000], ids=lambda n: n[:5])
def test_a_number_is_the_text_that_was_written(save, number):
    assert examples(save(f'{{"question": "a", "answer": {number}}}')) == [pair("a", number)]


def test_a_unicode_line_separator_does_not_end_a_row(save):
    assert examples(save('{"text": "a\u2028b\x85c"}')) == [Text("a\u2028b\x85c")]


def test_the_user_is_told_of_unused_keys(save):
    file = DataFile(save('{"question": "a", "answer": "b", "source": "c", "text": "d"}'))
    assert [row for _, row in file.rows()] == [pair("a", "b")]
    assert file.shape == "question/answer"
    assert file.notes == ['Not trained on: the keys "source", "text".']


def test_a_bad_row_names_the_file_the_line_the_cause_and_the_fix(save):
    assert refusal(save('\n\n{"prompt": "a", "completion": ["b"]}')) == (
        ' line 3: "completion" is a list, expected text. Fix the row or pass --skip-bad-rows.'
    )


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a", "completion": None}, '"completion" is null'),
        ({"prompt": "a", "completion": float("nan")}, '"completion" is NaN'),
        ({"prompt": "a", "completion": True}, '"completion" is true'),
        ({"prompt": "a", "completion": " "}, '"completion" is empty'),
        ({"prompt": "a", "completion": "b", "label": False}, "preference data"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "preference data"),
        ({"prompt": "a", "Prompt": "b", "completion": "c"}, '"prompt" appears twice'),
        ({"text": "\ud83d"}, "half of a Unicode character"),
        ({"text": "a\0"}, "NUL"),
        ({"text": "a", "image": "a.png"}, "image data"),
        ({"\x1b[2J": "a"}, r'found the keys "\u001b[2j"'),
        ({"messages": "a"}, "expected a list"),
        ({"messages": ["a"]}, "message 1 is text"),
        ({"messages": [USER]}, "no assistant answer"),
        ({"messages": [USER, ANSWER | {"content": None}]}, 'message 2: "content" is null'),
        ({"messages": [USER, ANSWER | {"role": "cook"}]}, 'the role is "cook"'),
        ({"messages": [USER, ANSWER | {"weight": 0.5}]}, "must be 0 or 1"),
        ({"messages": [USER] * MAX_MESSAGES + [ANSWER]}, f"more than {MAX_MESSAGES} messages"),
        ('{"text": "a",}', "a trailing comma"),
        ('{"text": "a"},', "a trailing comma"),
        ('{"text": "a', "unterminated string"),
        ('{"text": "a"} b', "extra data"),
        ("{'text': 'a'}", "Python's notation"),
        ('# rows\n{"text": "a"}', "a comment"),
        ('```json\n{"text": "a"}\n```', "a Markdown fence"),
        ('"a"', "not a JSON object"),
    ],
)
def test_each_fault_in_a_row_is_named(save, row, cause):
    line = row if isinstance(row, str) else json.dumps(row)
    assert cause in refusal(save(line + '\n{"text": "a"}'))


def test_the_first_good_row_sets_the_shape(save):
    rows = examples(save('{"text": null}\n{"prompt": "a", "completion": "b"}\n{"text": "c"}'))
    assert rows[1] == pair("a", "b")
    assert str(rows[2]) == '"prompt" is missing (found "text")'


def test_the_early_check_can_look_past_bad_rows(save):
    check_readable(save('{"text": null}\n{"text": "a"}'), skip_bad_rows=True)
    assert "no row can be used" in refusal(save('{"text": null}'), skip_bad_rows=True)


@pytest.mark.parametrize(
    ("name", "content", "format_name"),
    [
        ("a.gz", gzip.compress(gzip.compress(b"a", mtime=0), mtime=0), "inside another"),
        ("a.tar.gz", gzip.compress(bytes(257) + b"ustar\0" + bytes(300), mtime=0), "tar archive"),
        ("a.xlsx", b"PK\x03\x04", "Office"),
        ("a.txt", "%PDF-1.7\n", "PDF"),
        ("a.txt", "{\\rtf1 Hello}", "RTF"),
        ("a.txt", "<!DOCTYPE html>\n<p>Not found</p>", "HTML"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\nsize 5\n", "Git LFS"),
        ("a.txt", random.Random(0).randbytes(4096), "binary"),
        ("a.txt", bytes(4096), "binary"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 11 else "",
)
def test_other_formats_are_refused_by_name(save, name, content, format_name):
    message = refusal(save(content, name))
    assert format_name in message
    assert "Save it as JSONL" in message


@pytest.mark.parametrize(
    "text",
    [
        "Well, this is a line.\nYes, so is this one.\nNo, it is not a table.\n",
        "[Chapter 1] It was a dark night.\n",
        "{Aside} It was a dark night.\n",
        "Read it all, text, and then stop.\n",
        "\tAn indented paragraph.\n\tAnother indented one.\n\tAnd here is a third.\n",
    ],
)
def test_prose_is_not_taken_for_another_format(save, text):
    assert examples(save(text, "a.txt")) == [Text(line) for line in text.splitlines()]


def test_jsonl_is_known_by_its_content(save):
    assert examples(save(CLEAN, "a.txt"))[1] == pair("b", "c")
    assert isinstance(examples(save("My rows\n" + CLEAN, "a.txt"))[0], BadRow)


def test_headings_and_wrapped_lines_stay_with_their_paragraph(save):
    text = "= Crabs =\n\n= = Diet = =\n\nThey eat\nalgae.\nII.\nThey walk sideways.\nThe end"
    assert [(location.line, row) for location, row in DataFile(save(text, "a.txt")).rows()] == [
        (1, Text("= Crabs =\n= = Diet = =\nThey eat\nalgae.")),
        (7, Text("II.\nThey walk sideways.")),
        (9, Text("The end")),
    ]


def test_text_with_no_sentences_is_still_split(save):
    rows = examples(save("no stop here\n" * 1000, "a.txt"))
    assert len(rows) == 7
    assert sum(row.content.count("no stop here") for row in rows) == 1000


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.parametrize("content", ["", " \n\r\n", "\ufeff"])
def test_an_empty_file_is_refused(save, name, content):
    assert "the file is empty" in refusal(save(content, name))


def test_what_is_not_a_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    assert "no such file" in refusal(tmp_path / "missing.jsonl")
    assert "a pipe" in refusal(tmp_path / "pipe")
    assert "cannot be read" in refusal(tmp_path / "loop")


def test_the_line_limit_and_one_more(save):
    check_readable(save("a" * MAX_ROW_CHARS + "\r\n", "a.txt"))
    assert "line 1: longer than" in refusal(save("a" * (MAX_ROW_CHARS + 1), "a.txt"))


@pytest.mark.parametrize("layout", ['%s\n{"text": "b"}', "[%s]"])
def test_the_depth_limit_and_one_more(save, layout):
    def row(depth):
        return '{"text": "a", "more": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    assert examples(save(layout % row(MAX_DEPTH)))[0] == Text("a")
    assert "nested more than 32 levels" in refusal(save(layout % row(MAX_DEPTH + 1)))


def test_deep_nesting_is_refused_whatever_the_recursion_limit(save):
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(1_000_000)
    try:
        assert "nested more than" in refusal(save('{"text": ' + "[" * 500_000))
        assert "nested more than" in refusal(save('[{"text": ' + "[" * 500_000, "a.json"))
    finally:
        sys.setrecursionlimit(limit)


def test_other_kinds_of_data_cannot_be_skipped(save):
    path = save('{"text": "a", "image": "a.png"}\n{"text": "b"}')
    assert "image data" in refusal(path, skip_bad_rows=True)


def test_named_columns_are_not_ignored_for_plain_text(save):
    message = refusal(save(PROSE, "a.txt"), columns=Columns(prompt="in", completion="out"))
    assert "reads as plain text" in message


def test_a_tool_call_keeps_its_keys_and_numbers(save):
    call = {"function": {"name": "find", "arguments": {"userId": 7, "zip": "007"}}}
    answer = {"role": "assistant", "tool_calls": [call]}
    (row,) = examples(save(json.dumps({"messages": [USER, answer]})))
    assert row.messages[1].calls[0].arguments == {"userId": 7, "zip": "007"}


def test_gzip_parts_that_were_joined_are_all_read(save):
    assert examples(save(gzip.compress(CLEAN.encode()) * 2, "a.gz")) == examples(save(CLEAN * 2))


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-8] + bytes(8)])
def test_damaged_gzip_is_refused_before_any_row(save, damage):
    assert "damaged or cut short" in refusal(save(damage(gzip.compress(CLEAN.encode())), "a.gz"))


def test_gzip_that_is_one_long_run_is_refused(save):
    run = gzip.compress(b"\n" * 2**20)
    assert "more than 500 times its size" in refusal(save(run * 1000, "a.jsonl.gz"))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_size_limit_and_one_more(save, monkeypatch, pack):
    monkeypatch.setattr(limits, "MAX_DATA_BYTES", 1000)
    check_readable(save(pack(b"a" * 1000), "a.txt"))
    assert "GiB of data, which is the limit" in refusal(save(pack(b"a" * 1001), "a.txt"))


def test_the_row_limit_and_one_more(save, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 2)
    assert len(examples(save(CLEAN))) == 2
    assert "more than 2 rows" in first_error(save(CLEAN + '{"prompt": "a", "completion": "b"}'))
