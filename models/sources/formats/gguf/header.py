"""Parses a GGUF's metadata and its list of tensors. The gguf package takes seconds over a vocabulary."""

import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchchat.models.alignment import round_up
from torchchat.models.errors import TorchchatError

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_LENGTH = struct.Struct("<Q")


class TensorHeader(NamedTuple):
    shape: tuple[int, ...]  # rows first, as in torch
    type_id: int
    offset: int  # in the file


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, TensorHeader]]:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Parser(data).header()
    except OSError as error:
        raise TorchchatError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (struct.error, ValueError, KeyError, OverflowError, RecursionError) as error:
        raise TorchchatError(
            f"{path} is truncated or is not a GGUF file ({error}). Download it again."
        ) from error


class _Parser:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._position = 0

    def header(self) -> tuple[dict[str, Any], dict[str, TensorHeader]]:
        magic, version, tensor_count, key_count = self._unpack("4sIQQ")
        if magic != b"GGUF":
            raise ValueError(f"it starts with {magic!r}")
        if version not in (2, 3):
            raise ValueError(f"version {version}; 2 and 3 are read, in little-endian order")
        metadata = {self._strings(1)[0]: self._value(*self._unpack("I")) for _ in range(key_count)}
        tensors = {self._strings(1)[0]: self._tensor() for _ in range(tensor_count)}
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r}")
        start = round_up(self._position, alignment)
        return metadata, {name: t._replace(offset=start + t.offset) for name, t in tensors.items()}

    def _tensor(self) -> TensorHeader:
        (dimensions,) = self._unpack("I")
        *sizes, type_id, offset = self._unpack(f"{dimensions}QIQ")
        return TensorHeader(tuple(reversed(sizes)), type_id, offset)

    def _value(self, kind: int) -> Any:
        if kind == _ARRAY:
            return self._values(*self._unpack("IQ"))
        (value,) = self._values(kind, 1)
        # The shortest decimal that gives this float32 is what the model's config said, such as 1e-05.
        return float(str(np.float32(value))) if kind == _FLOAT32 else value

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self._strings(count)
        if kind == _ARRAY:
            return [self._value(kind) for _ in range(count)]
        return list(self._unpack(f"{count}{_NUMBERS[kind]}"))

    def _strings(self, count: int) -> list[str]:
        data, end, strings = self._data, self._position, []
        for _ in range(count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            strings.append(data[start:end].decode(errors="replace"))
        self._position = end
        return strings

    def _unpack(self, fields: str) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{fields}")
        values = layout.unpack_from(self._data, self._position)
        self._position += layout.size
        return values
