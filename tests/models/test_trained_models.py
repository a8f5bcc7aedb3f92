"""Trained weights: the greedy tokens of transformers, which reference/make_expected.py stored."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from recorded import EXACT_TOLERANCE

from harness import hub_model, serve
from reference.cases import EXPECTED, GRANITE


def read_cases(name):
    return [json.loads(line) for line in (EXPECTED / f"{name}.jsonl").read_text().splitlines()]


def complete(cluster, prompt, count):
    options = {"temperature": 0, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
    return cluster.post("/v1/completions", prompt=prompt, max_tokens=count, **options)["choices"][0]


def follow(cluster, case):
    """Checks every token. One may differ only where transformers' own best two are closer than the
    tolerance, and must then be its second; the rest is checked from the reference's choice on.
    Gives the largest error in a log-probability, and the number of such near-ties."""
    greedy, done, errors, ties = case["greedy_ids"], 0, [], 0
    while done < len(greedy):
        prompt = case["prompt_ids"] + greedy[:done]
        choice = complete(cluster, prompt if done else case["text"], len(greedy) - done)
        assert choice["prompt_token_ids"] == prompt
        assert len(choice["token_ids"]) == len(greedy) - done
        for token, logprob in zip(
            choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True
        ):
            step, done = done, done + 1
            if token != greedy[step]:
                assert token == case["second_ids"][step], f"token {step} of {case['text']!r}"
                assert case["margins"][step] < EXACT_TOLERANCE, f"token {step} of {case['text']!r}"
                ties += 1
                break
            errors.append(abs(logprob - case["logprobs"][step]))
    return max(errors), ties


def check_greedy_tokens(model, cases, ranks):
    with (
        serve(model, "--precision", "exact", "--ranks", ranks, "--tp", ranks) as cluster,
        ThreadPoolExecutor(len(cases)) as pool,
    ):
        errors, ties = zip(*pool.map(lambda case: follow(cluster, case), cases), strict=True)
    print(f"largest log-probability error {max(errors):.1e}; {sum(ties)} near-ties differed")
    assert max(errors) <= EXACT_TOLERANCE


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_smollm2(smollm2, ranks):
    cases = read_cases("smollm2")
    assert [len(case["greedy_ids"]) for case in cases] == [64] * 20
    check_greedy_tokens(smollm2, cases, ranks)


def test_smollm2_in_native_arithmetic(smollm2):
    """BF16 may change a close choice, so each sequence counts up to its first difference."""
    cases, errors = read_cases("smollm2")[::3], []
    with serve(smollm2, "--ranks", 2) as cluster, ThreadPoolExecutor(len(cases)) as pool:
        choices = list(pool.map(lambda case: complete(cluster, case["text"], 24), cases))
    for case, choice in zip(cases, choices, strict=True):
        for step, token in enumerate(choice["token_ids"]):
            if token != case["greedy_ids"][step]:
                assert case["margins"][step] < 0.25
                break
            errors.append(abs(choice["logprobs"]["token_logprobs"][step] - case["logprobs"][step]))
    print(f"{len(errors)} tokens; error median {np.median(errors):.4f}, largest {max(errors):.4f}")
    assert len(errors) >= 12 * len(cases)
    assert max(errors) < 0.25


def test_granite_moe():
    check_greedy_tokens(hub_model(GRANITE), read_cases("granite"), 2)
