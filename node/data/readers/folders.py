"""Which of a folder's files are trained on, and in what order."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from node.data.readers import limits
from node.data.readers.detect import DATA_SUFFIXES
from node.data.readers.jsonl import quoted
from node.data.readers.source import suffix_of
from protocol.errors import UserError

_HIDDEN_PREFIXES = (".", "~$", "__MACOSX")
_METADATA_FILE = re.compile(
    r"(readme([._-].*)?|(licen[cs]e|copying|notice|changelog|citation|sources)(\.(md|txt))?"
    r"|(dataset_infos?|dataset_dict|dataset-metadata|state)\.json)",
    re.IGNORECASE,
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_TRAINING = re.compile(r"train(ing)?(set|data)?")
_HELD_OUT = re.compile(
    r"(tests?|testing|val|valid|validation|dev|evals?|evaluation|holdout|heldout)(set|data)?"
)


def list_data_files(folder: Path, notes: list[str]) -> list[Path]:
    """List the files to train on, sorted by path so that every machine gets the same rows."""
    skipped: defaultdict[str, list[Path]] = defaultdict(list)
    files = []
    for count, path in enumerate(_walk(folder), 1):
        if count > limits.MAX_FILES:
            raise UserError(
                f"{folder}: holds more than {limits.MAX_FILES:,} files, which is the limit. "
                "Join them into fewer."
            )
        name = path.relative_to(folder)
        if reason := _why_skipped(path):
            skipped[reason].append(name)
        else:
            files.append(name)
    files.sort(key=lambda name: name.parts)
    held_out = [name for name in files if _has_word(name, _HELD_OUT)]
    training = {name for name in files if _is_training(name)}
    if training and (left_out := [name for name in held_out if name not in training]):
        skipped["a test or validation split (pass one as --eval-file to report on it)"] = left_out
        files = sorted(set(files) - set(left_out), key=lambda name: name.parts)
    skips = [
        f"Skipped as {reason}: {_listed(sorted(skipped[reason]))}." for reason in sorted(skipped)
    ]
    if not files:
        advice = "Add JSONL, JSON, CSV, TSV, Parquet or text files."
        raise UserError(" ".join([f"{folder}: the folder has no data file.", *skips, advice]))
    limits.require_size(folder, sum(_size_bytes(folder / name) for name in files))
    notes += [f"Files read from the folder ({len(files):,}): {_listed(files)}.", *skips]
    if kept := sorted(set(held_out) & set(files)):
        notes.append(f"Trained on, though named like a test or validation split: {_listed(kept)}.")
    return [folder / name for name in files]


def _walk(folder: Path) -> Iterator[Path]:
    """Yield every file, and each folder that is hidden or a link, without entering those."""

    def stop(error: OSError) -> None:
        raise UserError(
            f"{error.filename}: cannot be read ({error.strerror}). Check its permissions."
        )

    for parent, folders, names in os.walk(folder, onerror=stop):
        closed = [
            name
            for name in folders
            if name.startswith(_HIDDEN_PREFIXES) or Path(parent, name).is_symlink()
        ]
        folders[:] = set(folders) - set(closed)
        yield from (Path(parent, name) for name in names + closed)


def _why_skipped(path: Path) -> str | None:
    if path.name.startswith(_HIDDEN_PREFIXES):
        return "hidden"
    if path.is_dir():
        return "a link to a folder"
    if _METADATA_FILE.fullmatch(path.name):
        return "a description of the data"
    if suffix_of(path) not in DATA_SUFFIXES:
        return "not a data file"
    return None


def _size_bytes(path: Path) -> int:
    """Return the file's size, or 0 for a broken link, which the reader will name."""
    return path.stat().st_size if path.exists() else 0


def _is_training(name: Path) -> bool:
    """Whether the nearest name of a split says training. Not so `train_test_split/test.csv`."""
    for part in map(Path, reversed(name.parts)):
        if _has_word(part, _TRAINING) or _has_word(part, _HELD_OUT):
            return _has_word(part, _TRAINING)
    return False


def _has_word(name: Path, pattern: re.Pattern[str]) -> bool:
    return any(pattern.fullmatch(word.lower()) for word in _WORD.findall(str(name)))


def _listed(names: list[Path]) -> str:
    shown = ", ".join(quoted(name.as_posix()) for name in names[:5])
    return shown + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
