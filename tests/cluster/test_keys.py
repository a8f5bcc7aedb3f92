"""Named keys, their limits and their usage, against a team that the test plays."""

import hashlib
import json
import resource
import subprocess

import httpx
import pytest

from harness import wait_until
from harness.programs import environment, program, run, shoal
from harness.scripted import BOS, PATIENCE, coordinator, write_model

TEXT = "/v1/completions"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("keys") / "model")


def keys(folder, *words, **options):
    return shoal("keys", "--run-dir", folder / "run", *words, **options)


def add(folder, name, *limits):
    return keys(folder, "add", name, *limits).stdout.strip()


def listed(folder):
    return {key["name"]: key for key in json.loads(keys(folder, "list", "--json").stdout)["keys"]}


def post(server, key, **body):
    headers = {"Authorization": f"Bearer {key}"}
    return server.threads.submit(server.http.post, TEXT, json=body, headers=headers)


def code(server, key):
    return post(server, key, prompt="a", max_tokens=0).result().status_code


def refusal(answer, status=429):
    response = answer.result()
    assert response.status_code == status
    return response.json()["error"]["message"], int(response.headers.get("retry-after", 0))


def test_a_key_works_from_add_to_revoke_and_leaves_no_trace(tmp_path, model):
    with coordinator(tmp_path, model, "--log-level", "debug") as server:
        team = server.team()
        key = add(tmp_path, "Ada", "--priority", -3)
        answer = post(server, key, prompt="a private matter", priority=7)
        submit = team.take()
        assert (submit["account"], submit["account_priority"], submit["priority"]) == (1, -3, 7)
        keys(tmp_path, "revoke", "ada")
        assert code(server, key) == 401
        team.finish(submit, "still answered", cached_tokens=4)
        assert answer.result().status_code == 200
        new_key = add(tmp_path, "ada")
        assert (code(server, key), code(server, new_key)) == (401, 200)
    ada = listed(tmp_path)["ada"]
    assert (ada["state"], ada["priority"]) == ("active", -3)
    assert ada["usage"] == {
        "requests": 2,
        "refused": 0,
        "prompt_tokens": 17,
        "cached_tokens": 4,
        "completion_tokens": 15,
    }
    row = keys(tmp_path, "list").stdout.splitlines()[2]
    assert row.split() == ["ada", "active", "-3", "-", "-", "-", "2", "0", "17", "15"]
    files = list(server.run_dir.iterdir())
    assert {file.stat().st_mode & 0o777 for file in files} == {0o600}
    stored = "".join(file.read_text() for file in files)
    for secret in [key, new_key, "private matter", "still answered"]:
        assert secret not in server.log() + stored


def test_keys_and_usage_outlive_a_killed_coordinator(tmp_path, model):
    key = add(tmp_path, "ada")
    for count in [1, 2]:
        with coordinator(tmp_path, model) as server:
            server.team()
            assert code(server, key) == 200
            wait_until(lambda n=count: listed(tmp_path)["ada"]["usage"]["requests"] == n, "usage")
            server.process.kill()
            server.process.wait()


def test_the_files_of_version_1(tmp_path, model):
    ada = {"sha256": hashlib.sha256(b"old").hexdigest(), "created": 1700000000, "revoked": 0}
    ada |= {"priority": 2, "open_requests": 3, "requests_per_minute": 40, "tokens_per_minute": 500}
    usage = {"requests": 1, "refused": 2, "prompt_tokens": 3, "cached_tokens": 4}
    usage["completion_tokens"] = 5
    (tmp_path / "run").mkdir()
    for name, content in [("api_keys.json", ada), ("usage.json", usage)]:
        text = json.dumps({"version": 1, "keys": {"ada": content}}, indent=1)
        (tmp_path / "run" / name).touch(0o600)
        (tmp_path / "run" / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    with coordinator(tmp_path, model) as server:
        server.team()
        assert code(server, "old") == 200
    del ada["sha256"], ada["revoked"]
    usage |= {"requests": 2, "prompt_tokens": 4}
    assert listed(tmp_path)["ada"] == ada | {"name": "ada", "state": "active", "usage": usage}


def test_a_keys_own_limits(tmp_path, model):
    with coordinator(tmp_path, model) as server:
        team = server.team()
        key = add(tmp_path, "narrow", "--open-requests", 1)
        held = post(server, key, prompt="a")
        submit = team.take()
        message, wait = refusal(post(server, key, prompt="b"))
        assert ("its limit is 1" in message, wait) == (True, 1)
        assert "at once (1)" in refusal(post(server, key, prompt=["b", "c"]), 400)[0]
        assert code(server, server.api_key) == 200
        team.finish(submit)
        assert held.result().status_code == code(server, key) == 200

        key = add(tmp_path, "rare", "--requests-per-minute", 1)
        assert code(server, key) == 200
        message, wait = refusal(post(server, key, prompt="a"))
        assert "1 requests a minute" in message
        assert 30 < wait <= 60
        keys(tmp_path, "set", "rare", "--requests-per-minute", 0)
        assert code(server, key) == 200

        key = add(tmp_path, "brief", "--tokens-per-minute", 10)
        held = post(server, key, prompt="a" * 20, max_tokens=100)
        team.finish(team.take(), "b" * 29)
        assert held.result().status_code == 200
        message, wait = refusal(post(server, key, prompt="a"))
        assert "10 tokens a minute" in message
        assert 216 < wait <= 246  # 41 tokens are to drain, at one in 6 s
    assert [key["usage"]["refused"] for key in listed(tmp_path).values()] == [0, 1, 1, 1]


def test_resumed_tokens_grammars_and_echoes_count_against_the_limits(tmp_path, model):
    with coordinator(tmp_path, model, "--max-open-tokens", 900) as server:
        team = server.team()
        client = server.client()
        key = add(tmp_path, "brief", "--tokens-per-minute", 10)
        client.start(
            "Generate", {"prompt": {"text": "a"}, "generated_ids": [97] * 500}, api_key=key
        )
        submit = team.take()
        assert "10 tokens a minute" in refusal(post(server, key, prompt="a"))[0]
        assert "501 tokens of prompts" in refusal(post(server, server.api_key, prompt="a" * 500))[0]
        team.finish(submit)
        wait_until(lambda: not server.client().call("Status")["open_requests"], "its end")

        schema = {"name": "s", "schema": {"const": "x" * 200}}
        form = {"type": "json_schema", "json_schema": schema}
        answer = post(server, server.api_key, prompt="a", response_format=form)
        assert "--max-open-tokens" in refusal(answer, 400)[0]
        answer = server.post("/v1/responses", input="a", metadata={"note": "x" * 4000})
        assert "--max-open-tokens" in refusal(answer, 400)[0]
        answer = post(server, server.api_key, prompt=[BOS] * 200, echo=True)
        assert "--max-open-tokens" in refusal(answer, 400)[0]


@pytest.mark.parametrize(("flag", "limit"), [("--max-open-requests", 8), ("--max-open-tokens", 16)])
def test_a_flood_leaves_places_for_other_keys(tmp_path, model, flag, limit):
    flood = add(tmp_path, "flood")
    with coordinator(tmp_path, model, flag, limit) as server:
        team = server.team()
        client = server.client()
        held = post(server, flood, prompt=["ab"] * 6)
        submits = [team.take() for _ in range(6)]
        message, wait = refusal(post(server, flood, prompt="ab"))
        assert (f"{limit // 4} are kept for other keys" in message, wait) == (True, 1)
        for priority in [-1, 1]:
            client.start("Generate", {"prompt": {"text": "ab"}, "priority": priority})
            client.expect("REPLY")
            submit = team.take()
            assert (submit["account"], submit["priority"]) == (0, priority)
        client.start("Generate", {"prompt": {"text": "ab"}})
        end = client.expect("END")
        assert (end["status"], end["retry_after_ms"]) == (8, 1000)
        for submit in submits:
            team.finish(submit)
        assert held.result().status_code == code(server, flood) == 200
        assert flag in refusal(post(server, flood, prompt=["ab"] * 9), 400)[0]


def test_a_damaged_file_changes_nothing(tmp_path, model):
    key = add(tmp_path, "ada")
    file = tmp_path / "run" / "api_keys.json"
    whole = file.read_text()
    with coordinator(tmp_path, model) as server:
        server.team()
        file.write_text(whole[:50])
        assert code(server, key) == 200
        assert "the keys stay as they were" in server.log()
    for text, cause in [
        (whole[:50], "api_keys.json, line"),
        (whole.replace('"version": 1', '"version": 2'), "has version 2"),
        (whole.replace('"sha256": "', '"sha256": "0'), "key 'ada': `sha256`"),
        (whole.replace('"open_requests": 0', '"open_requests": "9"'), "`open_requests`"),
    ]:
        file.write_text(text)
        assert cause in keys(tmp_path, "add", "bob", check=False).stderr
        assert file.read_text() == text
    file.write_text(whole)
    file.chmod(0o666)
    words = ["--model", model, "--run-dir", file.parent, "--http", "127.0.0.1:0"]
    result = run(program("shoal-coordinator"), *words, check=False, timeout=PATIENCE)
    assert "other users can change" in result.stderr


def test_a_revocation_counts_even_if_the_first_read_of_it_fails(tmp_path, model):
    key = add(tmp_path, "ada")
    with coordinator(tmp_path, model) as server:
        server.team()
        # The start still opens files, until the loop has published itself and turned again.
        wait_until((server.run_dir / "cluster.json").exists, "cluster.json")
        assert server.http.get("/health").status_code == 200
        pid = server.process.pid
        limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        keys(tmp_path, "revoke", "ada")
        wait_until(lambda: "the keys stay as they were" in server.log(), "the failed read")
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
        wait_until(lambda: code(server, key) == 401, "the revocation", pause=0.1)


def test_a_write_that_fails_loses_nothing(tmp_path, model):
    key = add(tmp_path, "ada")
    no_room = ["bash", "-c", 'trap "" XFSZ; ulimit -f 0; exec "$@"', "-", program("shoal")]
    result = run(*no_room, "keys", "add", "bob", "--run-dir", tmp_path / "run", check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert "cannot write" in result.stderr
    assert list(listed(tmp_path)) == ["default", "ada"]

    obstacle = tmp_path / "run" / "usage.json.new"
    obstacle.mkdir()
    with coordinator(tmp_path, model) as server:
        server.team()
        assert code(server, key) == 200
        wait_until(lambda: "usage is counted, but not stored" in server.log(), "the warning")
        obstacle.rmdir()
    assert listed(tmp_path)["ada"]["usage"]["requests"] == 1


def test_keys_added_at_once_are_all_kept(tmp_path):
    words = [program("shoal"), "keys", "--run-dir", tmp_path / "run", "add"]
    adders = [
        subprocess.Popen([*words, f"k{n}"], stdout=subprocess.DEVNULL, env=environment())
        for n in range(12)
    ]
    assert [adder.wait(PATIENCE) for adder in adders] == [0] * 12
    assert len(listed(tmp_path)) == 13


def test_named_keys_count_where_none_is_needed(tmp_path, model):
    key = add(tmp_path, "ada")
    with coordinator(tmp_path, model, "--no-api-key") as server:
        server.team()
        assert code(server, key) == code(server, "anything") == 200
        body = {"prompt": "a", "max_tokens": 0}
        assert httpx.post(server.url + TEXT, json=body, trust_env=False).status_code == 200
    assert [key["usage"]["requests"] for key in listed(tmp_path).values()] == [2, 1]


def test_mistakes_are_named(tmp_path):
    key = add(tmp_path, "ada")
    for words, cause in [
        ([], "say add, set, list, revoke or share"),
        (["add"], "give the key's name"),
        (["add", "ADA"], "'ada' already"),
        (["add", "two words"], "ASCII letters"),
        (["add", "x" * 65], "up to 64"),
        (["revoke", "default"], "the cluster's own key"),
        (["revoke", key], "no key has that name"),
        (["set", "ada"], "a limit to set"),
    ]:
        result = keys(tmp_path, *words, check=False)
        assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
        assert key not in result.stderr
