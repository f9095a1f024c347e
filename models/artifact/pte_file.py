"""The layout of a .pte.

    program (flatbuffer) | segments (weights) | header, payload (zip)

ExecuTorch's own header says where the first two parts end, and its runtime reads no further.
"""

import struct
import zlib
from pathlib import Path
from typing import BinaryIO

from torchchat.models.artifact.manifest import FORMAT_VERSION
from torchchat.models.artifact.payload import (
    LARGEST_PAYLOAD,
    damaged,
    foreign,
    require_known_version,
    require_size,
)
from torchchat.models.artifact.routes import PTE

# At byte 8: a mark, this header's size, the program's size, the segments' start and their size.
EXTENDED_HEADER = struct.Struct("<4sIQQQ")
EXTENDED_MARK = b"eh00"
_SIGNATURE = b"torchchat\0\0\0"
_HEADER = struct.Struct("<12sIQII")  # signature, version, payload size, CRCs of program and payload


def trailer(program: bytes, payload: bytes) -> bytes:
    """All that follows the segments."""
    checksums = zlib.crc32(program), zlib.crc32(payload)
    return _HEADER.pack(_SIGNATURE, FORMAT_VERSION, len(payload), *checksums) + payload


def read_payload(path: Path, file: BinaryIO, size: int) -> bytes:
    def read(offset: int, count: int) -> bytes:
        file.seek(offset)
        return file.read(count)

    unknown = foreign(path, PTE, "has no torchchat manifest: it is another program's .pte, or is truncated")
    extended = read(8, EXTENDED_HEADER.size)
    if len(extended) < EXTENDED_HEADER.size:
        raise unknown
    mark, extended_size, program_size, segments_start, segments_size = EXTENDED_HEADER.unpack(extended)
    if (mark, extended_size) != (EXTENDED_MARK, EXTENDED_HEADER.size):
        raise unknown
    if (end := segments_start + segments_size) > size:
        raise damaged(path, f"is truncated: it has {size:,} bytes, and its weights end at {end:,}")
    header = read(end, _HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(_SIGNATURE):
        raise unknown
    _, version, payload_size, *checksums = _HEADER.unpack(header)
    require_known_version(path, version)
    require_size(path, size, end + _HEADER.size + payload_size)
    if max(program_size, payload_size) > LARGEST_PAYLOAD:
        raise damaged(path, "is damaged: its header gives impossible sizes")
    program, payload = read(0, program_size), read(end + _HEADER.size, payload_size)
    if [zlib.crc32(program), zlib.crc32(payload)] != checksums:
        raise damaged(path, "is damaged: a checksum does not match")
    return payload
