"""What a process holds, from /proc."""

import os
import re
from pathlib import Path

from harness.programs import BUILD_DIR


def is_sanitized() -> bool:
    """A sanitizer's own memory makes figures of memory meaningless."""
    cache = BUILD_DIR / "CMakeCache.txt"
    return cache.exists() and bool(re.search(r"^SHOAL_SANITIZE:\w+=\w", cache.read_text(), re.M))


def memory_bytes(pid: int, field: str = "RssAnon") -> int:
    """A field of /proc/PID/status."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.split(f"\n{field}:")[1].split()[0])


def descriptors(pid: int) -> int:
    return len(os.listdir(f"/proc/{pid}/fd"))


def cpu_seconds(pid: int, thread: int | None = None) -> float:
    """Of one thread or all. Unlike time on the clock, it hardly depends on the machine's load."""
    folder = f"/proc/{pid}/task/{thread}" if thread else f"/proc/{pid}"
    fields = Path(folder, "stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
