import gc
import os

import pytest

from harness import SMOLLM2, has_gpu, hub_model, shared_data
from harness.formats import FORMS, write_format
from harness.hosts import make_hosts
from harness.tiny import write_tiny_llama


def pytest_configure():
    # In a virtual machine, the scan of the PCI bus by mpirun and by each rank is half of a start.
    if not has_gpu():
        os.environ.setdefault("HWLOC_COMPONENTS", "-pci,-linux:pci")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Tests often wait, so even two cores have room for three. A GPU's memory has room for one."""
    return 0 if has_gpu() else 3


def pytest_collection_finish():
    """Spares every later collection of garbage a walk over all that the tests have imported."""
    gc.freeze()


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


@pytest.fixture(scope="session")
def qwen4_data():
    return shared_data("qwen3.8-flash-next")


@pytest.fixture
def tiny_llama(tmp_path):
    """A checkpoint of random weights that the test may damage. Its prompts are token ids."""
    return write_tiny_llama(tmp_path / "tiny")


@pytest.fixture(scope="module")
def hosts():
    """Three hosts made of namespaces. The test is skipped without the privilege to make them."""
    with make_hosts() as made:
        yield made


@pytest.fixture(scope="session")
def forms(tmp_path_factory):
    """For each form of tool calls, a folder with a tokenizer and a template."""
    return {form: write_format(tmp_path_factory.mktemp(form), form) for form in FORMS}
