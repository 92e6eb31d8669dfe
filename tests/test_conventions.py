"""Every public class in the source says what it is, and has a name that no other class has."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = ("node", "protocol", "contracts", "bootstrap")


def public_classes(root):
    """Each class whose name has no leading underscore, with the file and line that define it."""
    return [
        (node, f"{path.relative_to(root)}:{node.lineno}")
        for package in PACKAGES
        for path in sorted((root / package).rglob("*.py"))
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    ]


def undocumented(classes):
    return [f"{where} {node.name}" for node, where in classes if not ast.get_docstring(node)]


def defined_twice(classes):
    by_name = defaultdict(list)
    for node, where in classes:
        by_name[node.name].append(where)
    return {name: definitions for name, definitions in by_name.items() if len(definitions) > 1}


@pytest.fixture(scope="module")
def classes():
    found = public_classes(ROOT)
    assert {Path(where).parts[0] for _, where in found} == set(PACKAGES)
    return found


def test_every_public_class_has_a_docstring(classes):
    assert undocumented(classes) == []


def test_no_public_class_name_is_defined_twice(classes):
    assert defined_twice(classes) == {}


def test_a_source_that_breaks_both_rules_is_caught(tmp_path):
    sources = {
        "node/wallet/stakes.py": 'class Stake:\n    """Locked money."""\nclass _Row: ...\n',
        "protocol/ledger.py": "class _Row: ...\nclass Stake: ...\n",
    }
    for name, source in sources.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(source)
    found = public_classes(tmp_path)
    assert undocumented(found) == ["protocol/ledger.py:2 Stake"]
    assert defined_twice(found) == {"Stake": ["node/wallet/stakes.py:1", "protocol/ledger.py:2"]}
