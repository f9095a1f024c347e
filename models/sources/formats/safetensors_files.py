"""Safetensors: checked from the header, then mapped a tensor at a time."""

from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from torchchat.models.errors import TorchchatError
from torchchat.models.sources.formats.stored import Rows, Stored


def read_safetensors(path: Path) -> dict[str, Stored]:
    try:
        with safe_open(path, framework="pt") as file:
            headers = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
            return {
                key: Stored(path, tuple(h.get_shape()), h.get_dtype(), partial(_read, path.absolute(), key))
                for key, h in headers.items()
            }
    except (SafetensorError, OSError) as error:
        raise TorchchatError(
            f"{path} is truncated or is not a safetensors file ({error}). Download it again."
        ) from error


def _read(path: Path, key: str, rows: Rows) -> Tensor:
    # A mapping for each read: its pages leave the process with it, and not with the whole file.
    with safe_open(path, framework="pt") as file:
        tensor: Tensor = file.get_tensor(key)
    return tensor[rows]
