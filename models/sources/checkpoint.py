"""Safetensors checkpoints: checked from their headers, then mapped a tensor at a time."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from torchchat.models.config import ModelConfig
from torchchat.models.errors import TorchchatError
from torchchat.models.sources.families import canonical_tensors, is_ignorable
from torchchat.models.sources.shards import find_shards
from torchchat.models.sources.weights import EMBEDDING, HEAD, weight_shapes

_FLOAT_DTYPES = ("F32", "F16", "BF16")


@dataclass(frozen=True)
class _Entry:
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    rows: slice | None = None
    add_one: bool = False


class SafetensorsWeights:
    def __init__(self, entries: dict[str, _Entry]) -> None:
        self._entries = entries

    def load(self, name: str, device: torch.device) -> Tensor:
        # A mapping for each tensor: its pages leave the process with it, and not with the whole file.
        entry = self._entries[name]
        with safe_open(entry.file, framework="pt") as file:
            tensor: Tensor = file.get_tensor(entry.key)
        tensor = tensor[entry.rows or slice(None)].to(device)
        return tensor.float() + 1 if entry.add_one else tensor


def open_checkpoint(checkpoint: Path, config: ModelConfig) -> tuple[SafetensorsWeights, ModelConfig]:
    """Checks a file or a folder against `config`, and gives the config that its tensors bear out."""
    entries = _under_canonical_names(_read_headers(checkpoint), config)
    weights = SafetensorsWeights(entries)
    if config.tied_head and HEAD in entries:
        cpu = torch.device("cpu")
        if EMBEDDING not in entries:  # Savers keep either name of a shared matrix.
            entries[EMBEDDING] = entries.pop(HEAD)
        elif torch.equal(weights.load(HEAD, cpu), weights.load(EMBEDDING, cpu)):
            del entries[HEAD]
        else:  # A head that was trained apart is used, as transformers does.
            config = replace(config, tied_head=False)
    _check(checkpoint, entries, weight_shapes(config))
    return weights, config


def _under_canonical_names(stored: dict[str, _Entry], config: ModelConfig) -> dict[str, _Entry]:
    origins = canonical_tensors(config, stored)
    heights: dict[str, int] = {}  # of the fused tensors
    for origin in origins.values():
        if origin.rows:
            heights[origin.name] = max(heights.get(origin.name, 0), origin.rows.stop)
    used = {origin.name for origin in origins.values()}
    entries = {key: entry for key, entry in stored.items() if key not in used}
    for name, (key, rows, add_one) in origins.items():
        if entry := stored.get(key):
            if rows and entry.shape[:1] == (heights[key],):
                entry = replace(entry, shape=(rows.stop - rows.start, *entry.shape[1:]))
            entries[name] = replace(entry, rows=rows, add_one=add_one)
    return entries


def _read_headers(checkpoint: Path) -> dict[str, _Entry]:
    shards = find_shards(checkpoint)
    if not shards:
        raise TorchchatError(
            f"{checkpoint} has no .safetensors file, and other formats are not supported. "
            "Download the model's safetensors, or try its shape with --random-weights."
        )
    entries: dict[str, _Entry] = {}
    for shard in shards:
        if not shard.is_file():
            raise TorchchatError(f"The checkpoint file {shard} is missing. Download it again.")
        try:
            with safe_open(shard, framework="pt") as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    if key in entries:
                        raise TorchchatError(
                            f"{key} is in {entries[key].file} and {shard}. Name one with --checkpoint-path."
                        )
                    if not is_ignorable(key):
                        header = file.get_slice(key)
                        entries[key] = _Entry(
                            shard.absolute(), key, tuple(header.get_shape()), header.get_dtype()
                        )
        except (SafetensorError, OSError) as error:
            raise TorchchatError(
                f"{shard} is truncated or is not a safetensors file ({error}). Download it again."
            ) from error
    return entries


def _check(checkpoint: Path, entries: dict[str, _Entry], shapes: dict[str, tuple[int, ...]]) -> None:
    remedy = "Check that the config and the checkpoint belong to the same model."
    missing = [name for name in shapes if name not in entries]
    if missing == [HEAD]:
        raise TorchchatError(
            f"{checkpoint} has no {HEAD}, and its config does not tie the head to the embedding. "
            'If they are one matrix, set "tie_word_embeddings": true.'
        )
    if missing:
        raise TorchchatError(f"{checkpoint} lacks {_some(missing)}. {remedy}")
    if unexplained := [name for name in entries if name not in shapes]:
        raise TorchchatError(
            f"{checkpoint} holds {_some(unexplained)}, which its config does not explain. {remedy}"
        )
    for name, shape in shapes.items():
        entry = entries[name]
        if entry.dtype not in _FLOAT_DTYPES:
            raise TorchchatError(
                f"{name} in {entry.file} is stored as {entry.dtype}, which is not supported. "
                "Use a checkpoint in fp32, fp16 or bf16, and --quantize."
            )
        if entry.shape != shape:
            raise TorchchatError(
                f"{name} in {entry.file} has the shape {list(entry.shape)}, "
                f"but the config calls for {list(shape)}. {remedy}"
            )


def _some(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
