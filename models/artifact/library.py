"""The layout of a .so.

    stock program (ELF) | header, payload (zip) | weights and cache, closing mark

The second and third parts start at multiples of 16 KiB. The ELF header says where the first ends, and
torch finds the third from the end of the file.
"""

import struct
import zlib
from pathlib import Path
from typing import BinaryIO, NamedTuple

from torchchat.models.alignment import round_up
from torchchat.models.artifact.manifest import FORMAT_VERSION
from torchchat.models.artifact.payload import (
    LARGEST_PAYLOAD,
    damaged,
    foreign,
    require_known_version,
    require_size,
)
from torchchat.models.artifact.routes import DSO
from torchchat.models.machine.resources import format_bytes

ALIGNMENT = 16384
_SIGNATURE = b"torchchat\0\0\0"
_HEADER = struct.Struct("<12sIQQII")  # signature, version, file size, payload size, CRCs of ELF and payload
_ELF_HEADER = struct.Struct("<6s34xQ10xHH2x")  # identity, section table's offset, entry size and count
_ELF_IDENTITY = b"\x7fELF\x02\x01"

CLOSING_MARK = b"tchatend"  # torch checks that the file ends with the mark that the ELF holds


class Parts(NamedTuple):
    elf: bytes
    payload: bytes
    tail_size: int  # of the weights, the cache and the closing mark


def _aligned(size: int) -> int:
    return round_up(size, ALIGNMENT)


def front_matter(elf: bytes, payload: bytes, tail_size: int) -> bytes:
    """All that comes before the tail."""
    elf = elf[: _elf_size(elf)]
    elf = elf.ljust(_aligned(len(elf)), b"\0")
    size = len(elf) + _aligned(_HEADER.size + len(payload))
    header = _HEADER.pack(
        _SIGNATURE, FORMAT_VERSION, size + tail_size, len(payload), zlib.crc32(elf), zlib.crc32(payload)
    )
    return (elf + header + payload).ljust(size, b"\0")


def with_tail(elf: bytes, old: tuple[int, bytes], new: tuple[int, bytes]) -> bytes:
    """The ELF records the size of its file's tail, and the file's last eight bytes. Changes that record."""
    before, after = (struct.pack("<q8s", *each) for each in (old, new))
    assert elf.count(before) == 1, "torch has changed how a library finds its weights"
    return elf.replace(before, after)


def _elf_size(start: bytes) -> int:
    """Linkers put the section table last."""
    _, table_offset, entry_size, entries = _ELF_HEADER.unpack_from(start)
    return int(table_offset + entry_size * entries)


def read_payload(path: Path, file: BinaryIO, size: int) -> bytes:
    return read_parts(path, file, 0, size).payload


def read_parts(path: Path, file: BinaryIO, base: int, size: int) -> Parts:
    """Checks the library that takes up `size` bytes of the file, from `base` on."""

    def read(offset: int, count: int) -> bytes:
        file.seek(base + offset)
        return file.read(count)

    start = read(0, _ELF_HEADER.size)
    if not start.startswith(_ELF_IDENTITY):
        raise foreign(path, DSO, "is not a 64-bit library")
    if len(start) < _ELF_HEADER.size or _elf_size(start) > size:
        raise damaged(path, f"is truncated: it ends inside its code, after {format_bytes(size)}")
    elf_size = _aligned(_elf_size(start))
    header = read(elf_size, _HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(_SIGNATURE):
        cause = "has no torchchat manifest: it is another program's library, or is truncated"
        raise foreign(path, DSO, cause)
    _, version, whole_size, payload_size, elf_crc, payload_crc = _HEADER.unpack(header)
    require_known_version(path, version)
    require_size(path, size, whole_size)
    if max(elf_size, payload_size) > LARGEST_PAYLOAD:
        raise damaged(path, "is damaged: its header gives impossible sizes")
    elf, payload = read(0, elf_size), read(elf_size + _HEADER.size, payload_size)
    mark = read(size - len(CLOSING_MARK), len(CLOSING_MARK))
    if (zlib.crc32(elf), zlib.crc32(payload), mark) != (elf_crc, payload_crc, CLOSING_MARK):
        raise damaged(path, "is damaged: a checksum does not match")
    return Parts(elf, payload, size - elf_size - _aligned(_HEADER.size + payload_size))
