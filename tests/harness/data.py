"""Models and data from outside the repository. A test that lacks one is skipped."""

import fcntl
from pathlib import Path

import pytest

from harness.programs import ROOT

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHECKPOINT_FILES = ["*.json", "*.safetensors", "*.jinja"]


def shared_data(name: str) -> Path:
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"../shared/data/{name} is not here")
    return path


def hub_model(name: str) -> Path:
    """The model's folder in the standard hub cache; it is fetched if it is not there."""
    hub = pytest.importorskip("huggingface_hub")
    with open(__file__) as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)  # another test process may have fetched only a part so far
        config = hub.try_to_load_from_cache(name, "config.json")
        if isinstance(config, str) and any(Path(config).parent.glob("*.safetensors")):
            return Path(config).parent
        try:
            return Path(hub.snapshot_download(name, allow_patterns=CHECKPOINT_FILES))
        except OSError as error:
            pytest.skip(f"cannot fetch {name}: {error}")
