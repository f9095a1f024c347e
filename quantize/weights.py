"""Reads a checkpoint into its stored formats, one matrix at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchchat.models.decoder import Decoder
from torchchat.models.matrix import Matrix
from torchchat.models.parameters import checkpoint_names, derived_tensors
from torchchat.models.progress import track
from torchchat.models.sources.source import ModelSource
from torchchat.quantize.formats import FloatMatrix

# Values quantized at once: a CPU wants them in its cache, a GPU wants few launches.
_BLOCK_VALUES = {"cpu": 1 << 19, "cuda": 1 << 25}


def stored_tensors(
    decoder: Decoder, source: ModelSource, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """Each of the decoder's parameters by name, on `device` or the CPU, whichever took less copying."""
    modules = dict(decoder.named_modules())
    cpu = torch.device("cpu")
    yield from derived_tensors(decoder)
    for name, parts in track(list(checkpoint_names(decoder)), "Reading weights"):
        matrix = modules.get(name)
        only_copied = matrix is None or isinstance(matrix, FloatMatrix)
        workplace = cpu if only_copied and not source.random_weights else device
        tensors = (source.weights.load(part, workplace) for part in parts)
        if not isinstance(matrix, Matrix):
            yield name, _stack(list(tensors)).to(decoder.dtype)
            continue
        rows = matrix.rows if only_copied else max(1, _BLOCK_VALUES[device.type] // matrix.columns)
        blocks = [matrix.encode(block) for tensor in tensors for block in tensor.split(rows)]
        for field in blocks[0]:
            yield f"{name}.{field}", matrix.arrange(_stack([block[field] for block in blocks]))


def _stack(tensors: list[Tensor]) -> Tensor:
    return tensors[0].contiguous() if len(tensors) == 1 else torch.cat(tensors)
