"""What the manual names must exist: pages, files, commands, flags and error messages."""

import functools
import re

import pytest
from manual import FENCE, PAGES, anchors, commands_in, inline_code, prose, text_of

from harness import ROOT, shoal

PRODUCT = "client", "common", "coordinator", "kernels", "proto", "worker"
LITERAL = r'"((?:[^"\\\n]|\\.)*)"'
# Of Slurm, which the manual names beside Shoal's own; and of the benchmarks' script.
OTHER_FLAGS = {"--gpus-per-node", "--gpus-per-task", "--propagate", "--signal", "--bind-to"}
OTHER_FLAGS |= {"--oversubscribe", "--rehearse", "--out"}


def links(page):
    for target in re.findall(r"\]\((?!https:)([^)]+)\)", prose(page)):
        name, _, anchor = target.partition("#")
        yield (PAGES[page].parent / name).resolve() if name else PAGES[page], anchor


def test_links_lead_somewhere():
    broken = [
        (page, path.name, anchor)
        for page in PAGES
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    listed = {path for path, _ in links("README.md")}
    assert [page for page, path in PAGES.items() if path not in listed] == ["README.md"]


def test_files_that_are_named_exist():
    folders = "|".join([*PRODUCT, "tests", "deploy", "cmake", r"\.ci"])
    missing = [
        (page, span)
        for page in PAGES
        for span in inline_code(prose(page))
        if re.fullmatch(rf"({folders})/[\w./*-]*", span) and not list(ROOT.glob(span))
    ]
    assert missing == []


@functools.cache
def flags_in_help(command):
    words = shoal("help", command).stdout
    inherited = flags_in_help("serve") if "flags of `shoal serve`" in words else set()
    return set(re.findall(r"--[a-z-]+", words)) | inherited


def test_commands_and_flags_that_are_named_exist():
    known = set(re.findall(r"(?m)^\| `(--[a-z-]+)", text_of("settings.md")))
    known |= {"--help", "--version"}
    unknown = []
    for page in PAGES:
        for words in inline_code(prose(page)) + commands_in(text_of(page)):
            flags = set(re.findall(r"(?<!\S)--[a-z][a-z-]*", words.split(" -- ")[0]))
            if call := re.match(r"shoal (?:help )?([a-z]+)(?<!help)\b", words):
                unknown += [(page, words, flag) for flag in flags - flags_in_help(call[1])]
            elif words.startswith("--"):
                unknown += [(page, flag) for flag in flags - known - OTHER_FLAGS]
    assert unknown == []


def test_no_command_hides_in_a_block_of_another_kind():
    hidden = [
        (page, line)
        for page in PAGES
        for language, block in FENCE.findall(text_of(page))
        for line in block.splitlines()
        if language in ("bash", "shell", "console", "python")
        or (not language and re.match(r"\$ |(shoal|cmake|pytest|python|curl|sbatch) ", line))
    ]
    assert hidden == [], "mark these blocks as sh, so that test_commands.py runs them"


@functools.cache
def product_strings():
    """One a line, with neighbouring literals joined, and … for what printf fills in."""
    found = []
    for folder in PRODUCT:
        for path in (ROOT / folder).rglob("*.[ch]*"):
            source = re.sub(r'"\s*PRI\w+', 'd"', path.read_text())
            source = re.sub(r"(?m)^\s*//.*|'\\?\"'", "", source)
            for run in re.finditer(rf"(?:{LITERAL}\s*)+", source):
                found.append("".join(re.findall(LITERAL, run[0])))
    return re.sub(r"%[-+.*\d]*[lz]*[a-z]", "…", "\n".join(found).replace('\\"', '"'))


def quoted_messages():
    rows = re.findall(r"(?m)^\| (`.*?) \|", text_of("troubleshooting.md"))
    return [message for row in rows for message in inline_code(row)]


def is_in_the_source(message):
    return re.search(re.escape(message).replace("…", "[… ]+"), product_strings())


def test_quoted_messages_are_in_the_source():
    assert len(quoted_messages()) > 30
    assert [message for message in quoted_messages() if not is_in_the_source(message)] == []


@pytest.mark.parametrize("message", ["waited … s for a conductor", "Places a plan's weights"])
def test_other_words_and_comments_are_not_taken_for_messages(message):
    assert not is_in_the_source(message)
