import functools
import shutil
import subprocess

import pytest

from harness import SMOLLM2, hub_model, shared_data


@functools.cache
def has_gpu():
    if not shutil.which("nvidia-smi"):
        return False
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60)
    return listing.stdout.startswith("GPU ")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def smollm2():
    """The folder of a small trained chat model."""
    return hub_model(SMOLLM2)


@pytest.fixture(scope="session")
def deepseek_data():
    return shared_data("deepseek-v4")


@pytest.fixture(scope="session")
def deepseek_tiny():
    """A small DeepSeek-V4 checkpoint, with the reference's logits under expected/."""
    return shared_data("deepseek-v4/tiny")
