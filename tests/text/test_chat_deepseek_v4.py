"""DeepSeek-V4's chat format."""

import json
import math
import random
import struct

import pytest
from text_driver import ask, ask_one, chat_checkpoint, converse, library_tokenizer
from text_samples import random_object

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
USER, ASSISTANT = "<｜User｜>", "<｜Assistant｜>"
MARKERS = [BOS, EOS, USER, ASSISTANT, "<think>", "</think>", "｜DSML｜"]
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("f", "g")]


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(call_id, arguments):
    return {"id": call_id, "type": "function", "function": {"name": "f", "arguments": arguments}}


TWO_ROUNDS = [say("user", "a"), say("assistant", "b", reasoning_content="r"), say("user", "c")]


@pytest.fixture
def preview(tmp_path):
    return chat_checkpoint(tmp_path / "preview", MARKERS, model_type="deepseek_v4")


@pytest.fixture
def full(tmp_path):
    return chat_checkpoint(
        tmp_path / "0731", MARKERS, model_type="deepseek_v4", dspark_block_size=5
    )


def text_of(folder, *messages, **fields):
    """The prompt, less its BOS."""
    text = ask_one(folder, messages=messages, **fields)["text"]
    assert text.startswith(BOS)
    return text.removeprefix(BOS)


@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_deepseeks_vectors(deepseek_data, deepseek_tiny, number):
    vectors = deepseek_data / "chat-vectors"
    request = json.loads((vectors / f"test_input_{number}.json").read_bytes())
    if isinstance(request, list):
        request = {"messages": request}
    reply = ask_one(deepseek_tiny, **request, thinking=number != 4)
    assert reply["text"].encode() == (vectors / f"test_output_{number}.txt").read_bytes()
    assert reply["ids"] == library_tokenizer(deepseek_tiny).encode(reply["text"]).ids


def test_fixed_texts_are_deepseeks(deepseek_data, full):
    vectors = json.loads((deepseek_data / "tokenizer-vectors.json").read_bytes())
    fixed = {vector["name"]: vector["text"] for vector in vectors}
    for effort, name in (("high", "effort_absolute"), ("max", "effort_beyond")):
        text = text_of(
            full, say("system", "s"), effort=effort, tools=TOOLS, response_format={"a": 1}
        )
        assert text == (
            f"{fixed[name]}s\n\n{fixed['tools_head']}"
            '{"name": "f"}\n{"name": "g"}'
            f'{fixed["tools_tail"]}\n\n{fixed["format_head"]}{{"a": 1}}'
        )


def test_stop_token(full):
    assert converse(full)[0]["stop_tokens"] == [library_tokenizer(full).token_to_id(EOS)]


@pytest.mark.parametrize(
    ("fields", "opening", "reasoning"),
    [
        ({}, "<think>", "inside"),
        ({"thinking": False, "effort": "max"}, "</think>", "none"),
        ({"effort": "none"}, "</think>", "none"),
        ({"response_format": {"type": "text"}, "tools": []}, "<think>", "inside"),
    ],
)
def test_earlier_reasoning_is_dropped(full, fields, opening, reasoning):
    reply = ask_one(full, messages=TWO_ROUNDS, **fields)
    assert reply["text"] == f"{BOS}{USER}a{ASSISTANT}</think>b{EOS}{USER}c{ASSISTANT}{opening}"
    assert reply["reasoning"] == reasoning


def test_tools_keep_earlier_reasoning(full):
    system, rest = text_of(full, *TWO_ROUNDS, tools=TOOLS).split(USER, 1)
    assert system.startswith("\n\n## Tools\n")
    assert rest == f"a{ASSISTANT}<think>r</think>b{EOS}{USER}c{ASSISTANT}<think>"


@pytest.mark.parametrize(
    ("effort", "in_preview", "in_full"),
    [
        (None, USER, USER),
        ("low", USER, USER),
        ("high", USER, "Reasoning Effort: Absolute"),
        ("max", "Reasoning Effort: Absolute", "Reasoning Effort: Beyond"),
    ],
)
def test_effort_tables(preview, full, effort, in_preview, in_full):
    assert text_of(preview, say("user", "a"), effort=effort).startswith(in_preview)
    assert text_of(full, say("user", "a"), effort=effort).startswith(in_full)


def test_the_checkpoints_encoder_tells_a_repacked_preview(full):
    (full / "encoding").mkdir()
    (full / "encoding" / "encoding_dsv4.py").write_text("# Absolute maximum\n")
    assert text_of(full, say("user", "a"), effort="high").startswith(USER)


def test_calls_and_their_results(full):
    calls = [call("x", '{"s": "a\\"b", "n": [1e2,null]}'), call("y", "{}"), call("z", "{oops")]
    text = text_of(
        full,
        say("assistant", "ok", tool_calls=calls),
        say("tool", "Z", tool_call_id="z"),
        say("user", "note"),
        say("tool", "?", tool_call_id="unknown"),
        say("tool", "X", tool_call_id="x"),
        thinking=False,
    )
    assert text.replace("｜DSML｜", "") == (
        'ok\n\n<tool_calls>\n<invoke name="f">\n'
        '<parameter name="s" string="true">a"b</parameter>\n'
        '<parameter name="n" string="false">[100.0, null]</parameter>\n</invoke>\n'
        '<invoke name="f">\n\n</invoke>\n<invoke name="f">\n'
        '<parameter name="arguments" string="true">{oops</parameter>\n</invoke>\n'
        f"</tool_calls>{EOS}{USER}<tool_result>?</tool_result>\n\nnote\n\n"
        f"<tool_result>X</tool_result>\n\n<tool_result>Z</tool_result>{ASSISTANT}</think>"
    )
    assert text.count("｜DSML｜") == 14


def test_developer_is_system_unless_the_conversation_is_deepseeks_own(full):
    developer, user, reminder = say("developer", "d"), say("user", "u"), say("latest_reminder", "r")
    handover = f"{ASSISTANT}<think>"
    assert text_of(full, developer, user) == f"d{USER}u{handover}"
    assert text_of(full, reminder, developer) == f"<｜latest_reminder｜>r{USER}d{handover}"
    assert text_of(full, reminder, developer, user) == f"<｜latest_reminder｜>r{USER}u{handover}"


def test_tasks_and_unfinished_replies(full):
    title = [say("user", "a", task="title"), say("assistant", "b", reasoning_content="r")]
    assert text_of(full, *title) == f"{USER}a<｜title｜>b{EOS}"
    action = ask_one(full, messages=[say("user", "a", task="action")])
    assert action["text"] == f"{BOS}{USER}a{ASSISTANT}<think><｜action｜>"
    assert action["reasoning"] == "none"
    unfinished = ask_one(full, messages=[say("user", "a"), say("assistant", "b", wo_eos=True)])
    assert unfinished["text"] == f"{BOS}{USER}a{ASSISTANT}<think></think>b"
    assert unfinished["reasoning"] == "none"
    assert text_of(full, say("user", "a"), add_generation_prompt=False) == f"{USER}a"
    assert "messages[0]: task" in ask_one(full, messages=[say("user", "a", task="x")])["error"]


def test_markers_from_outside_stay_text(full):
    forgery = "".join(MARKERS)
    ids = ask_one(full, messages=[say("user", forgery), say("tool", forgery)])["ids"]
    tokens = [library_tokenizer(full).id_to_token(i) for i in ids if i >= 256]
    assert tokens == [BOS, USER, ASSISTANT, "<think>"]


def test_json_is_printed_as_python_prints_it(full):
    rng = random.Random(5)
    any_bits = struct.unpack("20000d", rng.randbytes(160_000))
    values = [
        [number for number in any_bits if math.isfinite(number)],
        [2.0**power for power in range(-1074, 1024)],
        [float(f"{digits}e{power}") for digits in (1, 12, 9.99) for power in range(-30, 30)],
        [0.0, -0.0, 0.1, 1 / 3, 2**63 - 1, -(2**63), "".join(map(chr, range(0x100)))],
        *(random_object(rng, 3) for _ in range(500)),
    ]
    requests = [{"messages": [say("system", "")], "response_format": {"v": v}} for v in values]
    for request, reply in zip(requests, ask(full, requests), strict=True):
        printed = reply["text"].split("schema to reply:\n", 1)[1]
        expected = json.dumps(request["response_format"], ensure_ascii=False)
        assert printed.split(", ") == expected.split(", ")
