"""How much memory a run takes, and how fast the device reads it."""

import threading
import time
from collections.abc import Callable
from typing import Self

import psutil
import torch

from torchchat.models.machine.devices import free_memory

_POLL_S = 0.002
_BUFFER_BYTES = {"cpu": 1 << 30, "cuda": 4 << 30}  # far beyond any cache
_ROW = 4096
_READS = 5


def driver_memory(device: torch.device) -> int:
    """All that is in use on the GPU: the context, and what torch's allocator does not see."""
    free, total = torch.cuda.mem_get_info(device)
    return total - free


class AnonymousPeak:
    """Polls, because the kernel's own high-water mark also counts mapped files."""

    def __init__(self) -> None:
        self.bytes = 0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._poll, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _poll(self) -> None:
        process, last = psutil.Process(), False
        while not last:
            last = self._done.wait(_POLL_S)
            memory = process.memory_info()
            self.bytes = max(self.bytes, memory.rss - memory.shared)


@torch.inference_mode()
def read_bandwidth(device: torch.device) -> float:
    """Bytes a second, at best, of two ways to read a buffer once. Which is faster depends on the machine."""
    size = min(_BUFFER_BYTES[device.type], free_memory(device) // 2)
    buffer = torch.ones(max(1, size // (4 * _ROW)), _ROW, dtype=torch.float32, device=device)
    reads: list[Callable[[], torch.Tensor]] = [buffer.sum, lambda: buffer @ buffer[0]]
    best = float("inf")
    for read in reads * _READS:
        started = time.perf_counter()
        read().sum().item()  # waits for the device
        best = min(best, time.perf_counter() - started)
    return buffer.nbytes / best
