"""What a reader would bring to the manual's commands: models, hostfiles and requests. Each is made
in the working folder, under the name that the manual gives it, when a command first names it.
Models are small, with random weights."""

import re
from collections.abc import Callable
from pathlib import Path

from manual import first_block

from bench.models import V4_SMALL, write_model
from harness import BUILD_DIR, SMOLLM2, hub_model
from harness.gguf_files import convert
from reference import h3_cases, h3_denoiser_layouts, h3_layouts
from reference.cases import SYNTHETIC

H3_SIZES = {"hidden_size": 256, "ffn_dim": 256, "attention_head_dim": 128, "rope_freq_dim": 16}


def deepseek_v4(path: Path) -> None:
    write_model(path, "deepseek_v4", V4_SMALL | {"n_routed_experts": 16}, weights=True)


def smollm2(path: Path) -> None:
    path.symlink_to(hub_model(SMOLLM2))


def gguf(path: Path) -> None:
    source = SYNTHETIC["llama3"].write(path.with_suffix(".source"))
    split = re.fullmatch(r"(.*)-00001-of-(\d+)\.gguf", path.name)
    name, parts = (f"{split[1]}.gguf", int(split[2])) if split else (path.name, 1)
    convert(source, path.with_name(name), pre="gpt-2", parts=parts)


def h3_denoiser(path: Path) -> None:
    floats = h3_layouts.read_floats(path.parent / "MiniMax-H3/transformer")
    pruned = h3_denoiser_layouts.pruned(h3_denoiser_layouts.official(floats))
    h3_layouts.write_file(path, h3_denoiser_layouts.repack(pruned, "int8")[0])


def h3_text_encoder(path: Path) -> None:
    floats = h3_layouts.read_floats(path.parent / "MiniMax-H3/text_encoder")
    h3_layouts.write_file(path, h3_layouts.repacked_text(floats, "nvfp4_awq"))


STAND_INS: dict[str, Callable[[Path], object]] = {
    r"MODEL|FOLDER|(deepseek-ai/)?DeepSeek-V4-Flash(-0731)?": deepseek_v4,
    SMOLLM2: smollm2,
    r"(Qwen/)?Qwen3\.8-Flash-Next(-FP8)?": SYNTHETIC["qwen4"].write,
    r"MiniMax-H3": lambda path: h3_cases.write_model(path, {"transformer": H3_SIZES}),
    r"minimax_h3_\w+\.safetensors": h3_denoiser,
    r"qwen3vl_\w+\.safetensors": h3_text_encoder,
    r"\S+\.gguf": gguf,
    r"(\w+-)?hosts": lambda path: path.write_text("node1 slots=8\nnode2 slots=8\n"),
    r"requests\.jsonl": lambda path: path.write_text(first_block("batch.md", "json")),
    r"prompt\.txt": lambda path: path.write_text("A lighthouse in a storm\n"),
    r"ask\.c": lambda path: path.write_text(first_block("client.md", "c")),
    r"NEW/bin/shoal": lambda path: path.symlink_to(BUILD_DIR / "bin/shoal"),
    r"DIR": lambda path: path.symlink_to(".local/state/shoal/run"),
}


def provide(command: str, folder: Path, trained: bool) -> None:
    """With `trained`, MODEL is SmolLM2."""
    words = [word.removeprefix("~/") for word in command.split()]
    for pattern, make in STAND_INS.items():
        for word in words:
            path = folder / word
            if re.fullmatch(pattern, word) and not (path.exists() or path.is_symlink()):
                path.parent.mkdir(parents=True, exist_ok=True)
                (smollm2 if trained and word in ("MODEL", "FOLDER") else make)(path)
