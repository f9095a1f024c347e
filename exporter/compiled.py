"""A compiled program, and the cache that keeps it for other weights of the same architecture."""

import hashlib
import json
import os
import time
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from torchchat.models.artifact.library import CLOSING_MARK
from torchchat.models.artifact.manifest import Program, Target
from torchchat.models.machine.resources import compiler_command
from torchchat.quantize.plan import Plan

_KEPT_SECONDS = 30 * 24 * 3600


class Constant(NamedTuple):
    """Where the library looks for a tensor, from the start of its file's tail."""

    name: str
    offset: int
    size: int


@dataclass(frozen=True)
class Compiled:
    library: bytes
    constants: tuple[Constant, ...]

    @property
    def tail_size(self) -> int:
        return sum(constant.size for constant in self.constants) + len(CLOSING_MARK)

    def save(self, path: Path) -> None:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("library", self.library)
            archive.writestr("constants", json.dumps(self.constants))

    @classmethod
    def load(cls, path: Path) -> "Compiled | None":
        """None when the entry is absent or damaged."""
        try:
            with zipfile.ZipFile(path) as archive:
                constants = tuple(Constant(*fields) for fields in json.loads(archive.read("constants")))
                return cls(archive.read("library"), constants)
        except (FileNotFoundError, zipfile.BadZipFile):
            return None


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torchchat"
    return Path(os.environ.get("TORCHCHAT_CACHE") or default).absolute()


def cache_entry(plan: Plan, target: Target, program: Program) -> Path:
    identity = repr((plan, target, program, compiler_command(), _source_digest()))
    return (
        cache_folder() / "programs" / f"{program.name}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    )


def prune_cache() -> None:
    """A new version of this code or of torch leaves all older entries unused."""
    for entry in (cache_folder() / "programs").glob("*"):
        with suppress(OSError):  # another export has pruned it
            if entry.stat().st_mtime < time.time() - _KEPT_SECONDS:
                entry.unlink()


@cache
def _source_digest() -> str:
    """Changes with any code that could be traced."""
    digest = hashlib.sha256()
    for package in ("models", "quantize", "exporter"):
        for path in sorted((Path(__file__).parents[1] / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
