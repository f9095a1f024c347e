"""From a device's name to a device that exists and has room."""

import os
from contextlib import AbstractContextManager, nullcontext

import torch

from torchchat.models.errors import TorchchatError
from torchchat.models.machine.resources import available_memory, require_room


def find_device(name: str) -> torch.device:
    """`name` is cpu, cuda, cuda:N or fast."""
    if name == "fast":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    index = int(name.partition(":")[2] or (torch.cuda.current_device() if count else 0))
    if index >= count:
        raise TorchchatError(
            f"The device {name} was asked for, but torch {torch.__version__} finds {count} CUDA GPUs here. "
            + (f"Use cuda:0 to cuda:{count - 1}." if count else "Use --device cpu.")
        )
    return torch.device("cuda", index)


def current_device(device: torch.device) -> AbstractContextManager[object]:
    """Kernels launch on the current GPU, and loading a library changes which that is."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def require_tuned_kernels(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise TorchchatError(
            f"The kernels need an Ampere GPU or a later one, not a {torch.cuda.get_device_name(device)}. "
            "Use --device cpu, or generate in eager mode."
        )


def free_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return available_memory()
    reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + reusable


def require_model_memory(device: torch.device, weight_bytes: int, cache_bytes: int) -> None:
    require_room(
        weight_bytes + cache_bytes,
        free_memory(device),
        f"memory on {device} for the weights and the cache",
        "Shrink the model with --quantize, or its cache with --max-seq-length.",
    )


def cpu_instruction_set() -> str:
    """The level that CPU code is built for: the host's, or a lower one named in ATEN_CPU_CAPABILITY."""
    level = torch.backends.cpu.get_cpu_capability().lower().replace("no avx", "default")
    if level != "avx512" or os.getenv("ATEN_CPU_CAPABILITY"):
        return level
    has = torch.cpu.get_capabilities()
    return level if not has["avx512_vnni"] else "avx512_bf16" if has["avx512_bf16"] else "avx512_vnni"
