"""What kind of thing a model's name stands for."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchchat.models.artifact.container import Artifact, open_artifact
from torchchat.models.artifact.routes import ROUTES, named_artifact

_CHECKPOINT_SUFFIXES = (".safetensors", ".json", ".gguf", ".pt", ".pth", ".bin")


def is_artifact(model: str | os.PathLike[str]) -> bool:
    name = os.path.expanduser(model)  # noqa: PTH111 (os.path takes any text without raising)
    if not os.path.isfile(name):  # noqa: PTH113
        return name.endswith(tuple(route.suffix for route in ROUTES))
    return not name.endswith(_CHECKPOINT_SUFFIXES)


def keyword_for(model: str | os.PathLike[str]) -> str:
    """The keyword of `load` that takes it."""
    is_file = os.path.isfile(os.path.expanduser(model))  # noqa: PTH111, PTH113
    return "checkpoint_path" if is_file and not is_artifact(model) else "model"


def artifact_among(options: Mapping[str, Any]) -> Artifact | None:
    """Opens the artifact that those keywords of `load` name, by a route's keyword or as the model."""
    if named := named_artifact(options):
        return open_artifact(named[1], named[0])
    model = options["model"]
    return open_artifact(Path(model).expanduser()) if model is not None and is_artifact(model) else None
