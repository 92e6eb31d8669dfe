import csv
import io
import json
import random

import pytest

from node.data.readers.examples import Columns, Text
from node.data.readers.limits import MAX_COLUMNS, MAX_ROW_CHARS
from node.data.readers.read import DataFile
from tests.node.data.reading import SAVED_AS, examples, first_error, notes, pair, refusal

HEADER = ["prompt", "completion"]
ROWS = [["Café, or; not?", 'Say "hi"'], ["Agent?", "007"], ["Region?", "NA"], ["1.50", " null"]]
EXPECTED = [pair(*row) for row in ROWS]


def table(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return out.getvalue()


CLEAN = table([HEADER, *ROWS])
SEMICOLONS = table([HEADER, *ROWS], delimiter=";")
LAYOUTS = {
    "semicolons": SEMICOLONS,
    "tabs": table([HEADER, *ROWS], delimiter="\t"),
    "bars": table([HEADER, *ROWS], delimiter="|"),
    "sep line": "sep=;\n" + SEMICOLONS,
    "sep line with a rare delimiter": "sep=^\n" + table([HEADER, *ROWS], delimiter="^"),
    "all quoted": table([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "header case and spaces": table([[" Prompt", "COMPLETION\xa0"], *ROWS]),
    "title": "My rows, from May\n\n" + SEMICOLONS,
    "title in a cell": "Text,\n,\n" + CLEAN,
    "title that names a shape": "Text\n" + CLEAN,
    "title of two lines that names a shape": "Text\n\nexported 2024\n" + CLEAN,
    "facts that name a shape": "Type,Text\nSource,Shop\n\n" + CLEAN,
    "facts above the header": "Exported,2026\nRows,4\n" + CLEAN,
    "blank rows": table([HEADER, ["", ""], *ROWS[:2], [" "], ["---", "---"], *ROWS[2:], ["", ""]]),
    "trailing delimiters": table([*row, ""] for row in [HEADER, *ROWS]),
    "index column": table([["", *HEADER], *([n, *row] for n, row in enumerate(ROWS))]),
    "other order": table(row[::-1] for row in [HEADER, *ROWS]),
}


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
@pytest.mark.parametrize("text", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_gives_the_same_rows(save, text, name):
    assert examples(save(text, name)) == EXPECTED


@pytest.mark.parametrize("encode", SAVED_AS.values(), ids=SAVED_AS)
def test_a_table_as_people_save_it_gives_the_same_rows(save, encode):
    assert examples(save(encode(SEMICOLONS), "A.CSV")) == EXPECTED


@pytest.mark.parametrize("delimiter", ",;\t")
def test_cells_come_back_as_the_csv_module_wrote_them(save, delimiter):
    rng = random.Random(0)
    cells = ["".join(rng.sample('x,;\t"" \n\n', 9)[: rng.randrange(9)]) for _ in range(600)]
    rows = [[a + "y", "y" + b] for a, b in zip(cells[::2], cells[1::2], strict=True)]
    text = table([HEADER, *rows], delimiter=delimiter).replace("\n", "\r\n")
    assert examples(save(text, "a.csv")) == [pair(*row) for row in rows]


def test_spaces_typed_after_each_comma_are_not_text(save):
    text = 'prompt, completion\nHi, Hello\n"a, b" , "c, d" \n'
    assert examples(save(text, "a.csv")) == [pair("Hi", "Hello"), pair("a, b", "c, d")]


def test_spaces_beside_a_quote_inside_a_cell_are_text(save):
    text = 'prompt,completion\n "a, ""b"" ,\n ""c"" \n" , d "e" \n'
    assert examples(save(text, "a.csv")) == [pair('a, "b" ,\n "c" \n', ' d "e" ')]


def test_the_rows_after_a_stray_quote_keep_their_lines(save):
    path = save('Title\nprompt,completion\n"a" "b",c\n"d\ne",f\ng,h\n', "a.csv")
    (bad_at, bad), *rest = DataFile(path).rows()
    assert (bad_at.line, bad.reason) == (3, "stray quote")
    assert [(at.line, row) for at, row in rest] == [(4, pair("d\ne", "f")), (6, pair("g", "h"))]


def test_a_tsv_file_with_no_quoting_keeps_its_quotes(save):
    path = save('prompt\tcompletion\n"Hi"\t"Hi" back\n"Open\t5" nails\n', "a.tsv")
    assert examples(path) == [pair('"Hi"', '"Hi" back'), pair('"Open', '5" nails')]
    assert "quotes were kept" in notes(path)


def test_a_quote_that_could_join_whole_rows_is_ambiguous(save):
    path = save('prompt\tcompletion\na\t"It began\nb\tplain\nc\tabout 5"\n', "a.tsv")
    assert refusal(path).startswith(" line 2: a quote here could be text")


def test_a_value_below_a_cell_of_several_lines_is_no_header(save):
    path = save('id,type,body\n1,code,"a\nb"\n2,text,c\n3,text,d\n', "a.csv")
    assert refusal(path).startswith(' line 1: found the columns "id", "type", "body"')


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize(
    "text",
    ["| Question | Answer |\n|---|---|\n| a | b |", "It has a topic, question, answer, hint."],
)
def test_a_text_that_looks_like_a_header_stays_a_row(save, text, delimiter):
    texts = ["First.", "Then,\n" + text, "Mix, stir, bake, eat.", "Last."]
    path = save(table([["id", "text"], *enumerate(texts)], delimiter=delimiter), "a.csv")
    assert examples(path) == list(map(Text, texts))
    lines = "\n".join(texts).split("\n")
    assert examples(save("\n".join(["text", *lines]), "b.csv")) == list(map(Text, lines))


def test_one_column_needs_no_quotes(save):
    path = save('text\nWell, yes; no\n"Two\nlines"\n', "a.csv")
    assert examples(path) == [Text("Well, yes; no"), Text("Two\nlines")]


def test_a_cell_may_hold_messages(save):
    chat = [{"role": "user", "content": "a" * 200_000}, {"role": "assistant", "content": "b"}]
    path = save(table([["id", "messages"], [1, json.dumps(chat)]]), "a.csv")
    assert examples(path) == [pair("a" * 200_000, "b")]


def test_the_user_is_told_of_skipped_lines_and_spreadsheet_errors(save):
    said = notes(save("Title\n\nprompt,completion\na,b\nc,#REF!\n", "a.csv"))
    assert "above the header, which is line 3" in said
    assert '"#REF!", on line 5' in said


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_unknown_columns_are_listed_with_the_flags_that_name_them(save, name):
    path = save("In;Out\na;b\ntext;d\n", name)
    message = refusal(path, skip_bad_rows=True)
    assert message.startswith(' line 1: found the columns "in", "out"')
    assert "--prompt-column and --completion-column" in message
    assert examples(path, prompt="IN", completion="out") == [pair("a", "b"), pair("text", "d")]
    assert 'no column "uot"' in refusal(path, columns=Columns(prompt="in", completion="uot"))


@pytest.mark.parametrize(
    ("body", "line", "cause", "can_skip"),
    [
        ("a,b,c\n", 2, "has 3 cells, but the header has 2", True),
        ('"a\nb",c\nd\n', 4, "has 1 cell, but the header has 2", True),
        ('a,"b" c\n', 2, "goes on after its closing quote", True),
        ("a,b\nPrompt,Completion\n", 3, "repeats the header", True),
        ("a,b\n```\n", 3, "a Markdown fence", True),
        ("é,b\n\udce9,c\n", 3, "another encoding or mixes two", True),
        ("a,b\ncompletion,prompt\n", 3, "in another order", False),
        ('a,b\nc,"d\ne,f\n', 3, "a quote that is never closed", False),
        ('a,"b\nc,d\ne,"f"\n', 2, "text follows the quote on line 4", False),
        ('a,"b\n' + ("c" * 999 + "\n") * 1001, 2, f"within {MAX_ROW_CHARS:,} characters", False),
    ],
    ids=lambda value: str(value)[:20].encode("ascii", "ignore").decode(),
)
def test_an_ambiguous_row_is_named_by_line_and_cause(save, body, line, cause, can_skip):
    content = ("prompt,completion\n" + body).encode("utf-8", "surrogateescape")
    message = first_error(save(content, "a.csv"))
    assert message.startswith(f" line {line}: ")
    assert cause in message
    assert ("--skip-bad-rows" in message) == can_skip


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("prompt,completion, Prompt\na,b,c\n", 'names the column "prompt" 2 times'),
        ("prompt;completion,note\na;b,c\n", "both commas and semicolons"),
        ("text,id;text\na,b;c\n", "both commas and semicolons"),
        ("Hi,Hello\nBye,So long\n", "add a header"),
        ('"prompt,completion\na,b\n', "never closed"),
        ("text" + "".join(f",c{n}" for n in range(MAX_COLUMNS)), "more than 1,000 columns"),
    ],
    ids=lambda value: value[:20],
)
def test_an_ambiguous_header_refuses_the_file(save, text, cause):
    message = refusal(save(text, "a.csv"), skip_bad_rows=True)
    assert message.startswith(" line 1: ")
    assert cause in message


def test_a_header_alone_is_refused(save):
    assert "only a header" in refusal(save("prompt,completion\n,\n", "a.csv"))


def test_preference_data_is_refused_by_name(save):
    assert "preference data" in refusal(save("prompt,chosen,rejected\na,b,c\n", "a.csv"))
