"""The hardware and the versions that a figure was measured with."""

import platform
import re
from importlib import metadata
from pathlib import Path

import torch


def hardware(device: torch.device) -> dict[str, str | None]:
    name = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "cpu": name[1] if name else platform.machine(),
        "instruction_set": torch.backends.cpu.get_cpu_capability().lower(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
    }


def versions(device: torch.device) -> dict[str, str | None]:
    on_gpu = device.type == "cuda"
    return {
        "torchchat": _installed("torchchat"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda if on_gpu else None,
        "triton": _installed("triton") if on_gpu else None,
    }


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # as torchchat is, run from a checkout
        return None
