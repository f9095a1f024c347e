"""Reads the headers of a checkpoint in any format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from torchchat.models.artifact.routes import route_of_suffix
from torchchat.models.config import ModelConfig
from torchchat.models.errors import TorchchatError
from torchchat.models.sources.formats import meta_layout
from torchchat.models.sources.formats.gguf import tensors as gguf_tensors
from torchchat.models.sources.formats.gguf.config import translate_metadata
from torchchat.models.sources.formats.gguf.header import read_header
from torchchat.models.sources.formats.meta_params import read_params, translate_params
from torchchat.models.sources.formats.packed import unpack_matrices
from torchchat.models.sources.formats.pickles import Pickles
from torchchat.models.sources.formats.safetensors_files import read_safetensors
from torchchat.models.sources.formats.stored import Stored
from torchchat.models.sources.shards import PICKLE_SUFFIXES, find_shards


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    layout: Literal["hub", "meta", "gguf"]
    tensors: dict[str, Stored]  # under the layout's own names
    embedded_config: ModelConfig | None = None
    gguf_metadata: Mapping[str, Any] | None = None

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    @property
    def params_beside(self) -> Path | None:
        names = {"hub": ["config.json"], "meta": ["params.json", "config.json"], "gguf": []}[self.layout]
        return next((self.folder / name for name in names if (self.folder / name).is_file()), None)

    def read_params(self, path: Path) -> ModelConfig:
        return read_params(path, _vocab_size(self.tensors) if self.layout == "meta" else None)

    def in_hub_layout(self, config: ModelConfig) -> dict[str, Stored]:
        if self.layout == "meta":
            return meta_layout.to_hub_layout(self.tensors, config)
        return gguf_tensors.to_hub_layout(self.tensors, config) if self.layout == "gguf" else self.tensors


def read_checkpoint(path: Path, is_gguf: bool = False) -> Checkpoint:
    """`path` is a file or a folder. `is_gguf` overrules a file's suffix."""
    if path.is_file() and (route := route_of_suffix(path)):
        raise TorchchatError(f"{path} is an exported file, not a checkpoint. Run it with {route.flag}.")
    shards = find_shards(path)
    if not shards:
        raise TorchchatError(
            f"{path} has no .safetensors, .bin, .pth, .pt or .gguf checkpoint. "
            "Download the model's weights, or try its shape with --random-weights."
        )
    for shard in shards:
        if not shard.is_file():
            raise TorchchatError(f"The checkpoint file {shard} is missing. Download it again.")
    if is_gguf or shards[0].suffix == ".gguf":
        return _read_gguf(shards)
    pickles = Pickles(shards)
    files = pickles.headers() if shards[0].suffix in PICKLE_SUFFIXES else list(map(read_safetensors, shards))
    if scalars := [name for file in files for name, tensor in file.items() if not tensor.shape]:
        raise TorchchatError(f"{scalars[0]} in {path} is a single number. Use a checkpoint without it.")
    if not meta_layout.has_meta_layout(files[0]):
        return Checkpoint(path, "hub", unpack_matrices(_union(files), shards[0].parent))
    tensors, args = meta_layout.join_shards(files), pickles.model_args
    config = _translate(path, lambda: translate_params(args, _vocab_size(tensors))) if args else None
    return Checkpoint(path, "meta", tensors, config)


def _read_gguf(shards: list[Path]) -> Checkpoint:
    metadata, headers = zip(*map(read_header, shards), strict=True)
    tensors = _union(
        [
            {name: gguf_tensors.stored_tensor(shard, name, header) for name, header in file.items()}
            for shard, file in zip(shards, headers, strict=True)
        ]
    )
    config = _translate(shards[0], lambda: translate_metadata(metadata[0], tensors))
    return Checkpoint(shards[0], "gguf", tensors, config, metadata[0])


def _translate(path: Path, translate: Callable[[], ModelConfig]) -> ModelConfig:
    try:
        return translate()
    except TorchchatError as error:
        raise TorchchatError(f"{path}: {error}") from None


def _vocab_size(tensors: Mapping[str, Stored]) -> int:
    return tensors[meta_layout.EMBEDDING].shape[0]


def _union(files: list[dict[str, Stored]]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for name, tensor in (item for file in files for item in file.items()):
        if tensors.setdefault(name, tensor) is not tensor:
            raise TorchchatError(
                f"{name} is in {tensors[name].file} and {tensor.file}. Name one with --checkpoint-path."
            )
    return tensors
