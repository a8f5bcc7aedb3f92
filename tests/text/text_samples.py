"""Seeded strings and conversations that reach the corners of tokenizers and chat formats."""

import json
import random
from collections.abc import Sequence
from typing import Any

# Ranges of code points, unassigned ones included.
SCRIPTS = {
    "ASCII": (0x20, 0x7E),
    "letters": (0x61, 0x7A),
    "digits": (0x30, 0x39),
    "controls": (0x00, 0x1F),
    "Latin": (0x7F, 0x24F),
    "marks": (0x300, 0x36F),
    "Greek": (0x370, 0x3FF),
    "Cyrillic": (0x400, 0x4FF),
    "Hebrew": (0x590, 0x5FF),
    "Arabic": (0x600, 0x6FF),
    "Devanagari": (0x900, 0x97F),
    "Bengali to Sinhala": (0x980, 0xDFF),
    "Thai to Tibetan": (0xE00, 0xFFF),
    "jamo": (0x1100, 0x11FF),
    "Ethiopic": (0x1200, 0x137F),
    "Vietnamese and polytonic Greek": (0x1E00, 0x1FFF),
    "punctuation": (0x2000, 0x206F),
    "symbols": (0x2070, 0x2BFF),
    "kana": (0x3000, 0x30FF),
    "Han": (0x4E00, 0x9FFF),
    "Hangul": (0xAC00, 0xD7A3),
    "compatibility forms": (0xF900, 0xFFFF),
    "old and new scripts": (0x10000, 0x11FFF),
    "emoji": (0x1F300, 0x1FAFF),
    "rare Han": (0x20000, 0x33479),
    "anything astral": (0x10000, 0x10FFFF),
}
WORDS = [
    *["the", " the", " quick", "Hello", " world", "HTTPServer", "snake_case", "x86", "1234567"],
    *["'s", "'T", "'ll", "'VE", "'ſ", "don't", "’s", "3.14", "...", "-->", "{", "});", "#include"],
    *["你好", "世界", "こんにちは", "привет", "مرحبا", "नमस्ते", "한국어", "é", "e\u0301", "Å"],
    *["👩‍👩‍👧", "🇳🇿", "🩷", "🫨", "½", "Ⅷ", "٣", "\ufeff", "\ufffd", "<", "<|", "|>", "｜"],
]
SPACES = [" ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", " \n", "\x0b", "\x1c", "\x85"]
SPACES += ["\xa0", "\u1680", "\u180e", "\u2003", "\u200b", "\u2028", "\u202f", "\u3000"]


def random_string(rng: random.Random, markers: Sequence[str] = ()) -> str:
    scripts = rng.sample(list(SCRIPTS.values()), 3)
    parts = []
    for _ in range(rng.randrange(16)):
        kind = rng.random()
        if kind < 0.4:
            first, last = rng.choice(scripts)
            parts += [chr(rng.randint(first, last)) for _ in range(rng.randint(1, 6))]
        elif kind < 0.65:
            parts.append(rng.choice(SPACES))
        elif kind < 0.9 or not markers:
            parts.append(rng.choice(WORDS) * rng.choice([1, 1, 1, 2, 7]))
        else:
            marker = rng.choice(markers)
            parts.append(rng.choice([marker, marker, marker[:-1], marker[1:]]))
    return "".join(parts)


def random_strings(seed: int, count: int, markers: Sequence[str] = ()) -> list[str]:
    rng = random.Random(seed)
    return [random_string(rng, markers) for _ in range(count)]


def random_json(rng: random.Random, depth: int = 2) -> Any:
    scalars = [None, True, False, rng.randint(-99, 99), rng.uniform(-9, 9), 1e22, 0.1, 2.0]
    kind = rng.randrange(4 if depth else 2)
    if kind == 0:
        return rng.choice(scalars)
    if kind == 1:
        return random_string(rng)
    if kind == 2:
        return [random_json(rng, depth - 1) for _ in range(rng.randrange(3))]
    return random_object(rng, depth - 1)


def random_object(rng: random.Random, depth: int = 2) -> dict[str, Any]:
    return {key: random_json(rng, depth) for key in rng.sample(WORDS, rng.randrange(4))}


def random_tools(rng: random.Random) -> list[dict[str, Any]]:
    return [
        {"type": "function", "function": {"name": f"f{i}", "parameters": random_object(rng)}}
        for i in range(rng.randint(1, 3))
    ]


def random_messages(rng: random.Random, most_calls: int = 0) -> list[dict[str, Any]]:
    messages = []
    for _ in range(rng.randint(1, 7)):
        role = rng.choice(["system", "user", "user", "assistant", "assistant", "tool"])
        message: dict[str, Any] = {"role": role, "content": random_string(rng)}
        if role == "tool":
            message["tool_call_id"] = f"call{rng.randrange(4)}"
        if role == "assistant" and rng.random() < 0.5:
            message["reasoning_content"] = random_string(rng)
        elif role == "assistant" and rng.random() < 0.3:
            message["content"] = f"<think>\n{random_string(rng)}\n</think>\n\n{message['content']}"
        if role == "assistant" and most_calls and rng.random() < 0.5:
            message["tool_calls"] = [
                {"id": f"call{i}", "function": {"name": f"f{i}", "arguments": random_object(rng)}}
                for i in range(rng.randint(1, most_calls))
            ]
        messages.append(message)
    return messages


def as_sent(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The messages as OpenAI's clients send them, with each call's arguments in a string."""
    sent = json.loads(json.dumps(messages))
    for message in sent:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return sent
