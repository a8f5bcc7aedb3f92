"""A prompt that one group reads and another answers gives what one rank gives."""

import functools
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from drafted import CONSTRAINED, LIMITS, counts, prompt, write_script
from recorded import recording
from split import (
    assert_only_last_pages_computed_twice,
    computed_twice,
    handovers,
    page_tokens,
    prefill_group,
    split_cluster,
)
from test_drafters import read_drafts
from test_stages import DRAFTS, MODELS, assert_same, deeper

from harness import LONG, failed_start, wait_until
from harness.metrics import Metrics
from reference.cases import DRAFTERS

COMMON = [*LIMITS, "--threads", 1]
# By seed. Prompts end before, at and after a page's end; the last is too short to be handed over.
REQUESTS = {
    1: (prompt(255), 20, {}),
    2: (prompt(256), 20, {"temperature": 1}),
    3: (prompt(257), 20, {"temperature": 1, "repetition_penalty": 0.6, "frequency_penalty": 1}),
    4: (prompt(450), 30, {"temperature": 1, "frequency_penalty": 0.5} | CONSTRAINED),
    5: (prompt(140), 30, {"min_tokens": 11, "stop_token_ids": [6], "logit_bias": {"6": 100}}),
    6: (prompt(9), 20, {}),
}

LAYOUTS = ["tp1", "tp2", "dp2", "pp2", "tp4", "dp2 tp2", "pp2 tp2", "pp2 dp2", "pp3", "pp4"]
QUICK = [("mtp", "pp2", "dp2"), ("qwen4_mtp", "tp2", "pp2")]
# Each model has each layout on either side.
EVERY_CASE = QUICK + [
    pytest.param(name, layout, LAYOUTS[(index + shift) % len(LAYOUTS)], marks=LONG)
    for shift, name in enumerate(MODELS, 1)
    for index, layout in enumerate(LAYOUTS)
]


def ask(recorder, seed):
    tokens, most, fields = REQUESTS[seed]
    return recorder.sample(tokens, most, seed, **fields)[0]


def ask_all(recorder):
    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        return dict(
            zip(REQUESTS, pool.map(functools.partial(ask, recorder), REQUESTS), strict=True)
        )


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    """Gives a model's folder, one rank's answers, and flags for nearly right drafts."""

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        model = MODELS[name].write(folder / "model", *["--draft", "model"] * (name in DRAFTERS))
        with recording(model, *COMMON, "--draft", "none", "--no-prefix-cache") as recorder:
            wanted = ask_all(recorder)
        # The first request's drafts are the drafter's own.
        script = write_script(folder / "script", {s: wanted[s].ids for s in list(wanted)[1:]})
        return model, wanted, [*COMMON, *DRAFTS[name], "--draft-script", script]

    return make


@pytest.mark.parametrize(("name", "prefill", "decode"), EVERY_CASE)
def test_between_layouts_with_drafts_penalties_and_a_schema(subject, name, prefill, decode):
    model, wanted, flags = subject(name)
    with split_cluster(model, prefill, decode, *flags) as recorder:
        answers = ask_all(recorder)
        assert_same(answers, wanted, to_the_bit=not re.search("[td]p[2-9]", prefill + decode))
        cluster = recorder.cluster
        assert handovers(cluster) == (5, 0)
        assert_only_last_pages_computed_twice(cluster, answers.values())
        made, accepted = counts(recorder)
        assert made > accepted > 10
        assert not re.search("error|warn", cluster.log(), re.IGNORECASE)


@LONG
@pytest.mark.parametrize("name", DRAFTERS)
def test_the_drafter_has_its_own_state_after_a_handover(subject, name, tmp_path):
    """The target's tokens would be right whatever the drafter had been given."""
    model, _, _ = subject(name)
    flags = [*COMMON, *DRAFTS[name], "--record-drafts"]
    with recording(model, *flags, tmp_path / "alone") as recorder:
        ask(recorder, 3)
    with split_cluster(model, "tp1", "tp1", *flags, tmp_path / "split") as recorder:
        ask(recorder, 3)
        assert handovers(recorder.cluster) == (1, 0)
    alone, split = (drafts_in(tmp_path / name) for name in ("alone", "split"))
    # The first round begins a token later, and a right draft may have skipped that one.
    both = alone.keys() & split.keys()
    assert len(both) > 0.8 * len(split) > 10
    assert all(split[key] == alone[key] for key in both)


def drafts_in(path):
    found = zip(*read_drafts(path), strict=True)
    return {(int(at), int(depth)): logits.tobytes() for at, depth, logits in found}


def test_what_is_cached_is_neither_computed_nor_moved(subject):
    model, _, _ = subject("llama")
    flags = ["--groups", 2, "--prefill-groups", 1, "--handover-tokens", 50]
    with recording(model, *COMMON, *flags) as recorder:
        cluster = recorder.cluster

        def moved_tokens():
            return Metrics(cluster.http)("handover_tokens_total")

        def prefill_requests():
            groups = {group["role"]: group for group in cluster.status()["groups"]}
            assert set(groups) == {"prefill", "decode"}
            return groups["prefill"]["teams"][0]["requests"]

        page = page_tokens(cluster)
        first = recorder.complete(prompt(4 * page + 1), 5)
        assert (prefill_requests(), moved_tokens()) == (1, 4 * page)
        second = recorder.complete(first.ids + prompt(page // 2), 5)
        assert (prefill_requests(), second.cached_tokens) == (1, 4 * page)
        third = recorder.complete(second.ids + prompt(4 * page), 5)
        assert (prefill_requests(), moved_tokens(), third.cached_tokens) == (2, 8 * page, 4 * page)

        # One token needs no decode group, and choices share one transfer.
        recorder.complete(prompt(300), 1)
        assert (prefill_requests(), handovers(cluster)) == (3, (2, 0))
        cluster.post(
            "/v1/completions", prompt=prompt(5 * page + 2), n=4, max_tokens=3, ignore_eos=True
        )
        assert moved_tokens() == 13 * page

        scores = {"echo": True, "logprobs": 1, "max_tokens": 3, "ignore_eos": True}
        cluster.post("/v1/completions", prompt=prompt(6 * page + 3), **scores)
        assert (moved_tokens(), handovers(cluster)[1]) == (19 * page, 0)
        assert "role: prefill" in cluster.shoal("status").stdout


def test_a_state_of_many_reads_and_host_caches_that_are_too_small(tmp_path):
    """8 KB a token, in heads that two ranks split."""
    wide = {"head_dim": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = deeper(MODELS["llama"], 2, **wide).write(tmp_path / "model")
    short, long, longer = prompt(700), prompt(1100), prompt(1500)
    with recording(model, *COMMON) as recorder:
        wanted = {len(ids): recorder.complete(ids, 4) for ids in (short, long, longer)}
    with recording(model, *COMMON, "--role", "decode", "--host-cache", "8M") as recorder:
        cluster = recorder.cluster

        def redone(ids):
            answer = recorder.complete(ids, 4)
            assert_same({len(ids): answer}, wanted, to_the_bit=False)
            return computed_twice(answer)[0]

        with prefill_group(recorder, model, *COMMON, "--tp", 2, "--host-cache", "5M"):
            assert redone(short) == 688
            assert Metrics(cluster.http)("handover_bytes_total") == 688 * 8192
            assert redone(long) == 0
            assert "1088 tokens are more than --host-cache holds" in cluster.log()
        with prefill_group(recorder, model, *COMMON, "--host-cache", "2M"):
            assert redone(longer) == 256
        assert handovers(cluster) == (2, 1)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--prefill-groups", 1], "leaves none of --groups 1 to decode"),
        (["--groups", 2, "--prefill-groups", 1, "--role", "both"], "not both"),
        (["--role", "decode", "--no-prefix-cache"], "decode group does not go with"),
    ],
)
def test_roles_that_cannot_work_are_refused(tiny_llama, flags, cause):
    assert cause in failed_start(tiny_llama, *flags)


def on_node(node, ranks):
    return ["--interface", "eth1", "--ranks", ranks, "--", "--host", f"{node.name}:{ranks}"]


def test_across_hosts_with_the_prefill_group_killed_in_mid_transfer(subject, hosts):
    model, wanted, flags = subject("mtp")
    reader, writer = hosts.nodes
    decoding = ["--role", "decode", "--handover-tokens", 1, "--handover-timeout", 100]
    with (
        recording(model, *flags, *decoding, *on_node(writer, 1), hosts=hosts) as recorder,
        prefill_group(
            recorder, model, *flags, "--max-restarts", 0, *on_node(reader, 2), hosts=hosts
        ) as guest,
        ThreadPoolExecutor() as pool,
    ):
        cluster = recorder.cluster
        before = reader.sent_bytes("eth1")
        assert_same({1: ask(recorder, 1)}, wanted, to_the_bit=False)
        size = Metrics(cluster.http)("handover_bytes_total")
        assert handovers(cluster) == (1, 0)
        assert reader.sent_bytes("eth1") - before > size > 50_000

        # The rest of the state would take many seconds.
        slow = "rate", "200kbit", "burst", "4kb", "latency", "1s"
        reader.run("tc", "qdisc", "add", "dev", "eth1", "root", "tbf", *slow)
        before = reader.sent_bytes("eth1")
        asked = pool.submit(ask, recorder, 4)
        wait_until(lambda: reader.sent_bytes("eth1") - before > 20_000, "the transfer to begin")
        assert handovers(cluster) == (1, 0)
        for pid, name in reader.processes().items():
            if name == "shoal-worker":
                os.kill(pid, signal.SIGKILL)
        # The kernel goes on sending what the dead ranks had queued, so count now.
        sent_at_death = reader.sent_bytes("eth1") - before
        answer = asked.result()
        reader.run("tc", "qdisc", "delete", "dev", "eth1", "root")
        assert sent_at_death < size
        assert_same({4: answer}, wanted, to_the_bit=False)
        assert set(computed_twice(answer)) >= set(range(answer.prompt_tokens))
        assert handovers(cluster) == (1, 1)
        assert "--handover-timeout" not in cluster.log()
        assert guest.process.wait(60) == 1

        assert_same({2: ask(recorder, 2)}, wanted, to_the_bit=True)
        assert [group["role"] for group in cluster.status()["groups"]] == ["decode"]


@LONG
def test_a_link_that_drops_everything_runs_into_the_deadline(subject, hosts):
    model, wanted, flags = subject("llama")
    reader, writer = hosts.nodes
    decoding = ["--role", "decode", "--handover-tokens", 1, "--handover-timeout", 2]
    with (
        recording(model, *flags, *decoding, *on_node(writer, 1), hosts=hosts) as recorder,
        prefill_group(recorder, model, *flags, *on_node(reader, 1), hosts=hosts),
    ):
        with hosts.apart("eth1"):
            assert_same({1: ask(recorder, 1)}, wanted, to_the_bit=True)
        assert handovers(recorder.cluster) == (0, 1)
        assert "longer than --handover-timeout, 2 s" in recorder.cluster.log()

        def works_again():
            recorder.complete([next(openings), *prompt(200)], 2)
            return handovers(recorder.cluster)[0]

        openings = iter(range(300))
        wait_until(works_again, "a handover over the mended link")
