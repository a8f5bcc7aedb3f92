"""`shoal bench`, and a rehearsal of the script that makes the published figures."""

import json
import sys

import pytest

from bench import models
from harness import BUILD_DIR, ROOT, run, serve
from harness.measuring import bench

SHORT = ["--input-tokens", 40, "--output-tokens", 6]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    model = models.write_model(tmp_path_factory.mktemp("m") / "m", "qwen3_moe", models.QWEN3_SMALL)
    with serve(model, "--random-weights", "--threads", 1, "--cache-tokens", "8K") as running:
        yield running


def test_totals_are_the_clusters_own(cluster, tmp_path):
    before = cluster.status()
    table = cluster.shoal("bench", *SHORT, "--concurrency", 3, "--save", tmp_path / "f").stdout
    figures, after = json.loads((tmp_path / "f").read_text()), cluster.status()
    assert figures["requests"] == after["requests"] - before["requests"] == 12
    assert figures["input_tokens"] == after["prompt_tokens"] - before["prompt_tokens"] == 12 * 40
    assert figures["output_tokens"] == after["generated_tokens"] - before["generated_tokens"] == 72
    assert figures["output_tokens_per_second"] == pytest.approx(72 / figures["seconds"])
    # No more than three were ever open.
    assert 12 * figures["request_ms"]["mean"] <= 3 * 1e3 * figures["seconds"]
    assert 0 < figures["first_token_ms"]["mean"] <= figures["request_ms"]["mean"]
    assert "time to first token" in table


def test_prompts_repeat_only_with_the_seed(cluster):
    first = bench(cluster, "--input-tokens", 300, "--output-tokens", 1)
    again = bench(cluster, "--input-tokens", 300, "--output-tokens", 1, "--seed", first["seed"])
    fresh = bench(cluster, "--input-tokens", 300, "--output-tokens", 1)
    assert first["cached_tokens"] == fresh["cached_tokens"] == 0
    assert again["cached_tokens"] > 1000
    assert first["per_token_ms"] is None


def test_arrivals_keep_to_the_rate(cluster):
    flags = ["--input-tokens", 1, "--output-tokens", 1, "--seed", 1]
    figures = bench(cluster, *flags, "--rate", 200, "--requests", 101)
    assert figures["failed"] == 0
    assert figures["seconds"] > 0.35  # 100 pauses of 5 ms, give or take 50


def test_a_workload_is_read_as_people_save_it(cluster, tmp_path):
    lines = [
        {"prompt": [1, 2, 3], "max_tokens": 2},
        {"input_tokens": 50.0},
        {"prompt": 'café "\n', "max_tokens": 3},
    ]
    text_tokens = len(cluster.post("/tokenize", prompt=lines[2]["prompt"])["tokens"])
    clean = "\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    for text in (clean, "\ufeff" + clean.replace("\n", "\r\n \r\n") + "\r\n\r\n"):
        (tmp_path / "load.jsonl").write_bytes(text.encode())
        figures = bench(cluster, "--workload", tmp_path / "load.jsonl", "--output-tokens", 7)
        assert (figures["input_tokens"], figures["output_tokens"]) == (53 + text_tokens, 12)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n\n", "holds no request"),
        (b'{"prompt": "a"}\n\n{"prompt": ', "line 3"),
        (b"[1]", "not a JSON object"),
        (b'{"max_tokens": 3}', "one of prompt, messages and input_tokens"),
        (b'{"input_tokens": 1.5}', "whole number"),
        (b'{"prompt": ["a", "b"]}', "more than one answer"),
        ('{"prompt": "a"}'.encode("utf-16"), "UTF-16"),
    ],
)
def test_a_bad_workload_names_its_fault(cluster, tmp_path, content, cause):
    (tmp_path / "load.jsonl").write_bytes(content)
    result = cluster.shoal("bench", "--workload", tmp_path / "load.jsonl", check=False)
    assert result.returncode == 1
    assert cause in result.stderr


def test_failed_requests_are_counted_and_fail_the_command(cluster, tmp_path):
    (tmp_path / "load.jsonl").write_text('{"input_tokens": 9000}\n{"input_tokens": 9}')
    result = cluster.shoal("bench", "--workload", tmp_path / "load.jsonl", "--json", check=False)
    figures = json.loads(result.stdout)
    assert (result.returncode, figures["failed"], figures["input_tokens"]) == (1, 1, 9)
    assert "maximum context length" in result.stderr

    result = cluster.shoal("bench", "--output-tokens", 7000, "--timeout", 0.02, check=False)
    assert "4 of 4 requests failed; the first: it was not done within --timeout" in result.stderr


def test_the_figures_script_names_what_this_host_lacks(tmp_path):
    script = [sys.executable, "-m", "bench", "--out", tmp_path, "decode", "llama.cpp"]
    run(*script, env={"PYTHONPATH": str(ROOT / "tests"), "PATH": str(tmp_path)})
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert [figure["measured"] for figure in figures] == [
        "not run: it needs a GPU",
        "not run: it needs llama-bench on PATH",
    ]


def test_the_figures_script_rehearses_on_the_cpu(tmp_path):
    sections = ["decode", "prefill", "long", "rank", "qwen", "streamed", "video", "clip"]
    script = [sys.executable, "-m", "bench", "--rehearse", "--out", tmp_path, *sections]
    run(*script, env={"PYTHONPATH": str(ROOT / "tests"), "SHOAL_BUILD_DIR": str(BUILD_DIR)})
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert {figure["section"] for figure in figures} == set(sections)
    assert "× the floor" in (tmp_path / "figures.md").read_text()
