"""The artifact's file layout, read without torch and without loading native code.

    stock program (ELF) | header, payload (zip) | weights and cache, closing mark

The second and third parts start at multiples of 16 KiB. The ELF header says where the first ends, and
torch finds the third from the end of the file.
"""

import io
import json
import os
import struct
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from torchchat.models.artifact.manifest import FORMAT_VERSION, Manifest
from torchchat.models.errors import TorchchatError
from torchchat.models.machine.resources import format_bytes
from torchchat.models.text.assets import TextAssets

_ALIGNMENT = 16384
_SIGNATURE = b"torchchat\0\0\0"
_HEADER = struct.Struct("<12sIQQII")  # signature, version, file size, payload size, CRCs of ELF and payload
_ELF_HEADER = struct.Struct("<6s34xQ10xHH2x")  # identity, section table's offset, entry size and count
_ELF_IDENTITY = b"\x7fELF\x02\x01"
_LARGEST_PART = 1 << 30  # of the ELF and the payload, which are read whole
_TEXT_FOLDER = "text/"
# zipfile raises RuntimeError for features that it lacks, and json for deep nesting.
_PARSING_ERRORS = (zipfile.BadZipFile, EOFError, KeyError, OverflowError, RuntimeError, TypeError, ValueError)

CLOSING_MARK = b"tchatend"  # torch checks that the file ends with the mark that the ELF holds


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def front_matter(
    elf: bytes, manifest: Manifest, text: TextAssets, programs: Mapping[str, bytes], tail_size: int
) -> bytes:
    """All that comes before `tail_size` bytes of weights, cache and closing mark."""
    files = {"manifest.json": json.dumps(manifest.to_json(), indent=1).encode(), **programs}
    files |= {_TEXT_FOLDER + name: content for name, content in text.files().items()}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    payload = buffer.getvalue()
    elf = elf[: _elf_size(elf)]
    elf = elf.ljust(_aligned(len(elf)), b"\0")
    size = len(elf) + _aligned(_HEADER.size + len(payload))
    header = _HEADER.pack(
        _SIGNATURE, FORMAT_VERSION, size + tail_size, len(payload), zlib.crc32(elf), zlib.crc32(payload)
    )
    return (elf + header + payload).ljust(size, b"\0")


def _elf_size(start: bytes) -> int:
    """Linkers put the section table last."""
    _, table_offset, entry_size, entries = _ELF_HEADER.unpack_from(start)
    return int(table_offset + entry_size * entries)


@dataclass(frozen=True)
class Artifact:
    path: Path
    file: BinaryIO  # stays open, so that the file that was checked is the one that is loaded
    size: int
    manifest: Manifest
    text: TextAssets
    files: Mapping[str, bytes]


def open_artifact(path: Path) -> Artifact:
    if not path.is_file():
        raise TorchchatError(
            f"There is no file {path}. Write one with `export MODEL --output-dso-path {path}`."
        )
    try:
        file = path.open("rb")
    except OSError as error:
        raise TorchchatError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        size = os.fstat(file.fileno()).st_size
        return _parse(path, file, size, _read_payload(path, file, size))
    except BaseException:
        file.close()
        raise


def _read_payload(path: Path, file: BinaryIO, size: int) -> bytes:
    def refusal(cause: str, remedy: str = "Copy it again, or export the model again.") -> TorchchatError:
        return TorchchatError(f"{path} {cause}. {remedy}")

    foreign = "Give a file that `torchchat export --output-dso-path` wrote."
    start = file.read(_ELF_HEADER.size)
    if not start.startswith(_ELF_IDENTITY):
        raise refusal("is not a compiled library" if start else "is empty", foreign)
    if len(start) < _ELF_HEADER.size or _elf_size(start) > size:
        raise refusal(f"is truncated: it ends inside its code, after {format_bytes(size)}")
    elf_size = _aligned(_elf_size(start))
    file.seek(elf_size)
    header = file.read(_HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(_SIGNATURE):
        raise refusal("has no torchchat manifest: it is another program's library, or is truncated", foreign)
    _, version, whole_size, payload_size, elf_crc, payload_crc = _HEADER.unpack(header)
    if version > FORMAT_VERSION:
        raise refusal(
            f"has format version {version}, and this torchchat reads up to {FORMAT_VERSION}",
            "Upgrade torchchat.",
        )
    if size != whole_size:
        fault = "is truncated" if size < whole_size else "has bytes added"
        raise refusal(f"{fault}: it has {size:,} bytes and was written with {whole_size:,}")
    if max(elf_size, payload_size) > _LARGEST_PART:
        raise refusal("is damaged: its header gives impossible sizes")
    payload = file.read(payload_size)
    file.seek(-len(CLOSING_MARK), os.SEEK_END)
    mark = file.read()
    file.seek(0)
    if (zlib.crc32(file.read(elf_size)), zlib.crc32(payload), mark) != (elf_crc, payload_crc, CLOSING_MARK):
        raise refusal("is damaged: a checksum does not match")
    return payload


def _parse(path: Path, file: BinaryIO, size: int, payload: bytes) -> Artifact:
    try:
        with zipfile.ZipFile(io.BytesIO(payload)) as archive:
            stored = [entry for entry in archive.infolist() if entry.compress_type == zipfile.ZIP_STORED]
            files = {entry.filename: archive.read(entry) for entry in stored}
        manifest = Manifest.from_json(json.loads(files["manifest.json"]))
        text_files = {
            name.removeprefix(_TEXT_FOLDER): content
            for name, content in files.items()
            if name.startswith(_TEXT_FOLDER)
        }
        return Artifact(path, file, size, manifest, TextAssets.restore(manifest.text, text_files), files)
    except _PARSING_ERRORS as error:
        raise TorchchatError(
            f"{path} has a manifest that cannot be read ({error!r}). Export it again."
        ) from error
