"""Which model a name means, decided without torch or the network."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from torchchat.models.config import ModelConfig
from torchchat.models.errors import TorchchatError
from torchchat.models.sources.aliases import KnownModel, find_known_model, unknown_model_error
from torchchat.models.sources.hub_config import read_config


@dataclass(frozen=True)
class NamedModel:
    name: str  # A Hub id or a folder's own name, never a path, as artifacts store it.
    folder: Path | None = None
    known: KnownModel | None = None


def identify(model: str) -> NamedModel:
    """A folder that holds a model wins over an alias or a Hub id of the same spelling."""
    folder = os.path.expanduser(model)  # noqa: PTH111 (os.path takes any text without raising)
    if model and os.path.isfile(f"{folder}/config.json"):  # noqa: PTH113
        return NamedModel(folder_name(Path(folder)), folder=Path(folder))
    if known := find_known_model(model):
        return NamedModel(known.name, known=known)
    if os.path.isdir(folder):  # noqa: PTH112
        return NamedModel(folder_name(Path(folder)), folder=Path(folder))
    if os.path.isfile(folder):  # noqa: PTH113
        raise TorchchatError(
            f"{model} is a file. Name its folder, or pass it as --checkpoint-path. "
            "An artifact goes after its own flag, such as --dso-path, with no second one beside it."
        )
    if re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", model, re.ASCII) and not re.search(r"--|\.\.", model):
        return NamedModel(model)
    raise unknown_model_error(model)


def folder_name(folder: Path) -> str:
    return folder.resolve().name


def check_model_matches(model: str, name: str, config: ModelConfig) -> None:
    """Raises unless `model` can be the one that an artifact records as `name` and `config`."""
    named = identify(model)
    expected = named.known.config if named.known else None
    if named.folder:
        expected = read_config(named.folder / "config.json")

    # Two Hub ids, or two folders, must agree by name. A folder may be a copy of a Hub model under any name.
    if ("/" in name) == ("/" in named.name) or expected is None:
        if named.name.lower() != name.lower() and named.name.lower().rpartition("/")[2] != name.lower():
            raise TorchchatError(
                f"The artifact holds {name}, not {named.name}. Leave the model's name out, or export {model}."
            )
        if named.folder is None:
            return
    if expected and (difference := architecture_difference(config, expected)):
        raise TorchchatError(
            f"The artifact holds {name}, not {named.name} ({difference}). "
            f"Leave the model's name out, or export {model}."
        )


def architecture_difference(actual: ModelConfig, expected: ModelConfig) -> str | None:
    """The first difference, in words. An export may shorten the context, and a checkpoint untie the head."""
    ours, theirs = actual.to_json(), expected.to_json()
    for field in ours:
        if field not in ("context_length", "tied_head") and ours[field] != theirs[field]:
            return f"{field} is {ours[field]}, not {theirs[field]}"
    return None
