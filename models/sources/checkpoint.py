"""A checkpoint's tensors under the decoder's names, checked against a config before any is read."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchchat.models.config import ModelConfig
from torchchat.models.errors import TorchchatError
from torchchat.models.sources.families import Origin, canonical_tensors, is_ignorable
from torchchat.models.sources.formats.files import Checkpoint
from torchchat.models.sources.formats.lora import Adapter
from torchchat.models.sources.formats.stored import ALL_ROWS, FLOAT_KINDS, Stored
from torchchat.models.sources.weights import EMBEDDING, HEAD, weight_shapes


@dataclass(frozen=True)
class CheckpointWeights:
    tensors: dict[str, Stored]

    def load(self, name: str, device: torch.device) -> Tensor:
        return self.tensors[name].read(ALL_ROWS).to(device)


def open_checkpoint(
    checkpoint: Checkpoint, config: ModelConfig, adapter: Adapter | None = None
) -> tuple[CheckpointWeights, ModelConfig]:
    """Also gives the config that the tensors bear out, in which the head may have come untied."""
    stored = {name: t for name, t in checkpoint.in_hub_layout(config).items() if not is_ignorable(name)}
    origins = canonical_tensors(config, stored)
    embedding, head = origins[EMBEDDING].name, origins[HEAD].name
    if config.tied_head and head in stored:
        if embedding not in stored:  # Savers keep either name of a shared matrix.
            stored[embedding] = stored.pop(head)
        elif _equal(stored[head], stored[embedding]):
            del stored[head]
        else:  # A head that was trained apart is used, as transformers does.
            config = replace(config, tied_head=False)
    _drop_empty_biases(stored, origins)
    _check(checkpoint, stored, _stored_shapes(config, origins))
    if adapter:
        if config.tied_head and (adapter.changes(embedding) or adapter.changes(head)):
            stored[head], config = stored[embedding], replace(config, tied_head=False)
        stored = adapter.merge(stored)
    return CheckpointWeights({name: _cut(stored, origins[name]) for name in weight_shapes(config)}), config


def _cut(stored: dict[str, Stored], origin: Origin) -> Stored:
    tensor = stored[origin.name].select(origin.rows) if origin.rows else stored[origin.name]
    return tensor.plus(1) if origin.add_one else tensor


def _equal(one: Stored, other: Stored) -> bool:
    return one.shape == other.shape and all(torch.equal(one.read(r), other.read(r)) for r in one.slabs())


def _drop_empty_biases(stored: dict[str, Stored], origins: dict[str, Origin]) -> None:
    """Some quantizers give every matrix a bias, of zeros where the model has none."""
    wanted = {origin.name for origin in origins.values()}
    for name in [name for name in stored if name.endswith(".bias") and name not in wanted]:
        if not stored[name].read(ALL_ROWS).any():
            del stored[name]


def _stored_shapes(config: ModelConfig, origins: dict[str, Origin]) -> dict[str, tuple[int, ...]]:
    """A fused tensor is as tall as its parts together."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, (rows, *columns) in weight_shapes(config).items():
        stored = origins[name].name
        shapes[stored] = (shapes.get(stored, (0,))[0] + rows, *columns)
    return shapes


def _check(checkpoint: Checkpoint, stored: dict[str, Stored], shapes: dict[str, tuple[int, ...]]) -> None:
    path, remedy = checkpoint.path, "Check that the config and the checkpoint belong to the same model."
    missing = [name for name in shapes if name not in stored]
    if missing == [HEAD]:
        raise TorchchatError(
            f"{path} has no {HEAD}, and its config does not tie the head to the embedding. "
            'If they are one matrix, set "tie_word_embeddings": true.'
        )
    if missing:
        raise TorchchatError(f"{path} lacks {_some(missing)}. {remedy}")
    if unexplained := [name for name in stored if name not in shapes]:
        raise TorchchatError(
            f"{path} holds {_some(unexplained)}, which its config does not explain. {remedy}"
        )
    for name, shape in shapes.items():
        tensor = stored[name]
        if not tensor.quantized and tensor.kind not in FLOAT_KINDS.values():
            raise TorchchatError(
                f"{name} in {tensor.file} is stored as {tensor.kind}, which is not supported. "
                "Use a checkpoint in fp32, fp16 or bf16, and --quantize."
            )
        if tensor.shape != shape:
            raise TorchchatError(
                f"{name} in {tensor.file} has the shape {list(tensor.shape)}, "
                f"but the config calls for {list(shape)}. {remedy}"
            )


def _some(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
