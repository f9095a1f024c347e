"""Loads AOTInductor's libraries. Every private torch API that loading needs is used here."""

import inspect
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import BinaryIO

import torch
import torch._export
from torch import Tensor

from torchchat.models.machine.devices import current_device

Run = Callable[[Sequence[Tensor]], list[Tensor]]

# dlopen knows a library by its name, so a descriptor whose number has been a name is never closed.
_descriptors: dict[tuple[int, int], int] = {}


class StockProgram:
    """The artifact as `torch._export.aot_load` loads it. It owns the weights and the cache."""

    def __init__(self, file: BinaryIO, device: torch.device) -> None:
        status = os.fstat(file.fileno())
        if (identity := (status.st_dev, status.st_ino)) not in _descriptors:
            _descriptors[identity] = os.dup(file.fileno())
        banner = logging.getLogger("torch._export")
        disabled, banner.disabled = banner.disabled, True
        try:
            with current_device(device):
                self.plain_callable = torch._export.aot_load(
                    f"/proc/self/fd/{_descriptors[identity]}", str(device)
                )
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
    descriptor = os.memfd_create("torchchat-program")
    with os.fdopen(descriptor, "wb", closefd=False) as file:
        file.write(content)
    return f"/proc/self/fd/{descriptor}"
