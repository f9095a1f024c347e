"""The layout of a .pt2: torch's zip, in which a whole .so lies uncompressed at a fixed offset."""

import zipfile
from pathlib import Path
from typing import BinaryIO

from torchchat.models.artifact.library import ALIGNMENT, CLOSING_MARK, Parts, read_parts, with_tail
from torchchat.models.artifact.payload import PARSING_ERRORS, damaged, foreign
from torchchat.models.artifact.routes import PT2

ROOT = "model"
LIBRARY_STEM = "data/aotinductor/model/model.wrapper"
LIBRARY = f"{ROOT}/{LIBRARY_STEM}.so"
LIBRARY_OFFSET = ALIGNMENT  # so that its weights can be mapped where they lie


def read_payload(path: Path, file: BinaryIO, size: int) -> bytes:
    return _library(path, file)[0].payload


def library_in_place(path: Path, file: BinaryIO, size: int) -> bytes:
    """The stock program's code, changed to find its weights from the end of the package."""
    parts, end = _library(path, file)
    file.seek(size - len(CLOSING_MARK))
    return with_tail(parts.elf, (parts.tail_size, CLOSING_MARK), (parts.tail_size + size - end, file.read()))


def _library(path: Path, file: BinaryIO) -> tuple[Parts, int]:
    """With the offset at which it ends."""
    try:
        with zipfile.ZipFile(file) as archive:
            entries = {entry.filename: entry for entry in archive.infolist()}
    except (*PARSING_ERRORS, OSError) as error:
        raise damaged(path, "is truncated or damaged: its list of contents cannot be read") from error
    file.seek(LIBRARY_OFFSET)
    if LIBRARY not in entries or file.read(4) != b"\x7fELF":
        raise foreign(
            path, PT2, "has no torchchat manifest: it is another program's archive, or was repacked"
        )
    size = entries[LIBRARY].file_size
    return read_parts(path, file, LIBRARY_OFFSET, size), LIBRARY_OFFSET + size
