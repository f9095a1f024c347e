"""What kind of thing a model's name stands for."""

import os

_CHECKPOINT_SUFFIXES = (".safetensors", ".json", ".gguf", ".pt", ".pth", ".bin")


def is_artifact(model: str | os.PathLike[str]) -> bool:
    return keyword_for(model) == "dso_path"


def keyword_for(model: str | os.PathLike[str]) -> str:
    """The keyword of `load` that takes it: an artifact, a checkpoint's file, or any other model."""
    name = os.path.expanduser(model)  # noqa: PTH111 (os.path takes any text without raising)
    if not os.path.isfile(name):  # noqa: PTH113
        return "dso_path" if name.endswith(".so") else "model"
    return "checkpoint_path" if name.endswith(_CHECKPOINT_SUFFIXES) else "dso_path"
