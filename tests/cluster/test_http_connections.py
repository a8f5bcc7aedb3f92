"""Clients that leave, stall, pipeline or crowd in, against a team that the test plays."""

import json
import socket
import struct
from http.client import HTTPResponse

import pytest

from harness import wait_until
from harness.scripted import PATIENCE, coordinator, ids_of, write_model


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("connections")
    with coordinator(folder, write_model(folder / "model"), "--no-api-key") as running:
        yield running


@pytest.fixture(scope="module")
def team(server):
    return server.team(max_context=1 << 20)


@pytest.fixture(scope="module")
def client(server, team):
    return server.client()


def encode(route="/v1/completions", version="1.1", **body):
    text = json.dumps(body)
    return f"POST {route} HTTP/{version}\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()


def connect(server, request):
    connection = socket.socket()
    connection.settimeout(PATIENCE)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    connection.connect((server.http.base_url.host, server.http.base_url.port))
    connection.sendall(request)
    return connection


def read_reply(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return response.read().decode()


def read_to_end(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b"")).decode()


@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.parametrize("phase", ["queued", "decoding"])
@pytest.mark.parametrize("stream", [False, True])
def test_leaving_cancels(server, team, client, stream, phase, reset):
    with connect(server, encode(prompt=["a", "b"], stream=stream)) as connection:
        submits = [team.take(), team.take()]
        if phase == "decoding":
            team.emit(submits[0], "x")
            assert not stream or connection.recv(1 << 16).startswith(b"HTTP/1.1 200")
        if reset:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    for submit in submits:
        team.expect_cancel(submit)
    assert client.call("Status")["open_requests"] == 0


def test_leaving_while_the_prompt_is_tokenised(server, team, client):
    connect(server, encode("/tokenize", prompt="a b " * 200_000)).close()
    assert server.post("/tokenize", prompt="a b " * 400_000).result().json()["count"] == 1_600_000


def test_a_million_token_prompt(server, team):
    prompt = [n % 256 for n in range(1_000_000)]
    answer = server.post("/v1/completions", prompt=prompt)
    submit = team.take()
    assert submit["prompt_ids"] == prompt
    team.finish(submit)
    assert answer.result().json()["usage"]["prompt_tokens"] == len(prompt)


def test_pipelined_requests_are_answered_in_order(server, team):
    with connect(server, encode(prompt="a", stream=True)) as connection:
        submit = team.take()
        connection.sendall(encode("/tokenize", "1.0", prompt="b"))
        team.emit(submit, "x")
        team.finish(submit, "y")
        text = read_to_end(connection)
    assert text.index("[DONE]") < text.index('"tokens":[98]')


def test_a_stream_over_http_1_0(server, team):
    with connect(server, encode(version="1.0", prompt="a", stream=True)) as connection:
        team.finish(team.take(), "x")
        assert read_to_end(connection).endswith("}\n\ndata: [DONE]\n\n")


def test_a_stalled_reader_gets_merged_events_and_delays_nobody(server, team, client):
    rounds, burst = 40, 500
    scores = {"logprobs": [-1.1] * burst, "top_ids": list(range(20)) * burst}
    scores["top_logprobs"] = [-1.1] * 20 * burst
    body = {"prompt": "a", "stream": True, "max_tokens": rounds * burst + 1, "logprobs": 20}
    with connect(server, encode(return_tokens_as_token_ids=True, **body)) as stalled:
        submit = team.take()
        for _ in range(rounds):  # about 10 MB of events, more than sockets hold
            team.emit(submit, "x" * burst, **scores)
            answer = server.post("/v1/completions", prompt="b")
            team.finish(team.take(), "y")
            assert answer.result().json()["choices"][0]["text"] == "y"
        team.emit(submit, "", finish="FINISH_LENGTH")
        events = read_reply(stalled).split("\n\n")
    choices = [json.loads(e[6:])["choices"][0] for e in events if e.startswith("data: {")]
    assert "".join(choice["text"] for choice in choices) == "x" * rounds * burst
    offsets = [offset for choice in choices for offset in choice["logprobs"]["text_offset"]]
    assert offsets == list(range(rounds * burst))
    assert len(choices) < rounds


def test_many_streams_each_get_their_own_tokens(server, team, client):
    connections = [connect(server, encode(prompt=str(n), stream=True)) for n in range(500)]
    submits = [team.take() for _ in connections]
    outputs = [
        {
            "request_id": submit["request_id"],
            "ids": [*submit["prompt_ids"], *ids_of("!")],
            "finish": "FINISH_LENGTH",
        }
        for submit in submits
    ]
    team.report(outputs={"outputs": outputs})
    for n, connection in enumerate(connections):
        with connection:
            assert f'"text":"{n}!"' in read_reply(connection)
    wait_until(lambda: client.call("Status")["open_requests"] == 0, "the requests to close")
