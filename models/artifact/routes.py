"""The kinds of file that a model can be exported as."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torchchat.models.errors import TorchchatError, how_to_install


@dataclass(frozen=True)
class Route:
    keyword: str  # of `load`
    suffix: str
    title: str
    signature: bytes  # a pattern that the file's first bytes match
    # Modules, which are imported on demand: the first has `read_payload`, the second `settle` and `export`.
    container: str
    exporter: str
    backend: str  # a module and a class
    extra: str | None = None  # None: AOTInductor compiles it, and torch runs it

    @property
    def flag(self) -> str:
        return f"--{self.keyword.replace('_', '-')}"

    @property
    def output_flag(self) -> str:
        return f"--output{self.flag[1:]}"

    def require(self, *packages: str) -> None:
        if missing := [name for name in packages if find_spec(name) is None]:
            raise TorchchatError(
                f"{self.title} needs {', '.join(missing)}. {how_to_install(self.extra or '')}"
            )


DSO = Route("dso_path", ".so", "a shared library", rb"\x7fELF", "library", "dso", "aoti.dso.DsoBackend")
PT2 = Route(
    "aoti_package_path", ".pt2", "an AOTInductor package", rb"PK\x03\x04", "package", "pt2", DSO.backend
)
ONNX = Route("onnx_path", ".onnx", "ONNX", rb"\x08", "onnx_file", "onnx", "onnx.OnnxBackend", "onnx")
PTE = Route(
    "pte_path", ".pte", "ExecuTorch", rb"....ET\d\d", "pte_file", "pte", "pte.PteBackend", "executorch"
)
ROUTES = DSO, PT2, PTE, ONNX  # the loosest signature last


def route_of_suffix(path: Path) -> Route | None:
    return next((route for route in ROUTES if route.suffix == path.suffix.lower()), None)


def named_artifact(options: Mapping[str, Any], output: bool = False) -> tuple[Route, Path] | None:
    """The one route that those keywords give a path."""
    paths = {route: options.get("output_" * output + route.keyword) for route in ROUTES}
    given = [(route, Path(path).expanduser()) for route, path in paths.items() if path is not None]
    if len(given) > 1:
        flags = " and ".join(route.output_flag if output else route.flag for route, _ in given)
        raise TorchchatError(f"{flags} each name an artifact. Give one of them.")
    return given[0] if given else None
