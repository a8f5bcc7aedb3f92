"""libshoal as its users get it. tests/unit/client/ covers its behaviour call by call."""

import json
import re
import shutil
import sys

import pytest

from harness import BUILD_DIR, ROOT, run, serve
from harness.library import joined, replies_to
from harness.programs import need_installable_build

EXAMPLES = ROOT / "client/examples"
STRICT = "-Wall -Wextra -Werror"
QUESTIONS = ["What is 2 + 2?", "Say hello in French."]


@pytest.fixture(scope="module")
def cluster(smollm2):
    with serve(smollm2, "--precision", "exact") as started:
        yield started


@pytest.fixture(scope="module")
def answers(cluster):
    def answer(question):
        messages = [{"role": "user", "content": question}]
        reply = cluster.post(
            "/v1/chat/completions", messages=messages, temperature=0, max_tokens=32
        )
        return reply["choices"][0]["message"]["content"] + "\n"

    return [answer(question) for question in QUESTIONS]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installed library, moved after its installation."""
    need_installable_build()
    if not shutil.which("cc"):
        pytest.skip("needs a compiler")
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", BUILD_DIR, "--prefix", folder / "first", "--component", "client")
    return (folder / "first").rename(folder / "moved")


def library_folder(prefix):
    return next(prefix.rglob("libshoal.so")).parent


def ask(cluster, prefix, *command):
    found = {"SHOAL_RUN_DIR": str(cluster.run_dir), "LD_LIBRARY_PATH": str(library_folder(prefix))}
    return run(*command, env=found).stdout


def test_exports_are_the_api_and_nothing_else():
    listing = run("nm", "-D", "--defined-only", BUILD_DIR / "lib/libshoal.so").stdout
    headers = [ROOT / "client/include/shoal/client.h", ROOT / "common/public/shoal/status.h"]
    text = "".join(header.read_text() for header in headers)
    declared = re.findall(r"^SHOAL_API [^(]*?(shoal_\w+)\(", text, re.MULTILINE)
    exported = {line.split()[-1] for line in listing.splitlines()}
    assert exported == {"SHOAL_1", *(f"{name}@@SHOAL_1" for name in declared)}


def test_the_examples_build_by_cmake(cluster, answers, prefix, tmp_path):
    flags = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_C_FLAGS={STRICT} -pedantic"]
    run("cmake", "-GNinja", "-S", EXAMPLES, "-B", tmp_path, *flags, f"-DCMAKE_CXX_FLAGS={STRICT}")
    run("cmake", "--build", tmp_path)
    assert ask(cluster, prefix, tmp_path / "stream", *QUESTIONS) == "".join(answers)
    output = ask(cluster, prefix, tmp_path / "choices", "Name a fish.", "Name a bird.")
    objects = json.loads("[" + re.sub(r"}\s*{", "},{", output) + "]")
    assert [list(answer) for answer in objects] == [["name"]] * 6


def test_the_manuals_program_builds_by_pkg_config(cluster, prefix, tmp_path):
    source, binary = tmp_path / "ask.c", tmp_path / "ask"
    source.write_text((ROOT / "docs/client.md").read_text().split("```c\n")[1].split("```")[0])
    path = {"PKG_CONFIG_PATH": str(library_folder(prefix) / "pkgconfig")}
    flags = run("pkg-config", "--cflags", "--libs", "shoal", env=path).stdout.split()
    run("cc", *STRICT.split(), source, "-o", binary, *flags)
    before = cluster.status()["generated_tokens"]
    assert ask(cluster, prefix, binary).strip()
    assert 0 < cluster.status()["generated_tokens"] - before <= 16


def test_a_program_of_another_release_runs_on_this_library(cluster, answers, prefix, tmp_path):
    """Its messages lack the fields from 90 on and begin with one more, so every struct differs."""
    text = (prefix / "share/shoal/shoal.proto").read_text()
    text = re.sub(r"(?m)^.* = (9\d|10\d);.*\n", "", text)
    text = re.sub(r"(?m)^message \w+ {$", r"\g<0> repeated bytes novelty = 500;", text)
    headers = shutil.copytree(prefix / "include/shoal", tmp_path / "shoal")
    (headers / "shoal.proto").write_text(text)
    run("protoc-c", f"--proto_path={headers}", f"--c_out={headers}", "shoal.proto")
    sources = [EXAMPLES / "stream.c", ROOT / "client/methods.c", headers / "shoal.pb-c.c"]
    libraries = [f"-L{library_folder(prefix)}", "-lshoal", "-lprotobuf-c"]
    run("cc", f"-I{tmp_path}", *sources, "-o", tmp_path / "stream", *libraries)
    assert ask(cluster, prefix, tmp_path / "stream", QUESTIONS[0]) == answers[0]


def test_the_python_example_needs_only_the_proto_file(cluster, answers, tmp_path):
    pytest.importorskip("zmq")
    run("protoc", f"--proto_path={ROOT / 'proto'}", f"--python_out={tmp_path}", "shoal.proto")
    command = [sys.executable, EXAMPLES / "ask.py", cluster.run_dir / "cluster.json", QUESTIONS[0]]
    assert run(*command, env={"PYTHONPATH": str(tmp_path)}).stdout == answers[0]


def test_sampling_and_scores_are_those_of_http(cluster):
    sampling = {"temperature": 1.25, "seed": 3, "min_p": 0.015625, "repetition_penalty": 1.25}
    sampling |= {"presence_penalty": 0.5, "frequency_penalty": 0.25}
    shared = {"n": 2, "max_tokens": 8, "min_tokens": 8}
    body = sampling | shared | {"logit_bias": {"260": 3}, "return_token_ids": True}
    whole = cluster.post("/v1/completions", prompt="The sea is", echo=True, logprobs=0, **body)
    request = shared | {"prompt": {"text": "The sea is"}, "prompt_logprobs": True}
    request["sampling"] = sampling | {"bias_ids": [260], "bias_values": [3]}
    replies = replies_to(cluster.run_dir, request)
    for index, choice in enumerate(whole["choices"]):
        assert joined(replies, "ids", index) == choice["token_ids"]
        scores = replies[1]["prompt_scores"]["logprobs"] + joined(replies, "logprobs", index)
        assert scores == pytest.approx(choice["logprobs"]["token_logprobs"][1:], abs=1e-5)


def test_a_tool_call_after_a_tool_result_is_that_of_http(cluster):
    parameters = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}}}
    parameters |= {"required": ["unit"], "additionalProperties": False}
    function = {"name": "heat", "strict": True, "parameters": parameters}
    tools = [{"type": "function", "function": function}]
    earlier = {"name": "heat", "arguments": '{"unit": "C"}'}

    def messages(call):
        return [
            {"role": "user", "content": "How warm?"},
            {"role": "assistant", "content": "", "tool_calls": [{"id": "c1"} | call]},
            {"role": "tool", "content": "20", "tool_call_id": "c1"},
        ]

    body = {"tools": tools, "tool_choice": {"function": {"name": "heat"}}, "seed": 1}
    body |= {"messages": messages({"function": earlier}), "parallel_tool_calls": False}
    whole = cluster.post("/v1/chat/completions", temperature=0, **body)
    chat = {"messages": messages(earlier), "tools": json.dumps(tools), "one_tool_call": True}
    chat |= {"tool_choice": "TOOLS_NAMED", "tool_name": "heat"}
    request = {"prompt": {"chat": chat}, "sampling": {"temperature": 0, "seed": 1}}
    replies = replies_to(cluster.run_dir, request)
    (call,) = whole["choices"][0]["message"]["tool_calls"]
    pieces = joined(replies, "tool_calls")
    assert (pieces[0]["id"], pieces[0]["name"]) == (call["id"], "heat")
    assert "".join(piece["arguments"] for piece in pieces) == call["function"]["arguments"]
    assert replies[-1]["usage"]["prompt_tokens"] == whole["usage"]["prompt_tokens"]
