"""The docs point at things that exist, and the command-line reference leaves nothing out."""

import re
from pathlib import Path

import click
import pytest
from markdown_it import MarkdownIt

from node.cli.main import peertune
from node.jobs.request import JobRequest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCE_FOLDERS = ("node", "protocol", "contracts", "bootstrap", "tests", "scripts", ".ci")
FLAG = re.compile(r"(?<![\w-])--?[a-z][a-z-]*")
# Sections of cli.md that hold flags for several commands.
SHARED_SECTIONS = {
    "demo": ["job-flags", "data-flags"],
    "submit": ["job-flags", "data-flags"],
    "check": ["data-flags"],
    "doctor": ["node"],
}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks_of(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def inline_tokens(blocks):
    return [token for block in blocks for token in block.children or ()]


def code_in(blocks):
    return [token.content for token in inline_tokens(blocks) if token.type == "code_inline"]


def links_in(page):
    tokens = inline_tokens(blocks_of(page))
    targets = (token.attrs.get("href") or token.attrs.get("src") for token in tokens)
    return [target for target in targets if target and "://" not in target]


def sections_of(page):
    """The blocks under each heading, by the anchor that GitHub gives the heading."""
    blocks, sections = blocks_of(page), {}
    for index, block in enumerate(blocks):
        if block.type == "heading_open":
            anchor = re.sub(r"[^\w -]", "", blocks[index + 1].content.lower()).replace(" ", "-")
            assert anchor not in sections, f"{page.name} has two headings for #{anchor}"
            sections[anchor] = []
        sections[anchor].append(block)
    return sections


def commands_under(group, path=()):
    for name, command in group.commands.items():
        yield (*path, name), command
        if isinstance(command, click.Group):
            yield from commands_under(command, (*path, name))


def flags_of(command):
    options = [each for each in command.params if isinstance(each, click.Option)]
    return {flag for option in options for flag in option.opts + option.secondary_opts}


def flags_in(blocks):
    return {flag for code in code_in(blocks) for flag in FLAG.findall(code)}


COMMANDS = dict(commands_under(peertune))
ANCHORS = {page: set(sections_of(page)) for page in PAGES}
REFERENCE = sections_of(ROOT / "docs/cli.md")


@each_page
def test_links_and_anchors_resolve(page):
    broken = []
    for link in links_in(page):
        name, _, anchor = link.partition("#")
        target = (page.parent / name).resolve() if name else page
        if not target.is_file() or (anchor and anchor not in ANCHORS[target]):
            broken.append(link)
    assert broken == []


@each_page
def test_cited_source_paths_exist(page):
    path = re.compile(rf"(?<![\w./-])(?:{'|'.join(map(re.escape, SOURCE_FOLDERS))})/[\w./-]*")
    cited = [found for code in code_in(blocks_of(page)) for found in path.findall(code)]
    assert [each for each in cited if not (ROOT / each).exists()] == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links_in(PAGES[0])}
    assert set(PAGES[1:]) <= linked


def test_pages_that_the_source_mentions_exist():
    files = [file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*")]
    texts = [file for file in files if file.suffix in (".py", ".js", ".html", ".vy", ".sh")]
    mentioned = {
        (str(file.relative_to(ROOT)), name)
        for file in [*texts, ROOT / "Makefile", ROOT / "pyproject.toml"]
        for name in re.findall(r"\bdocs/[\w-]+\.md", file.read_text())
    }
    assert mentioned
    assert {(file, name) for file, name in mentioned if not (ROOT / name).exists()} == set()


@pytest.mark.parametrize("path", COMMANDS, ids=" ".join)
def test_the_reference_has_each_command_with_its_flags(path):
    own = REFERENCE[path[0]]
    if len(path) > 1:
        assert any(code.startswith(" ".join(path)) for code in code_in(own))
    shared = [REFERENCE[name] for name in ("common-flags", *SHARED_SECTIONS.get(path[0], ()))]
    documented = flags_in(own).union(*map(flags_in, shared))
    assert flags_of(COMMANDS[path]) - documented == set()


def test_the_reference_has_no_flag_that_is_gone():
    real = flags_of(peertune).union({"-h", "--help"}, *map(flags_of, COMMANDS.values()))
    assert flags_in(blocks_of(ROOT / "docs/cli.md")) - real == set()


def test_the_api_reference_has_each_field_of_a_job_request():
    documented = code_in(sections_of(ROOT / "docs/api.md")["a-job-request"])
    assert set(JobRequest.__struct_fields__) - set(documented) == set()
