"""A real browser, without a screen, that can reach only this host."""

import contextlib
import shutil
from collections.abc import Iterator

import pytest
from selenium import webdriver
from selenium.webdriver.common.utils import is_url_connectable

FLAGS = [
    "--headless",
    "--no-sandbox",  # which root cannot have
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--no-proxy-server",
    "--remote-debugging-pipe",  # in place of a port on localhost
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class LoopbackService(webdriver.ChromeService):
    """A minimal system has no /etc/hosts, and so no localhost."""

    @property
    def service_url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def is_connectable(self) -> bool:
        return is_url_connectable(self.port, "127.0.0.1")


@contextlib.contextmanager
def chromium(width: int = 1400, height: int = 1300) -> Iterator[webdriver.Chrome]:
    """The test is skipped without Debian's chromium and chromium-driver."""
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not program or not driver:
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in [*FLAGS, f"--window-size={width},{height}"]:
        options.add_argument(flag)
    with webdriver.Chrome(options, LoopbackService(driver)) as browser:
        yield browser
