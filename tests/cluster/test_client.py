"""libshoal as its users get it. tests/unit/client/ covers its behaviour call by call."""

import re
import shutil

import pytest

from harness import BUILD_DIR, ROOT, program, run, serve


@pytest.fixture(scope="module")
def cluster(smollm2):
    with serve(smollm2, "--ranks", 2, "--precision", "exact") as started:
        yield started


def test_exports_are_the_api_and_nothing_else():
    listing = run("nm", "-D", "--defined-only", BUILD_DIR / "lib/libshoal.so").stdout
    exported = set(re.findall(r" [TDRB] (\w+)", listing))
    headers = [ROOT / "client/include/shoal/client.h", ROOT / "common/public/shoal/status.h"]
    text = "".join(header.read_text() for header in headers)
    declared = set(re.findall(r"^SHOAL_API [^(]*?(\w+)\(", text, re.MULTILINE))
    assert {name for name in exported if not name.startswith("shoal__")} == declared
    assert "shoal__generate_request__descriptor" in exported


def test_the_example_gets_the_answers_of_http(cluster):
    questions = ["What is 2 + 2?", "Name three fish.", "Say hello in French."]
    expected = ""
    for question in questions:
        messages = [{"role": "user", "content": question}]
        reply = cluster.post(
            "/v1/chat/completions", messages=messages, temperature=0, max_tokens=32
        )
        expected += reply["choices"][0]["message"]["content"] + "\n"
    variables = {"SHOAL_RUN_DIR": str(cluster.run_dir)}
    assert run(program("example-stream"), *questions, env=variables).stdout == expected


def test_the_manuals_program_builds_against_an_installed_library(cluster, tmp_path):
    if not (BUILD_DIR / "cmake_install.cmake").exists() or not shutil.which("cc"):
        pytest.skip("needs the whole build folder and a compiler")
    if "SHOAL_SANITIZE:STRING=\n" not in (BUILD_DIR / "CMakeCache.txt").read_text():
        pytest.skip("a library built with sanitizers needs a program built with them")
    run("cmake", "--install", BUILD_DIR, "--prefix", tmp_path, "--component", "client")
    source, binary, library = tmp_path / "ask.c", tmp_path / "ask", tmp_path / "lib"
    manual = (ROOT / "docs/client.md").read_text()
    source.write_text(manual.split("```c\n")[1].split("```")[0])
    flags = [f"-I{tmp_path}/include", f"-L{library}", f"-Wl,-rpath,{library}"]
    flags += re.findall(r" (-l[\w-]+)", manual)
    run("cc", "-Wall", "-Wextra", "-Werror", source, "-o", binary, *flags)

    before = cluster.status()["generated_tokens"]
    assert run(binary, env={"SHOAL_RUN_DIR": str(cluster.run_dir)}).stdout.strip()
    assert 0 < cluster.status()["generated_tokens"] - before <= 16
