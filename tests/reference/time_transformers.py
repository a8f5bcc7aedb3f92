"""Times transformers in BF16 on one sequence: a prefill, then greedy decoding with its cache.

cd tests && python -m reference.time_transformers CONFIG_OR_FOLDER [--tokens 2304] [--steps 32]

The weights are transformers' own random initialisation, in BF16 throughout. Prints one JSON object.
"""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import transformers


def build(path: Path, device: str) -> Any:
    settings = json.loads((path / "config.json" if path.is_dir() else path).read_text())
    settings.pop("quantization_config", None)
    config = transformers.AutoConfig.for_model(**settings)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Tables that route by token start as zeros, which would send every token to one expert.
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):
            shuffled = torch.rand(len(table), config.n_routed_experts).argsort()
            table.copy_(shuffled[:, : table.shape[1]])
    return model.eval()


@torch.inference_mode()
def time_steps(model: Any, prompt: torch.Tensor, steps: int) -> list[float]:
    """Milliseconds for the prefill, and then for each decoded token."""
    times, ids, cache = [], prompt, None
    for _ in range(1 + steps):
        start = time.perf_counter()
        output = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
        ids, cache = output.logits.argmax(-1), output.past_key_values
        ids.item()  # waits for the device
        times.append(1e3 * (time.perf_counter() - start))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--tokens", type=int, default=2304)
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = build(arguments.config, arguments.device)
    prompt = torch.randint(model.config.vocab_size, (1, arguments.tokens), device=arguments.device)
    time_steps(model, prompt, 4)  # warms up
    runs = [time_steps(model, prompt, steps) for steps in (0, 0, arguments.steps)]
    result = {
        "transformers": transformers.__version__,
        "device": torch.cuda.get_device_name() if arguments.device == "cuda" else "cpu",
        "prompt_tokens": arguments.tokens,
        "median_prefill_ms": round(statistics.median(run[0] for run in runs), 2),
        "median_decode_ms": round(statistics.median(runs[-1][1:]), 2),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
