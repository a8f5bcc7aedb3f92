"""Sections that run another benchmark or check as it stands, and keep what it prints."""

import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from bench.campaign import Campaign, LackingError
from harness import ROOT, SMOLLM2, has_gpu, hub_model, mpirun, program, serve

ACCURACY_ON_A_GPU = "gpu_deepseek", "gpu_decoder", "gpu_qwen4", "tiers"
ACCURACY_OF_H3 = "h3_fixture", "h3_block", "h3_components", "h3_pipeline"


def keep_output(campaign: Campaign, *words: object, env: dict[str, str] | None = None) -> None:
    campaign.stop_cluster()
    result = subprocess.run(
        [str(word) for word in words],
        cwd=ROOT / "tests",
        env=os.environ | (env or {}),
        stdout=subprocess.PIPE,
        text=True,
        timeout=3600,
    )
    keep_result(campaign, result)


def keep_result(campaign: Campaign, result: subprocess.CompletedProcess[str]) -> None:
    print(result.stdout, end="", flush=True)
    with (campaign.out / f"{campaign.section}.txt").open("a") as kept:
        kept.write(result.stdout)
    result.check_returncode()
    campaign.note(campaign.section, f"in {campaign.section}.txt")


def need_modules(*names: str) -> None:
    if missing := [name for name in names if not importlib.util.find_spec(name)]:
        raise LackingError(f"Python's {' and '.join(missing)}")


def llama_bench() -> Path:
    if found := shutil.which("llama-bench"):
        return Path(found)
    raise LackingError("llama-bench on PATH")


def module(name: str, *words: str) -> Callable[[Campaign], None]:
    def section(campaign: Campaign) -> None:
        keep_output(campaign, sys.executable, "-m", name, *words)

    section.__doc__ = f"python -m {' '.join([name, *words])}"
    return section


def check_models(campaign: Campaign, names: tuple[str, ...], *words: str) -> None:
    files = [f"models/test_{name}.py" for name in names]
    env = {"SHOAL_TEST_LONG": "1"}
    keep_output(campaign, sys.executable, "-m", "pytest", "-sv", *files, *words, env=env)


def lane(campaign: Campaign) -> None:
    """The CPU's expert kernels, beside merely reading their weights."""
    keep_output(campaign, program("time_lane"))


def exchanges(campaign: Campaign) -> None:
    """A layer's exchanges between two CPU ranks over UCX, beside MPI's."""
    campaign.stop_cluster()
    over_tcp = {"UCX_TLS": "tcp,self", "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "tcp,self"}
    for env in {}, over_tcp:
        keep_result(campaign, mpirun("-np", 2, program("time_dispatch"), env=env))


def links(campaign: Campaign) -> None:
    """Layouts over a slow link, beside their plan."""
    if os.geteuid():
        raise LackingError("root")
    module("bench.links", "--rounds", "5")(campaign)


def masks(campaign: Campaign) -> None:
    """Token masks, beside llguidance if that is installed."""
    if not (ROOT.parent / "shared/data/deepseek-v4").exists():
        raise LackingError("DeepSeek-V4's tokenizer: see python -m bench.masks")
    module("bench.masks")(campaign)


def llama_cpp(campaign: Campaign) -> None:
    """The CPU back end's speed, and GGUF's perplexity, beside llama.cpp."""
    module("bench.llama_cpp", str(llama_bench()))(campaign)
    module("reference.compare_llama_cpp", str(llama_bench().parent))(campaign)


def lm_eval(campaign: Campaign) -> None:
    """lm-eval's scores through Shoal and through transformers."""
    need_modules("lm_eval", "accelerate")
    model = hub_model(SMOLLM2)
    with serve(model, "--precision", "exact") as cluster:
        script = f'{cluster.shoal("env").stdout}\n"$0" reference/compare_lm_eval.py "$1"'
        keep_output(campaign, "bash", "-ec", script, sys.executable, model)


def accuracy(campaign: Campaign) -> None:
    """The language models' logits on the GPU, beside transformers'."""
    if not has_gpu():  # it has no rehearsal
        raise LackingError("a GPU")
    need_modules("torch", "transformers")
    check_models(campaign, ACCURACY_ON_A_GPU, "-m", "gpu")


def accuracy_of_h3(campaign: Campaign) -> None:
    """MiniMax-H3 beside diffusers and PyTorch, on the CPU and on a GPU if there is one."""
    need_modules("torch")
    keep_output(campaign, program("attention_test_quantised_attention"))
    check_models(campaign, ACCURACY_OF_H3)


def checks(campaign: Campaign) -> None:
    """What `shoal verify` can see, and the plan's memory beside the system's count."""
    check_models(campaign, ("verify_trained", "plan"), "-k", "verify or memory_is_within")
