"""The RPC service on the wire, with the test playing both the client and the team."""

import json
import random
import signal

import pytest

from harness import wait_until
from harness.scripted import (
    ASSISTANT,
    BOS,
    CONTEXT,
    END_THINK,
    EOS,
    THINK,
    USER,
    VOCABULARY,
    coordinator,
    ids_of,
    write_model,
)

CANCELLED, INVALID_ARGUMENT, DEADLINE_EXCEEDED, NOT_FOUND, ALREADY_EXISTS = 1, 3, 4, 5, 6
FAILED_PRECONDITION, OUT_OF_RANGE, UNIMPLEMENTED, INTERNAL = 9, 11, 12, 13
PROMPT = {"prompt": {"text": "a"}}
CHAT = {"messages": [{"role": "user", "content": "hi"}], "thinking": "THINKING_ON"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rpc")
    with coordinator(
        folder, write_model(folder / "m", temperature=0.5), "--aliases", "a,b*"
    ) as running:
        yield running


@pytest.fixture(scope="module")
def team(server):
    return server.team()


@pytest.fixture
def client(server, team):
    return server.client()


def test_unary_calls(client):
    text = "é\0" * 10_000
    ids = client.call("Tokenize", prompt={"text": text})["ids"]
    assert ids == ids_of(text)
    assert client.call("Detokenize", ids=ids)["text"] == text
    chat_ids = client.call("Tokenize", prompt={"chat": CHAT})["ids"]
    assert chat_ids == [BOS, USER, *ids_of("hi"), ASSISTANT, THINK]
    (model,) = client.call("ListModels")["models"]
    assert (model["name"], model["max_context"], model["has_tokenizer"]) == ("m", CONTEXT, True)


def test_models_are_described_as_over_http(server, client):
    (model,) = client.call("ListModels")["models"]
    assert model["aliases"] == ["a", "b*"]
    assert json.loads(model["tokenizer_info"]) == server.http.get("/tokenizer_info").json()


def test_a_check_runs_nothing(client):
    before = client.call("Status")["requests"]
    reply = client.call("Generate", prompt={"text": "abc"}, n=2, check_only=True)
    assert reply["usage"]["prompt_tokens"] == 3
    client.start("Generate", {"prompt": {"text": "a" * CONTEXT}, "check_only": True})
    assert client.expect("END")["status"] == OUT_OF_RANGE
    assert client.call("Status")["requests"] == before


def test_a_check_needs_no_group_with_check_context(tmp_path):
    with coordinator(tmp_path, write_model(tmp_path / "m"), "--check-context", 8) as alone:
        client = alone.client()
        reply = client.call("Generate", prompt={"text": "a" * 7}, check_only=True)
        assert reply["usage"]["prompt_tokens"] == 7
        client.start("Generate", {"prompt": {"text": "a" * 8}, "check_only": True})
        assert client.expect("END")["status"] == OUT_OF_RANGE


def test_generate(client, team):
    client.start("Generate", PROMPT | {"top_logprobs": 1, "max_tokens": 5000})
    submit = team.take()
    assert (submit["temperature"], submit["max_tokens"]) == (0.5, CONTEXT - 1)
    opening = client.expect("REPLY")
    assert (opening["seed"], opening["ids"]) == (submit["seed"], [])
    team.emit(submit, "x", logprobs=[-1], top_ids=[7], top_logprobs=[-0.5], cached_tokens=1)
    chunk = client.expect("REPLY")
    assert (chunk["offset"], chunk["text"], chunk["usage"]) == (0, "x", None)
    assert (chunk["logprobs"], chunk["top_ids"], chunk["top_logprobs"]) == ([-1], [7], [-0.5])
    team.finish(submit, logprobs=[-2], top_ids=[8], top_logprobs=[-1])
    last = client.expect("REPLY")
    assert (last["offset"], last["ids"], last["finish_reason"]) == (1, [EOS], "FINISH_STOP")
    assert (last["usage"]["completion_tokens"], last["usage"]["cached_tokens"]) == (2, 1)
    end = client.expect("END")
    assert (end["status"], end["sequence"]) == (0, 3)


def test_zero_differs_from_not_given(client, team):
    client.start("Generate", PROMPT | {"sampling": {"temperature": 0, "seed": 0}})
    submit = team.take()
    team.finish(submit)
    assert (submit["temperature"], submit["seed"]) == (0, 0)


def test_resuming_anywhere_gives_the_same_text(client, team):
    tokens = [*ids_of("hé"), END_THINK, *ids_of("🐟ST OSTOP")]
    request = {"prompt": {"chat": CHAT}, "stop": ["STOP"], "sampling": {"seed": 5}}
    generator = random.Random(1)
    for _ in range(10):
        replies = []
        ids = []
        while len(ids) < len(tokens):
            call_id = client.start("Generate", request | {"generated_ids": ids})
            assert client.expect("REPLY")["offset"] == len(ids)
            submit = team.take()
            assert (submit["generated_ids"], submit["seed"]) == (ids, 5)
            team.emit(submit, tokens[len(ids) :][: generator.randint(1, 3)])
            replies.append(client.expect("REPLY"))
            ids += replies[-1]["ids"]
            client.send(kind="CANCEL", call_id=call_id)
            assert client.expect("END")["status"] == (CANCELLED if ids != tokens else 0)
            team.expect_cancel(submit)
        assert "".join(reply["reasoning"] for reply in replies) == "hé"
        assert "".join(reply["text"] for reply in replies) == "🐟ST O"
        assert replies[-1]["usage"]["completion_tokens"] == len(tokens)

    # One that had finished needs no team.
    client.start("Generate", request | {"generated_ids": tokens})
    client.expect("REPLY")
    last = client.expect("REPLY")
    assert (last["text"], last["ids"], last["finish_reason"]) == ("", [], "FINISH_STOP")


def test_tokens_merge_while_there_is_no_credit(server, client, team):
    observer = server.client()
    before = observer.call("Status")["generated_tokens"]
    call_id = client.start("Generate", PROMPT, credit=1)
    client.expect("REPLY")
    submit = team.take()
    for letter in "abc":
        team.emit(submit, letter)
    team.emit(submit, "d", finish="FINISH_ERROR", status=INTERNAL, message="NaN")
    wait_until(lambda: observer.call("Status")["generated_tokens"] == before + 4, "the tokens")
    assert client.receive()["kind"] == "KEEPALIVE"
    client.send(kind="CREDIT", call_id=call_id, credit=1)
    assert client.expect("REPLY")["text"] == "abcd"
    end = client.expect("END")
    assert (end["status"], end["message"]) == (INTERNAL, "NaN")


def test_a_client_that_stops_reading_loses_nothing(server, client, team):
    # More replies than ZeroMQ's queues and the sockets hold, so that sends are refused.
    calls, scores = 300, {"logprobs": [-1] * 3, "top_ids": [1] * 60, "top_logprobs": [-1] * 60}
    for _ in range(calls):
        client.start("Generate", PROMPT | {"top_logprobs": 20, "max_tokens": 3 * 70})
    submits = [team.take() for _ in range(calls)]
    client.process.send_signal(signal.SIGSTOP)
    observer = server.client()
    for step in range(70):
        goal = observer.call("Status")["generated_tokens"] + 3 * calls
        output = {"offset": 3 * step, "ids": [97] * 3, **scores}
        output["finish"] = "FINISH_LENGTH" if step == 69 else "FINISH_NONE"
        team.report(
            outputs={"outputs": [output | {"request_id": s["request_id"]} for s in submits]}
        )
        wait_until(lambda n=goal: observer.call("Status")["generated_tokens"] == n, "the step")
    client.process.send_signal(signal.SIGCONT)
    texts, sequences, ended = {}, {}, 0
    while ended < calls:
        message = client.receive()
        call_id = message["call_id"]
        assert message["sequence"] == sequences.get(call_id, 0)
        if message["kind"] == "REPLY":
            sequences[call_id] = message["sequence"] + 1
            texts[call_id] = texts.get(call_id, "") + message["payload"]["text"]
        ended += message["kind"] == "END"
    assert set(texts.values()) == {"a" * 210}
    assert min(sequences.values()) < 71


def test_a_deadline_cancels(client, team):
    client.start("Generate", PROMPT, timeout_ms=200)
    client.expect("REPLY")
    assert client.expect("END")["status"] == DEADLINE_EXCEEDED
    team.expect_cancel(team.take())


def test_cancelling_while_the_prompt_is_tokenised(client):
    call_id = client.start("Tokenize", {"prompt": {"text": "a b " * 2_000_000}})
    client.send(kind="CANCEL", call_id=call_id)
    assert client.expect("END")["status"] == CANCELLED


def test_a_client_that_dies_cancels(client, team):
    client.start("Generate", PROMPT)
    submit = team.take()
    client.kill()
    team.expect_cancel(submit)


def test_call_ids_belong_to_their_connection(server, client, team):
    call_id = client.start("Generate", PROMPT)
    client.expect("REPLY")
    submit = team.take()
    other = server.client()
    other.send(kind="CANCEL", call_id=call_id)
    assert other.call("Status")["open_requests"] == 1
    client.send(kind="CALL", call_id=call_id, method="Generate")
    assert client.expect("END")["status"] == ALREADY_EXISTS
    team.expect_cancel(submit)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({}, INVALID_ARGUMENT, "no prompt"),
        ({"prompt": {"text": [0xFF]}}, INVALID_ARGUMENT, "UTF-8"),
        ({"prompt": {"chat": {"messages": [{"content": [0xFF]}]}}}, INVALID_ARGUMENT, "UTF-8"),
        ({"prompt": {"tokens": {"ids": [-1]}}}, INVALID_ARGUMENT, "token id -1"),
        ({"prompt": {"text": "a" * CONTEXT}}, OUT_OF_RANGE, "context"),
        (PROMPT | {"generated_ids": [2] * CONTEXT}, OUT_OF_RANGE, "context"),
        (PROMPT | {"generated_ids": [VOCABULARY]}, INVALID_ARGUMENT, "generated_ids"),
        (PROMPT | {"generated_ids": [EOS, 2]}, INVALID_ARGUMENT, "past a stop"),
        (PROMPT | {"sampling": {"temperature": None}}, INVALID_ARGUMENT, "nan"),
        (PROMPT | {"stop": [[0xC3]]}, INVALID_ARGUMENT, "stop[0]"),
        (PROMPT | {"top_logprobs": 21}, INVALID_ARGUMENT, "top_logprobs"),
        (PROMPT | {"model": "x" + "é" * 150}, NOT_FOUND, "no model"),
    ],
)
def test_a_bad_request(client, body, status, cause):
    client.start("Generate", body)
    end = client.expect("END")
    assert end["status"] == status
    assert cause in end["message"]


@pytest.mark.parametrize(
    ("envelope", "status"),
    [
        ({"method": "Dance"}, UNIMPLEMENTED),
        ({"method": "Status", "version": 2}, FAILED_PRECONDITION),
        ({"method": "Generate", "payload": [0xFF]}, INVALID_ARGUMENT),
    ],
)
def test_a_bad_envelope(client, envelope, status):
    client.send(kind="CALL", call_id=77, **envelope)
    end = client.expect("END")
    assert (end["call_id"], end["status"]) == (77, status)
