"""A real coordinator whose teams and RPC clients are played by the test, message by message."""

import contextlib
import itertools
import json
import queue
import subprocess
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from harness.programs import environment, program, wait_until

PATIENCE = 60
ADDED = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"]
ADDED += ["<think>", "</think>"]
BOS, EOS, USER, ASSISTANT, THINK, END_THINK = range(256, 262)
VOCABULARY = 270  # padded beyond the tokenizer, as real ones are
CONTEXT = 1000


def ids_of(text: str) -> list[int]:
    return list(text.encode())


def byte_tokenizer() -> Tokenizer:
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    vocab = {chr(n) if chr(n) in alphabet else next(stand_ins): n for n in range(256)}
    made = Tokenizer(models.BPE(vocab, []))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    return made


def write_model(folder: Path, tokenizer: bool = True, **generation_config: Any) -> Path:
    """All that a coordinator reads of a checkpoint. Token n is byte n; the chat is DeepSeek's."""
    folder.mkdir(parents=True)
    config = {"model_type": "deepseek_v4", "vocab_size": VOCABULARY, "eos_token_id": EOS}
    (folder / "config.json").write_text(json.dumps(config))
    if generation_config:
        (folder / "generation_config.json").write_text(json.dumps(generation_config))
    if tokenizer:
        made = byte_tokenizer()
        made.add_tokens([AddedToken(text, special="sentence" in text) for text in ADDED])
        made.save(str(folder / "tokenizer.json"))
    return folder


class Bridge:
    """One ZeroMQ connection, in JSON."""

    def __init__(self, run_dir: Path, role: str):
        self.process = subprocess.Popen(
            [program("wire-bridge"), run_dir, role], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.inbox: queue.Queue[Any] = queue.Queue()
        self._writing = threading.Lock()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        assert self.process.stdout
        for line in self.process.stdout:
            self._arrive(json.loads(line))

    def _arrive(self, message: Any) -> None:
        self.inbox.put(message)

    def send(self, **message: Any) -> None:
        assert self.process.stdin
        with self._writing:
            self.process.stdin.write(json.dumps({"version": 1} | message).encode() + b"\n")
            self.process.stdin.flush()

    def receive(self) -> Any:
        return self.inbox.get(timeout=PATIENCE)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self._reader.join()


class Team(Bridge):
    """A team's leader. It answers the coordinator's heartbeats until `silent` is set."""

    def __init__(self, run_dir: Path, **facts: Any):
        self.epoch = 1
        self.silent = False
        self.heartbeat: dict[str, int] = {}
        self._beats = threading.Semaphore(0)
        self.facts: dict[str, Any] = {
            "ready": True,
            "group_id": "g",
            "tp": 1,
            "dp": 1,
            "pp": 1,
            "device": "cpu",
            "model_type": "deepseek_v4",
            "vocab_size": VOCABULARY,
            "max_context": CONTEXT,
            "ranks": [{"host": "node7", "pid": 42}],
        } | facts
        super().__init__(run_dir, "worker")

    def _arrive(self, message: Any) -> None:
        if "heartbeat" not in message:
            self.inbox.put(message)
        elif not self.silent:
            self._beats.release()
            with contextlib.suppress(OSError):
                self.report(heartbeat=self.heartbeat)

    def report(self, **body: Any) -> None:
        self.send(epoch=self.epoch, **body)

    def register(self) -> None:
        """Returns once the coordinator has answered the first registration."""
        self.report(registration=self.facts)
        assert self._beats.acquire(timeout=PATIENCE), list(self.inbox.queue)

    def come_back(self) -> None:
        """Leaves, and registers as the team of a new group."""
        self.report(leave={"status": 14, "message": "gone"})
        self.epoch += 1
        self.facts["group_id"] += "+"
        self.register()

    def expect(self, kind: str) -> Any:
        message = self.receive()
        assert kind in message, f"expected {kind}, got {message}"
        return message[kind]

    def take(self) -> Any:
        """The next Submit, with `offset` added to count what has been emitted."""
        submit = self.expect("submit")
        return submit | {"offset": len(submit["generated_ids"])}

    def emit(self, submit: Any, tokens: str | list[int], **output: Any) -> None:
        ids = ids_of(tokens) if isinstance(tokens, str) else tokens
        place = {"request_id": submit["request_id"], "offset": submit["offset"], "ids": ids}
        submit["offset"] += len(ids)
        self.report(outputs={"outputs": [place | output]})

    def finish(self, submit: Any, text: str = "", **output: Any) -> None:
        self.emit(submit, [*ids_of(text), EOS], finish="FINISH_STOP", **output)

    def expect_cancel(self, submit: Any) -> None:
        assert self.expect("cancel") == {"request_id": submit["request_id"]}


class Client(Bridge):
    """A client of the RPC service."""

    def __init__(self, run_dir: Path):
        self._ids = itertools.count(1)
        self.api_key = json.loads((run_dir / "cluster.json").read_text())["api_key"]
        super().__init__(run_dir, "client")

    def send(self, **message: Any) -> None:
        super().send(**{"api_key": self.api_key} | message)

    def start(self, method: str, request: dict[str, Any], **envelope: Any) -> int:
        call_id = next(self._ids)
        payload = request | {"@": method}
        self.send(kind="CALL", call_id=call_id, method=method, payload=payload, **envelope)
        return call_id

    def expect(self, kind: str) -> Any:
        """The next message that is not a keep-alive; of a reply, its payload."""
        while (message := self.receive())["kind"] == "KEEPALIVE":
            pass
        assert message["kind"] == kind, message
        return message["payload"] if kind == "REPLY" else message

    def call(self, method: str, **request: Any) -> Any:
        self.start(method, request)
        reply = self.expect("REPLY")
        assert self.expect("END")["status"] == 0
        return reply


class Coordinator:
    http: httpx.Client

    def __init__(self, folder: Path, model: Path, flags: tuple[object, ...]):
        self.run_dir = folder / "run"
        self._log = folder / "log"
        self.bridges: list[Bridge] = []
        self.threads = ThreadPoolExecutor(16)
        words = ["--model", model, "--run-dir", self.run_dir, "--http", "127.0.0.1:0", *flags]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [program("shoal-coordinator"), *map(str, words)], stderr=log, env=environment()
            )

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def connect(self) -> None:
        wait_until(lambda: "listening on" in self.log() or self.process.poll(), "the start")
        assert self.process.poll() is None
        self.url = self.log().split("listening on ")[1].split()[0]
        self.api_key = json.loads((self.run_dir / "keys.json").read_text())["api_key"]
        self.http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {self.api_key}"},
            timeout=PATIENCE,
            trust_env=False,
            verify=False,  # there is no TLS, and loading the certificates is slow
        )

    def team(self, register: bool = True, **facts: Any) -> Team:
        team = Team(self.run_dir, **facts)
        self.bridges.append(team)
        if register:
            team.register()
        return team

    def client(self) -> Client:
        wait_until((self.run_dir / "cluster.json").exists, "cluster.json")
        client = Client(self.run_dir)
        self.bridges.append(client)
        return client

    def post(self, route: str, **body: Any) -> Future[httpx.Response]:
        """Posts from another thread, so that the test can play the team meanwhile."""
        return self.threads.submit(self.http.post, route, json=body)


@contextlib.contextmanager
def coordinator(folder: Path, model: Path, *flags: object) -> Iterator[Coordinator]:
    """On leaving, a coordinator that still runs must stop cleanly."""
    running = Coordinator(folder, model, ("--drain-timeout", 0, *flags))
    try:
        running.connect()
        yield running
        if running.process.returncode is None:
            running.process.terminate()
            assert running.process.wait(PATIENCE) == 0
    except BaseException:
        print(running.log())
        raise
    finally:
        running.process.kill()
        running.process.wait()
        for bridge in running.bridges:
            bridge.kill()
        running.threads.shutdown()


def events_of(response: httpx.Response) -> list[Any]:
    """The JSON events of a whole stream, which must end with [DONE]."""
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    lines = [line for line in response.text.splitlines() if line and line[0] != ":"]
    assert lines.pop() == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines]
