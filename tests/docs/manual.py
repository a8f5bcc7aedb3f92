"""The README and docs/, as data: their commands, their inline code and their links."""

import re
import subprocess
from pathlib import Path

from harness import ROOT

# tests/pack leaves them out.
PAGES = {path.name: path for path in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]}
FENCE = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")
# Inline code that begins so is a whole command. Inline `shoal …` only names one, or some flags.
INLINE_COMMAND = re.compile(
    r"([A-Z_]+=\S+ )*(python -m \w|pytest |cd |mpirun -|tests/run |build/tests/bin/|kernel_cases )"
)


def text_of(page: str) -> str:
    return PAGES[page].read_text()


def prose(page: str) -> str:
    return FENCE.sub("", text_of(page))


def first_block(page: str, language: str) -> str:
    return next(block for kind, block in FENCE.findall(text_of(page)) if kind == language)


def inline_code(text: str) -> list[str]:
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", text)]


def is_whole(command: str) -> bool:
    """bash itself knows whether a quote or a here-document is still open."""
    if command.endswith("\\"):
        return False
    if not re.search(r"['\"]|<<", command):
        return True
    parsed = subprocess.run(["bash", "-n", "-c", command], capture_output=True, timeout=60)
    return parsed.returncode == 0 and not parsed.stderr


def split_commands(script: str) -> list[str]:
    found, lines = [], []
    for line in filter(None, script.splitlines()):
        lines.append(re.sub(r"\s+# [^\"]*$", "", line))
        if is_whole("\n".join(lines)):
            found.append("\n".join(lines))
            lines = []
    assert not lines, f"this command does not end: {lines}"
    return found


def commands_in(text: str) -> list[str]:
    """In the order in which a reader meets them."""
    found = []
    for match in re.finditer(rf"{FENCE.pattern}|`([^`]+)`", text):
        language, block, span = match.groups()
        if language == "sh":
            found += split_commands(block)
        elif span and INLINE_COMMAND.match(span):
            found.append(" ".join(span.split()))
    return found


def anchors(path: Path) -> set[str]:
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", path.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
