"""Lays a program and its weights out as a file.

ExecuTorch's own writer gives XNNPACK's data and the operators' constants separate bytes, and so would store a
tied matrix twice. Here a named segment may lie within the segment of constants.
"""

from typing import Any, BinaryIO

from executorch.exir import schema
from executorch.exir._serialize._program import PTEFile, _insert_flatbuffer_header, serialize_pte_binary

from torchchat.exporter.pte.products import NamedData, content_key
from torchchat.models.alignment import round_up
from torchchat.models.artifact.pte_file import EXTENDED_HEADER, EXTENDED_MARK, trailer

_ALIGNMENT = 128


def write_program(file: BinaryIO, program: Any, named_data: NamedData, payload: bytes) -> None:
    pieces: dict[str, tuple[int, bytes | memoryview]] = {}  # by content: an offset among the segments
    end = 0

    def place(key: str, data: bytes | memoryview) -> int:
        nonlocal end
        if key not in pieces:
            pieces[key] = end, data
            end = round_up(end + len(data), _ALIGNMENT)
        return pieces[key][0]

    offsets = [place(content_key(each.storage), each.storage) for each in program.constant_buffer]
    program.constant_buffer, program.constant_segment = [], schema.SubsegmentOffsets(0, offsets)
    program.segments, program.named_data = [schema.DataSegment(0, end)], []
    for key, data in named_data.items():
        program.named_data.append(schema.NamedData(key, len(program.segments)))
        program.segments.append(schema.DataSegment(place(key, data), len(data)))

    flatbuffer = bytes(serialize_pte_binary(PTEFile(program)))
    size = len(flatbuffer) + EXTENDED_HEADER.size
    start = round_up(size, _ALIGNMENT)
    header = EXTENDED_HEADER.pack(EXTENDED_MARK, EXTENDED_HEADER.size, size, start, end)
    file.write(front := _insert_flatbuffer_header(flatbuffer, r"ET\d\d", header))
    for offset, content in pieces.values():
        file.seek(start + offset)
        file.write(content)
    file.seek(start + end)
    file.write(trailer(front, payload))
