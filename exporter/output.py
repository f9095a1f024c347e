"""An output file that is whole or absent."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from torchchat.models.errors import TorchchatError
from torchchat.models.machine.resources import require_room


@contextmanager
def replacing(path: Path, expected_size: int, partial_name: str | None = None) -> Iterator[BinaryIO]:
    """A file that takes `path`'s place on success. Its name is fixed, so a killed run's is reused."""
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise TorchchatError(f"{path} is a folder or a device. Give a file's name, such as model.so.")
    partial = path.with_name(f".{partial_name or path.name}.partial")
    try:
        file = os.fdopen(os.open(partial, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "r+b")
    except OSError as error:
        raise TorchchatError(
            f"Cannot write in {path.parent}: {error.strerror}. Create the folder, or choose another."
        ) from error
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), partial.stat()):
                raise BlockingIOError
        except (BlockingIOError, FileNotFoundError):
            raise TorchchatError(
                f"Another export is writing {path}. Wait for it, or choose another name."
            ) from None
        try:
            file.truncate(0)
            require_room(
                expected_size,
                shutil.disk_usage(path.parent).free,
                f"disk space in {path.parent}",
                "Free some, choose another folder, or shrink the model with --quantize.",
            )
            yield file
            file.flush()
            os.fsync(file.fileno())
            partial.replace(path)
        except BaseException as error:
            partial.unlink(missing_ok=True)
            if isinstance(error, OSError):
                raise TorchchatError(
                    f"The export stopped: {error}. Mend that and run it again; {path} is unchanged."
                ) from error
            raise
