import pytest

from node.data.readers.examples import Text
from tests.node.data.reading import examples, first_error, notes, refusal

LINE = "The café is open today."
FILLER = "".join(f"The cat number {number} sat on the mat.\n" for number in range(3000))


@pytest.mark.parametrize(
    ("encoding", "note"),
    [
        ("cp1252", "The file is not UTF-8, so it was read as Windows-1252."),
        ("utf-16-le", "The file is not UTF-8, so it was read as UTF-16."),
        ("utf-16", ""),
        ("utf-8", ""),
    ],
)
def test_the_user_is_told_of_a_guessed_encoding(save, encoding, note):
    assert notes(save(LINE.encode(encoding), "a.txt")) == note


@pytest.mark.parametrize("before", ["", FILLER], ids=["short", "long"])
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_one_line_in_another_encoding_is_named_and_garbles_nothing(save, before, line_end):
    lines = [*before.encode().splitlines(), LINE.encode(), LINE.encode("cp1252")]
    message = first_error(save(line_end.join(lines), "a.txt"))
    assert f"line {len(lines)}: holds bytes that are not UTF-8" in message


@pytest.mark.parametrize("damaged", [b'{"text": "caf\xe9"}', '{"text": "é'.encode()[:-1]])
def test_a_damaged_or_cut_line_can_be_skipped(save, damaged):
    first, bad = examples(save('{"text": "café"}\n'.encode() + damaged))
    assert (first, bad.reason, bad.can_skip) == (Text("café"), "damaged text", True)


@pytest.mark.parametrize("before", ["", FILLER], ids=["short", "long"])
@pytest.mark.parametrize(("text", "encoding"), [("Привет", "cp1251"), ("こんにちは", "shift_jis")])
def test_other_legacy_encodings_are_refused(save, before, text, encoding):
    assert "Save the file as UTF-8" in first_error(save((before + text).encode(encoding), "a.txt"))


def test_utf16_that_is_cut_short_is_refused(save):
    assert "cut short" in refusal(save(LINE.encode("utf-16")[:-1], "a.txt"))


def test_a_row_that_names_a_charset_does_not_choose_it(save):
    line = "Send charset=windows-1252 to the café."
    assert examples(save(line, "a.txt")) == [Text(line)]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line", ["¿Qué?", "Où êtes-vous allé, à Noël ?", "\x1b[31mé\x1b[0m"])
def test_short_or_messy_text_is_read_all_the_same(save, encoding, line):
    assert examples(save(f"{line}\n".encode(encoding), "a.txt")) == [Text(line)]


def test_utf8_may_hold_any_character(save):
    line = "\ue000\ue001\u200b\u200d \U000f0000"
    assert examples(save(line, "a.txt")) == [Text(line)]


def test_a_file_that_does_not_fit_in_memory_is_refused(save, monkeypatch):
    def exhaust(*_, **__):
        raise MemoryError

    monkeypatch.setattr("charset_normalizer.from_bytes", exhaust)
    assert "too large for this machine's memory" in refusal(save(LINE, "a.txt"))
