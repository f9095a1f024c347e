"""Loads AOTInductor's libraries. Every private torch API that loading needs is used here."""

import ctypes
import inspect
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import torch
import torch._export
from torch import Tensor

from torchchat.models.artifact.container import Artifact
from torchchat.models.artifact.package import library_in_place
from torchchat.models.artifact.routes import DSO
from torchchat.models.machine.devices import current_device

Run = Callable[[Sequence[Tensor]], list[Tensor]]

_MFD_CLOEXEC = 1

# dlopen knows a library by its name, so a descriptor whose number has been a name is never closed.
_names: dict[tuple[int, int], str] = {}


class StockProgram:
    """The artifact as `torch._export.aot_load` loads it. It owns the weights and the cache."""

    def __init__(self, artifact: Artifact, device: torch.device) -> None:
        status = os.fstat(artifact.file.fileno())
        if (identity := (status.st_dev, status.st_ino)) not in _names:
            _names[identity] = _name_for(artifact)
        banner = logging.getLogger("torch._export")
        disabled, banner.disabled = banner.disabled, True
        try:
            with current_device(device):
                self.plain_callable = torch._export.aot_load(_names[identity], str(device))
        finally:
            banner.disabled = disabled
        # The runner inside skips parsing the call's signature each time.
        runner = inspect.getclosurevars(self.plain_callable).nonlocals["runner"]
        self.run: Run = runner.run
        self.tensors: dict[str, Tensor] = runner.extract_constants_map(False)
        self._runner = runner

    def borrow(self, tensors: Mapping[str, Tensor]) -> None:
        """From now on, run on these tensors in place of its own of the same names. Nothing is copied."""
        names = self._runner.get_constant_names_to_original_fqns()
        renamed = {inner: tensors[name] for inner, name in names.items() if name in tensors}
        self._runner.update_constant_buffer(renamed, False, False, user_managed=True)


def _name_for(artifact: Artifact) -> str:
    """A path for dlopen. A library opens its own path again, to map its weights."""
    if artifact.route == DSO:
        return _path(os.dup(artifact.file.fileno()))
    # A package's code is loaded from memory, and the package then takes over its path: nothing is unpacked.
    descriptor = _in_memory(library_in_place(artifact.path, artifact.file, artifact.size))
    ctypes.CDLL(_path(descriptor))
    return _path(os.dup2(artifact.file.fileno(), descriptor, inheritable=False))


def load_program(library: bytes, device: torch.device) -> Run:
    """A program of the payload, loaded from memory so that no file is written."""
    aoti = torch._C._aoti
    if device.type == "cpu":
        return aoti.AOTIModelContainerRunnerCpu(_memory_file(library), 1).run  # type: ignore[return-value]
    # The single-threaded entry point records no event, so its launches can be captured in a graph.
    with current_device(device):
        runner = aoti.AOTIModelContainerRunnerCuda(_memory_file(library), 1, str(device), "", True)  # type: ignore[call-overload]
    return runner.run  # type: ignore[no-any-return]


@cache
def _memory_file(content: bytes) -> str:
    return _path(_in_memory(content))


def _in_memory(content: bytes) -> int:
    # Portable builds of Python, made against an old glibc, have no os.memfd_create.
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor: int = libc.memfd_create(b"torchchat-program", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with os.fdopen(descriptor, "wb", closefd=False) as file:
        file.write(content)
    return descriptor


def _path(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"
