"""The layout of a .onnx: a protobuf ModelProto, whose metadata holds the payload.

Only the outermost fields are read here, which passes over the graph and its weights, and needs no library.
"""

import base64
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from torchchat.models.artifact.payload import LARGEST_PAYLOAD, PARSING_ERRORS, damaged, foreign, require_size
from torchchat.models.artifact.routes import ONNX
from torchchat.models.errors import TorchchatError

_PAYLOAD_KEY, _DATA_KEY = "torchchat.payload", "torchchat.data_file"
_GRAPH, _METADATA = 7, 14  # fields of a ModelProto
_NUMBER, _SIZED = 0, 2  # protobuf's wire types
_MOST_FIELDS = 4096  # a model has about ten


class DataFile(NamedTuple):
    """Holds the weights of a model that is too large for protobuf, in the model's folder."""

    name: str
    size: int


def metadata(payload: bytes, data_file: DataFile | None) -> dict[str, str]:
    entries = {_PAYLOAD_KEY: base64.b64encode(payload).decode()}
    return entries | {_DATA_KEY: json.dumps(data_file._asdict())} if data_file else entries


def graph_header(size: int) -> bytes:
    """Six bytes whatever the size, so that it can be filled in once the graph is written."""
    digits = [size >> shift & 0x7F | 0x80 * (shift < 28) for shift in range(0, 35, 7)]
    return bytes([_GRAPH << 3 | _SIZED, *digits])


def read_payload(path: Path, file: BinaryIO, size: int) -> bytes:
    try:
        entries = _read_metadata(file, size)
        if _PAYLOAD_KEY not in entries:
            raise foreign(path, ONNX, "has no torchchat manifest: it is another program's model")
        payload, data_file = base64.b64decode(entries[_PAYLOAD_KEY], validate=True), _data_file(entries)
    except EOFError:
        raise damaged(path, f"is truncated: it ends after {size:,} bytes") from None
    except PARSING_ERRORS:
        raise foreign(path, ONNX, "is damaged, or is not an ONNX model") from None
    if data_file:
        data_path = path.resolve().with_name(data_file.name)
        if not data_path.is_file():
            raise damaged(data_path, f"is missing, and holds the weights of {path.name}")
        if data_path.resolve().parent != data_path.parent:
            raise TorchchatError(
                f"{data_path} is a link out of the model's folder, which ONNX Runtime does not follow. "
                "Put a copy of the file in its place."
            )
        require_size(data_path, data_path.stat().st_size, data_file.size)
    return payload


def data_path_of(path: Path) -> Path | None:
    """The data file that an export to this very path wrote, if such a model is there."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            data_file = _data_file(_read_metadata(file, path.stat().st_size))
    except (OSError, *PARSING_ERRORS):
        return None
    named_after = data_file and data_file.name.rsplit(".", 2)[::2] == [path.name, "data"]
    return path.with_name(data_file.name) if data_file and named_after else None


def _data_file(entries: dict[str, bytes]) -> DataFile | None:
    if _DATA_KEY not in entries:
        return None
    name, size = DataFile(**json.loads(entries[_DATA_KEY]))
    if not name or Path(name).name != name:
        raise ValueError("a data file lies in the model's folder")
    return DataFile(name, int(size))


def _read_metadata(file: BinaryIO, size: int) -> dict[str, bytes]:
    entries, has_graph = {}, False
    for field, length in _sized_fields(file, size):
        has_graph |= field == _GRAPH
        if field == _METADATA and length <= LARGEST_PAYLOAD:
            entry = io.BytesIO(file.read(length))
            parts = {part: entry.read(count) for part, count in _sized_fields(entry, length)}
            entries[parts.get(1, b"").decode()] = parts.get(2, b"")
    if not has_graph:
        raise EOFError
    return entries


def _sized_fields(file: BinaryIO, size: int) -> Iterator[tuple[int, int]]:
    """The number and length of each field that is not a plain number, with the file at its content."""
    for _ in range(_MOST_FIELDS):
        if file.tell() == size:
            return
        field, kind = divmod(_read_number(file), 8)
        if kind not in (_NUMBER, _SIZED):
            break
        length = _read_number(file)
        if kind == _SIZED:
            if (end := file.tell() + length) > size:
                raise EOFError
            yield field, length
            file.seek(end)
    raise ValueError("not the fields of a model")


def _read_number(file: BinaryIO) -> int:
    """Seven bits a byte, the lowest first."""
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            raise EOFError
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise ValueError("a number has more than 64 bits")
