"""A real cluster under a crowd of clients, many of whom walk away.

SHOAL_TEST_LONG=1 adds the forms with 100,000 requests; -s shows their figures."""

import asyncio
import collections
import itertools
import json
import random
import socket
import struct

import pytest

from harness import LONG, serve, wait_until
from harness.accounting import descriptors, is_sanitized, memory_bytes
from harness.tiny import VOCABULARY, tokens_of

ROOM = 24
MIB = 1 << 20


async def ask(cluster, key, lengths, draw):
    """Gives "answered", "refused" or "left"."""
    prompt = [draw.randrange(VOCABULARY) for _ in range(draw.randint(1, 40))]
    body = {"prompt": prompt, "max_tokens": draw.randint(*lengths), "ignore_eos": True}
    body |= {"stream": draw.random() < 0.5, "stream_options": {"include_usage": True}}
    text = json.dumps(body | {"priority": draw.randint(-1, 1)})
    request = f"POST /v1/completions HTTP/1.0\r\nx-api-key: {key}\r\n"
    request += f"Content-Length: {len(text)}\r\n\r\n{text}"
    leaving = draw.choice(["no", "no", "no", "while sending", "while waiting", "on the first byte"])
    url = cluster.http.base_url
    reader, writer = await asyncio.open_connection(url.host, url.port)
    try:
        writer.write(request.encode()[: -9 if leaving == "while sending" else None])
        if leaving == "no":
            reply = await asyncio.wait_for(reader.read(), 300)
            if reply.split()[1] == b"429":
                assert b"\r\nRetry-After: 1\r\n" in reply
                return "refused"
            assert reply.split()[1] == b"200", reply
            assert f'"completion_tokens":{body["max_tokens"]},'.encode() in reply, reply
            return "answered"
        if leaving == "on the first byte":
            await asyncio.wait_for(reader.read(1), 300)
        else:
            await asyncio.sleep(draw.random() / 100)
        if draw.random() < 0.5:
            reset = struct.pack("ii", 1, 0)
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, reset)
        return "left"
    finally:
        writer.close()


def flood(cluster, keys, lengths, numbers):
    outcomes = collections.Counter()
    queue = iter(numbers)

    async def client():
        for number in queue:
            key = keys[number % 10 == 0]
            outcomes[await ask(cluster, key, lengths, random.Random(number))] += 1

    async def crowd():
        await asyncio.gather(*(client() for _ in range(10 * ROOM)))

    asyncio.run(crowd())
    return outcomes


def is_at_rest(cluster):
    status = cluster.status()
    (team,) = status["groups"][0]["teams"]
    busy = status["open_requests"] + team["running"] + team["waiting"]
    return not busy and team["free_pages"] == team["total_pages"]


@pytest.mark.parametrize(
    ("churning", "overloading", "refused_per_answer"),
    [(600, 2400, 1), pytest.param(100_000, 100_000, 9, marks=LONG)],
    ids=["short", "long"],
)
def test_every_request_is_answered_or_refused_and_nothing_is_kept(
    tiny_llama, churning, overloading, refused_per_answer
):
    """Short answers let most requests in, to end or be cancelled at every stage. With long ones,
    these same clients ask for far more than the cluster can serve: how much more depends on how
    much of a core they get, and the short form runs beside other tests."""
    flags = ["--max-open-requests", ROOM, "--max-sequences", 4, "--threads", 2]
    with serve(tiny_llama, *flags, "--cache-tokens", 2048) as cluster:
        keys = [cluster.shoal("keys", "add", name).stdout.strip() for name in ["heavy", "light"]]
        pids = [pid for pid, name in cluster.processes().items() if name.startswith("shoal-")]
        assert len(pids) == 2
        for token in range(3):  # touches every page and buffer, which a flood might do only late
            tokens_of(cluster, [token] * 1000)
        calm_answer = tokens_of(cluster)
        files = {pid: descriptors(pid) for pid in pids}

        def phase(count, lengths):
            memory = []
            outcomes, before = collections.Counter(), cluster.status()["requests"]
            for first in range(0, count, count // 4):
                outcomes += flood(cluster, keys, lengths, range(first, first + count // 4))
                memory.append([memory_bytes(pid) for pid in pids])
            admitted = cluster.status()["requests"] - before
            print(dict(outcomes), "admitted:", admitted, "bytes:", memory)
            # A leak shows in every quarter. One quarter can gain megabytes without any: tokens
            # queue in a rank while other work keeps its ZeroMQ thread off the cores.
            for sizes in zip(*memory, strict=True):
                least_growth = min(later - earlier for earlier, later in itertools.pairwise(sizes))
                assert is_sanitized() or least_growth < MIB / 3
            assert min(outcomes["answered"], outcomes["left"]) > 0
            return outcomes

        phase(churning, (1, 8))
        outcomes = phase(overloading, (8, 16) if is_sanitized() else (500, 900))
        least_refused = 1 if is_sanitized() else refused_per_answer * outcomes["answered"]
        assert outcomes["refused"] >= least_refused
        wait_until(lambda: is_at_rest(cluster), "every page to be free", 60, pause=0.2)
        wait_until(lambda: all(descriptors(p) <= files[p] for p in pids), "descriptors to close")
        assert tokens_of(cluster) == calm_answer
