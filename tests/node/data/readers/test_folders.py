import gzip
import json

import pytest

from node.data.readers import limits
from node.data.readers.examples import Text
from tests.node.data.reading import examples, first_error, notes, refusal


@pytest.fixture
def fill(save, tmp_path):
    """Each file gets one row, which is its own name."""

    def fill(*names):
        for name in names:
            save(json.dumps({"text": name}), name)
        return tmp_path

    return fill


def test_files_of_any_format_are_read_in_the_order_of_their_paths(save, tmp_path):
    save(gzip.compress(b'{"text": "3"}'), "c.jsonl.gz")
    save("text\né\n".encode("cp1252"), "b/z.CSV")
    save("", "empty.txt")
    save('[{"text": "1"}]', "a.json")
    assert examples(tmp_path) == [Text("1"), Text("é"), Text("3")]
    assert "b/z.CSV: The file is not UTF-8" in notes(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        ".a.jsonl",
        ".git/a.json",
        "README.md",
        "LICENSE.txt",
        "dataset_info.json",
        "make.py",
        "~$a.csv",
    ],
)
def test_what_is_not_data_is_skipped_with_a_note(fill, name):
    folder = fill("a.jsonl", name)
    assert examples(folder) == [Text("a.jsonl")]
    assert f'"{name.split("/")[0]}"' in notes(folder).split("Skipped as")[1]


@pytest.mark.parametrize(
    ("train", "other"),
    [
        ("train.jsonl", "test.jsonl"),
        ("data/train-00000-of-00001.json", "data/validation-00000-of-00001.json"),
        ("train/a.jsonl", "dev/a.jsonl"),
        ("e2e_trainset.json", "e2e_devset.json"),
        ("myTrainingData.json", "myEval.json"),
        ("train_test_split/train.json", "train_test_split/test.json"),
    ],
)
def test_a_held_out_split_beside_a_training_one_is_skipped_with_a_note(fill, train, other):
    folder = fill(train, other, "latest_contest.json")
    assert {row.content for row in examples(folder)} == {train, "latest_contest.json"}
    assert f'--eval-file to report on it): "{other}"' in notes(folder)


def test_a_held_out_name_with_no_training_split_is_read_with_a_warning(fill):
    folder = fill("a.jsonl", "dev-diary.jsonl")
    assert len(examples(folder)) == 2
    assert 'named like a test or validation split: "dev-diary.jsonl"' in notes(folder)


def test_a_bad_row_names_its_own_file(fill, save):
    save('\n{"text": null}', "b/c.jsonl")
    assert first_error(fill("a.jsonl")).startswith("/b/c.jsonl line 2")


def test_plain_text_beside_rows_is_refused(fill, save):
    save("Remember to add more rows.", "notes.txt")
    assert "notes.txt is plain text, but a.jsonl has rows" in first_error(fill("a.jsonl"))


def test_a_link_to_a_folder_is_not_followed(fill):
    folder = fill("a.jsonl")
    (folder / "again").symlink_to(folder)
    assert len(examples(folder)) == 1
    assert 'a link to a folder: "again"' in notes(folder)


def test_a_folder_with_no_data_says_what_it_holds(fill):
    assert 'no data file. Skipped as not a data file: "a.xlsx"' in refusal(fill("a.xlsx"))


def test_limits_hold_for_the_whole_folder(fill, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILES", 2)
    folder = fill("a.json", "b.json")
    assert len(examples(folder)) == 2
    monkeypatch.setattr(limits, "MAX_DATA_BYTES", 30)
    assert "GiB of data" in refusal(folder)
    assert "more than 2 files" in refusal(fill("c.json"))
