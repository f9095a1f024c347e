"""Exports a model as an AOTInductor package: the .so, written straight into torch's archive."""

import json
import struct
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from torch.export.pt2_archive import constants

from torchchat.exporter import dso
from torchchat.exporter.order import Order
from torchchat.models.artifact.manifest import Manifest, Target
from torchchat.models.artifact.package import LIBRARY, LIBRARY_OFFSET, LIBRARY_STEM, ROOT
from torchchat.models.sources.source import ModelSource

settle = dso.settle

_READ_AT_ONCE = 1 << 20
_PADDING = struct.Struct("<2sH")  # an extra field's kind, as torch pads, and its length


def export(source: ModelSource, order: Order) -> Manifest:
    return dso.export(source, order, _archive)


@contextmanager
def _archive(file: BinaryIO, manifest: Manifest) -> Iterator[None]:
    """torch's own writer would hold the weights in memory, and write out the empty cache."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in _small_files(manifest.target).items():
            archive.writestr(zipfile.ZipInfo(f"{ROOT}/{name}"), content)
        entry = zipfile.ZipInfo(LIBRARY)
        entry.header_offset = file.tell()
        file.seek(LIBRARY_OFFSET)
        yield
        archive.start_dir = file.tell()
        entry.file_size = entry.compress_size = archive.start_dir - LIBRARY_OFFSET
        entry.CRC = _checksum(file)
        gap = LIBRARY_OFFSET - entry.header_offset - len(entry.FileHeader()) - _PADDING.size
        entry.extra = _PADDING.pack(b"FB", gap) + bytes(gap)
        file.seek(entry.header_offset)
        file.write(entry.FileHeader())
        entry.extra = b""
        archive.filelist.append(entry)


def _small_files(target: Target) -> dict[str, str]:
    metadata = {
        "AOTI_DEVICE_KEY": target.device_type,
        "AOTI_PLATFORM": sys.platform,
        "AOTI_MACHINE": target.machine,
    }
    if target.device_type == "cuda":
        metadata["AOTI_COMPUTE_CAPABILITY"] = target.instruction_set.removeprefix("sm_")
    return {
        constants.ARCHIVE_FORMAT_PATH: constants.ARCHIVE_FORMAT_VALUE,
        constants.ARCHIVE_VERSION_PATH: constants.ARCHIVE_VERSION_VALUE,
        ".data/version": "6\n",  # of torch's zip reader
        "byteorder": sys.byteorder,
        f"{LIBRARY_STEM}.cpp": "",  # torch 2.11 finds the metadata by this file's name
        f"{LIBRARY_STEM}_metadata.json": json.dumps(metadata),
    }


def _checksum(file: BinaryIO) -> int:
    """Of the library, which was not written in order."""
    file.seek(LIBRARY_OFFSET)
    checksum = 0
    while block := file.read(_READ_AT_ONCE):
        checksum = zlib.crc32(block, checksum)
    return checksum
