"""Opens an artifact of any route, without torch and without loading native code."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import BinaryIO

from torchchat.models.artifact.manifest import Manifest
from torchchat.models.artifact.payload import foreign, unpack_payload
from torchchat.models.artifact.routes import DSO, ROUTES, Route, route_of_suffix
from torchchat.models.errors import TorchchatError
from torchchat.models.text.assets import TextAssets


@dataclass(frozen=True)
class Artifact:
    path: Path
    route: Route
    file: BinaryIO  # stays open, so that the file that was checked is the one that is loaded
    size: int
    manifest: Manifest
    text: TextAssets
    files: Mapping[str, bytes]

    @property
    def mode(self) -> str:
        """As in static, or onnx-dynamic."""
        shapes = "dynamic" if self.manifest.dynamic_shapes else "static"
        return shapes if self.route == DSO else f"{self.route.suffix[1:]}-{shapes}"


def open_artifact(path: Path, asked: Route | None = None) -> Artifact:
    """The file's first bytes tell its route, which must be the one `asked` for."""
    expected = asked or route_of_suffix(path) or DSO
    if not path.is_file():
        raise TorchchatError(
            f"There is no file {path}. Write one with `export MODEL {expected.output_flag} {path}`."
        )
    try:
        file = path.open("rb")
    except OSError as error:
        raise TorchchatError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        size, start = os.fstat(file.fileno()).st_size, file.read(8)
        route = next((route for route in ROUTES if re.match(route.signature, start, re.DOTALL)), None)
        if route is None:
            raise foreign(path, expected, f"is not a {expected.suffix} file" if start else "is empty")
        file.seek(0)
        payload = import_module(f"{__package__}.{route.container}").read_payload(path, file, size)
        if asked not in (None, route):
            raise TorchchatError(f"{path} is a {route.suffix} file. Name it with {route.flag}.")
        return Artifact(path, route, file, size, *unpack_payload(path, payload))
    except BaseException:
        file.close()
        raise
