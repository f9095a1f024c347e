"""What `torch.save` writes, mapped and read with `weights_only`, which runs no code from the file."""

import pickle
import re
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchchat.models.errors import TorchchatError
from torchchat.models.sources.formats.stored import FLOAT_KINDS, Rows, Stored

# torch maps a file whole, so the pages that were read stay until it is mapped afresh, this many times in all.
_REMAPS = 32


class Pickles:
    """The files of one checkpoint."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths = paths
        self._mapped: dict[Path, dict[str, Tensor]] = {}
        self._bytes_read = 0
        self._total_bytes = 0
        self.model_args: dict[str, Any] | None = None  # llama2.c keeps the sizes beside the tensors

    def headers(self) -> list[dict[str, Stored]]:
        files = []
        for path in self._paths:
            tensors, self.model_args = _load(path)
            self._total_bytes += sum(tensor.nbytes for tensor in tensors.values())
            files.append({key: self._describe(path, key, tensor) for key, tensor in tensors.items()})
        return files

    def _describe(self, path: Path, key: str, tensor: Tensor) -> Stored:
        kind = FLOAT_KINDS.get(tensor.dtype, "I32" if tensor.dtype == torch.int32 else str(tensor.dtype))
        return Stored(path, tuple(tensor.shape), kind, partial(self._read, path.absolute(), key))

    def _read(self, path: Path, key: str, rows: Rows) -> Tensor:
        if self._bytes_read > self._total_bytes // _REMAPS:
            self._mapped, self._bytes_read = {}, 0
        if path not in self._mapped:
            self._mapped[path] = _load(path)[0]
        tensor = self._mapped[path][key].detach()[rows]
        self._bytes_read += tensor.nbytes
        return tensor


def _load(path: Path) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise TorchchatError(
            f"{path} holds more than tensors{f' ({named[1]})' if named else ''}, and loading that could run "
            "code. Save only the model's state_dict(), or use safetensors."
        ) from None  # torch's own message suggests the unsafe way.
    except Exception:  # A damaged pickle can fail in any way.
        raise TorchchatError(
            f"{path} is truncated, or is not what torch.save has written since 1.6. Download it again."
        ) from None
    model_args = None
    if isinstance(content, dict) and isinstance(content.get("model"), dict):
        content, model_args = content["model"], content.get("model_args")
    if not isinstance(content, dict) or not all(
        isinstance(key, str) and isinstance(value, Tensor) and value.layout == torch.strided
        for key, value in content.items()
    ):
        raise TorchchatError(f"{path} does not map names to tensors. Save the model's state_dict().")
    # torch.compile wraps a model in a module of this name.
    tensors = {key.removeprefix("_orig_mod."): tensor for key, tensor in content.items()}
    return tensors, model_args if isinstance(model_args, dict) else None
