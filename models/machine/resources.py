"""What this process may really use: cores and memory within container limits, and a compiler."""

import math
import os
import shutil
from pathlib import Path

import psutil

from torchchat.models.errors import TorchchatError

_CGROUP = Path("/sys/fs/cgroup")


def _cgroup_numbers(*files: str) -> list[int]:
    """The words of those control files, or nothing when they are absent or set no limit."""
    try:
        words = [word for name in files for word in (_CGROUP / name).read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def usable_cores() -> int:
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or os.cpu_count() or 1)
    if quota := _cgroup_numbers("cpu.max") or _cgroup_numbers(
        "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"
    ):
        cores = min(cores, math.floor(quota[0] / quota[1]))
    return max(1, cores)


def available_memory() -> int:
    """In a container, its limit less what cannot be reclaimed: its processes' own memory."""
    free = [psutil.virtual_memory().available]
    for limit, statistics, held in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        for size in _cgroup_numbers(limit):
            counters = dict(line.split() for line in (_CGROUP / statistics).read_text().splitlines())
            free.append(max(0, size - int(counters.get(held, 0))))
    return int(min(free))


def format_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.{2 if count < 10 * size else 1}f} {unit}"
    return f"{count:.0f} B"


def require_room(needed: int, free: int, what: str, remedy: str) -> None:
    if needed > free:
        raise TorchchatError(
            f"Too little {what}: {format_bytes(needed)} are needed and {format_bytes(free)} are free. "
            + remedy
        )


def compiler_command() -> str:
    """The C++ compiler that Inductor calls."""
    return os.environ.get("CXX", "g++")


def require_compiler(feature: str) -> None:
    if shutil.which(compiler_command()) is None:
        raise TorchchatError(
            f"{feature} needs a C++ compiler, and {compiler_command()} was not found. "
            "Install g++ (Debian and Ubuntu: apt-get install g++), or name one in the CXX variable."
        )
