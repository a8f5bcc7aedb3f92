"""Every command of the manual is run, as it stands there, unless a table here says otherwise."""

import contextlib
import importlib.util
import re
import shutil

import pytest
from manual import PAGES, commands_in, split_commands, text_of
from reader import check_out, reading

from harness import LONG, ROOT
from harness.hosts import make_hosts
from harness.slurm import make_slurm

# Whole commands that nothing here can run.
NOT_RUN = {
    "needs a GPU": r"(cd tests && \S+|python) -m bench( \[SECTION...\]|( [a-z-]+)*)"
    r"|(build/tests/bin/)?kernel_cases (?!--cpu).*",
    "runs this test": r"tests/run|FUZZ_SECONDS=\d+ \.ci/sanitize \S+",
    "needs a login node": r"ssh -N .*",
    "is another project's client": r"claude|(\S+=\S+ )*(aider|lm_eval|guidellm) (?s:.*)",
}
# Commands that are skipped where something is missing.
NEEDS = {
    r"micromamba|shoal-libraries": lambda: shutil.which("micromamba"),
    r"llama_cpp": lambda: shutil.which("llama-bench"),
    r"reference\.(make_|cut_)": lambda: importlib.util.find_spec("torch"),
    r"bench\.masks": (ROOT.parent / "shared/data/deepseek-v4").exists,
    r"\.mp4": lambda: shutil.which("ffmpeg"),
}
OWN_URL = '$(shoal env | grep -om1 "http://[0-9.:]*")'
# What a reader would fill in, and what the test's hosts have not got.
FILLED_IN = {
    " --gpus-per-node 8": "",
    "--interface ib0": "--interface eth1",
    "http://other:8000": OWN_URL,
    "http://127.0.0.1:8000": OWN_URL,
    "export OPENAI_API_KEY=...": 'eval "$(shoal env)"',
    "SHOAL_KEY=...": "SHOAL_KEY=$(shoal keys add guest)",
    "SHOAL_API_KEY=shoal-...": "SHOAL_API_KEY=$(env -u SHOAL_RUN_DIR shoal keys add guest)",
    "/project/shoal": "$(mkdir -p ~/project && echo ~/project)",
    "~/shoal-libraries": "$(dirname ~)/shoal-libraries",  # here, home is the checkout
    "kill -USR1 PID": "kill -USR1 $FIRST_SERVER",
    "answers.jsonl --serve": "answers-$$.jsonl --serve",  # or else no line would be left
    "--aspect-ratio 9:16": "--size 64x96",
    'size="1344x768"': 'size="64x64"',
    "PATH/TO/llama-bench": "$(which llama-bench)",
    "LLAMA_CPP/bin": "$(dirname $(which llama-bench))",
}
VARIABLES = {
    "running.md": {"SHOAL_INTERFACE": "eth0"},
    "compatibility.md": {"SHOAL_INTERFACE": "eth0"},
    "verify.md": {"SHOAL_CHECKS": "reference,fluency", "SHOAL_LONG_TOKENS": "256"},
    "video.md": {"SHOAL_SIZE": "64x64", "SHOAL_INFERENCE_STEPS": "3"},
}
TRAINED = "running.md", "verify.md"  # MODEL is SmolLM2 there
BENCHMARKS = "performance.md"  # a test for each command
QUICK = "http-api.md", "security.md", "agents.md"

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")


def is_run(command):
    return not any(re.fullmatch(pattern, command) for pattern in NOT_RUN.values())


def has_what_it_needs(command):
    return all(is_there() for pattern, is_there in NEEDS.items() if re.search(pattern, command))


def cases():
    for page in PAGES:
        commands = list(filter(is_run, commands_in(text_of(page))))
        if page == BENCHMARKS:
            for command in dict.fromkeys(commands):
                yield pytest.param(page, [command], id=f"{page}: {command}", marks=LONG)
        elif commands:
            yield pytest.param(page, commands, id=page, marks=() if page in QUICK else LONG)


def follow(page, commands, folder):
    everything = "\n".join(commands)
    home = folder / "home"
    check_out(home, built=not re.search(r"deploy/quickstart|cmake --preset", everything))
    with contextlib.ExitStack() as stack:
        slurm = None
        if re.search(r"--hostfile|--slurm", everything):
            slurm = stack.enter_context(make_slurm(stack.enter_context(make_hosts())))
        reader = stack.enter_context(reading(home, VARIABLES.get(page, {}), slurm))
        reader.trained = page in TRAINED
        for command in commands:
            for written, typed in FILLED_IN.items():
                command = command.replace(written, typed)
            reader.type(command)


@pytest.mark.parametrize(("page", "commands"), list(cases()))
def test_the_commands_of(page, commands, tmp_path):
    follow(page, [command for command in commands if has_what_it_needs(command)], tmp_path)
    if left_out := [command for command in commands if not has_what_it_needs(command)]:
        pytest.skip(f"the rest ran, but this host lacks what these need: {left_out}")


def test_the_commands_that_a_start_prints(tmp_path):
    check_out(tmp_path / "home", built=True)
    with reading(tmp_path / "home", {"SHOAL_MAX_CONTEXT": "64"}, None) as reader:
        reader.type("shoal serve MODEL")
        printed = "\n".join(re.findall(r"(?m)^  (.*)", reader.servers_output()))
        chat, variables, request = split_commands(printed)
        assert "--json" not in request, "the curl of Enterprise Linux 8 and 9 lacks it"
        for command in chat, variables, f"{request} | grep chat.completion":
            reader.type(command)


def test_a_new_command_is_found_and_run(tmp_path):
    page = "Try:\n\n```sh\nshoal --version   # first\nshoal check \\\n  'no\nsuch'\n```\n"
    commands = list(filter(is_run, commands_in(page + "Or `pytest -m\ngpu`, or `shoal serve`.")))
    assert commands == ["shoal --version", "shoal check \\\n  'no\nsuch'", "pytest -m gpu"]
    with pytest.raises(AssertionError, match="such'` exited with 1"):
        follow("new.md", commands, tmp_path)


def test_the_tables_hold_nothing_that_the_manual_has_dropped():
    commands = [command for page in PAGES for command in commands_in(text_of(page))]
    for pattern in NOT_RUN.values():
        assert any(re.fullmatch(pattern, command) for command in commands), pattern
    assert [text for text in FILLED_IN if text not in "\n".join(commands)] == []
    assert {*VARIABLES, *TRAINED, *QUICK} <= set(PAGES)
