"""Writes `--profile`'s Chrome trace."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from torchchat.models.errors import TorchchatError


def trace_path(stem: str) -> Path:
    """Checked ahead, since the profiler only logs a failure to write."""
    path = Path(f"{stem}.json")
    if (
        path.is_dir()
        or not path.parent.is_dir()
        or not os.access(path if path.exists() else path.parent, os.W_OK)
    ):
        raise TorchchatError(f"--profile cannot write {path}. Create its folder, or choose another path.")
    return path


@contextmanager
def tracing(path: Path) -> Iterator[None]:
    with torch.profiler.profile() as profiler:
        yield
    profiler.export_chrome_trace(str(path))
    print(f"Wrote a Chrome trace to {path}", file=sys.stderr)
