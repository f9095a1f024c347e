"""Reads a checkpoint into its stored formats, one matrix at a time."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from torchchat.models.decoder import Decoder
from torchchat.models.matrix import Matrix
from torchchat.models.parameters import checkpoint_names, derived_tensors
from torchchat.models.progress import track
from torchchat.models.sources.checkpoint import CheckpointWeights
from torchchat.models.sources.formats.stored import Codes
from torchchat.models.sources.source import ModelSource, Weights
from torchchat.quantize.formats import FloatMatrix, IntegerMatrix
from torchchat.quantize.kept import keeps, regroup

# Values quantized at once: a CPU wants them in its cache, a GPU wants few launches.
_BLOCK_VALUES = {"cpu": 1 << 19, "cuda": 1 << 25}
# Values read from the checkpoint at once, which bounds the memory that widening them takes.
_SLAB_VALUES = {"cpu": 1 << 22, "cuda": 1 << 25}


def stored_tensors(
    decoder: Decoder, source: ModelSource, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """Each of the decoder's parameters by name, on `device` or the CPU, whichever took less copying."""
    modules = dict(decoder.named_modules())
    yield from derived_tensors(decoder)
    for name, parts in track(list(checkpoint_names(decoder)), "Reading weights"):
        matrix = modules.get(name)
        only_copied = matrix is None or isinstance(matrix, FloatMatrix)
        workplace = torch.device("cpu") if only_copied and not source.random_weights else device
        if not isinstance(matrix, Matrix):
            yield name, _stack([source.weights.load(part, workplace) for part in parts]).to(decoder.dtype)
            continue
        blocks = [block for part in parts for block in _encode(matrix, source.weights, part, workplace)]
        for field in list(blocks[0]):
            yield f"{name}.{field}", matrix.arrange(_stack([block.pop(field) for block in blocks]))


def _encode(matrix: Matrix, weights: Weights, name: str, device: torch.device) -> Iterator[dict[str, Tensor]]:
    """One tensor of the checkpoint in the matrix's format, as blocks of rows."""
    stored = weights.tensors[name] if isinstance(weights, CheckpointWeights) else None
    only_copied = isinstance(matrix, FloatMatrix)
    slabs: Iterable[Tensor]
    if stored is None or (only_copied and not stored.quantized):
        slabs = [weights.load(name, device)]
    elif stored.int4 and isinstance(matrix, IntegerMatrix) and keeps(matrix, stored):
        for rows in stored.slabs(_SLAB_VALUES[device.type]):
            own = Codes(*(field.to(device) for field in stored.int4.read(rows)))
            yield matrix.store(regroup(own, stored.int4.group_size, matrix))
        return
    else:
        slabs = (stored.read(rows).to(device) for rows in stored.slabs(_SLAB_VALUES[device.type]))
    block_rows = matrix.rows if only_copied else max(1, _BLOCK_VALUES[device.type] // matrix.columns)
    yield from (matrix.encode(block) for slab in slabs for block in slab.split(block_rows))


def _stack(tensors: list[Tensor]) -> Tensor:
    return tensors[0].contiguous() if len(tensors) == 1 else torch.cat(tensors)
