"""Reads a checkpoint into its stored formats, one matrix at a time."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from torchchat.models.decoder import Decoder
from torchchat.models.matrix import Matrix
from torchchat.models.parameters import checkpoint_names, derived_tensors
from torchchat.models.progress import track
from torchchat.models.sources.checkpoint import CheckpointWeights
from torchchat.models.sources.formats.stored import Codes, Stored
from torchchat.models.sources.source import ModelSource, Weights
from torchchat.quantize.formats import FloatMatrix, IntegerMatrix, block_rows
from torchchat.quantize.kept import keeps, regroup
from torchchat.quantize.methods.calibrated import CalibratedSource, calibrated_values
from torchchat.quantize.methods.probe import probe_importance

# Values read from the checkpoint at once, which bounds the memory that widening them takes.
_SLAB_VALUES = {"cpu": 1 << 22, "cuda": 1 << 25}

Encode = Callable[[Tensor], dict[str, Tensor]]


def stored_tensors(
    decoder: Decoder, source: ModelSource, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """Each of the decoder's parameters by name, on `device` or the CPU, whichever took less copying."""
    modules = dict(decoder.named_modules())
    names = dict(checkpoint_names(decoder))
    searched = {
        name: matrix
        for name, parts in names.items()
        if isinstance(matrix := modules.get(name), IntegerMatrix) and matrix.method != "nearest"
        if not all(_kept(matrix, source.weights, part) for part in parts)
    }
    calibrated = {
        name: matrix
        for name, matrix in searched.items()
        if not any(_kept(matrix, source.weights, part) for part in names[name])
    }
    yield from derived_tensors(decoder)
    if any(matrix.method == "gptq" for matrix in calibrated.values()):
        for name, quantized in calibrated_values(calibrated, CalibratedSource.of(source), device):
            del names[name]
            for field, tensor in calibrated[name].store(quantized).items():
                yield f"{name}.{field}", calibrated[name].arrange(tensor.contiguous())
    importance = probe_importance(source, device) if searched.keys() & names.keys() else {}

    for name, parts in track(list(names.items()), "Reading weights"):
        module = modules.get(name)
        only_copied = module is None or isinstance(module, FloatMatrix)
        workplace = torch.device("cpu") if only_copied and not source.random_weights else device
        if not isinstance(module, Matrix):
            yield name, _stack([source.weights.load(part, workplace) for part in parts]).to(decoder.dtype)
            continue
        encode = partial(_search, searched[name], importance[name]) if name in searched else module.encode
        blocks = [
            block for part in parts for block in _encode(module, encode, source.weights, part, workplace)
        ]
        for field in list(blocks[0]):
            yield f"{name}.{field}", module.arrange(_stack([block.pop(field) for block in blocks]))


def _search(matrix: IntegerMatrix, importance: Tensor, values: Tensor) -> dict[str, Tensor]:
    return matrix.store(matrix.quantize(values, importance))


def _stored(weights: Weights, name: str) -> Stored | None:
    return weights.tensors[name] if isinstance(weights, CheckpointWeights) else None


def _kept(matrix: Matrix, weights: Weights, name: str) -> bool:
    return (stored := _stored(weights, name)) is not None and keeps(matrix, stored)


def _encode(
    matrix: Matrix, encode: Encode, weights: Weights, name: str, device: torch.device
) -> Iterator[dict[str, Tensor]]:
    """One tensor of the checkpoint in the matrix's format, as blocks of rows."""
    stored = _stored(weights, name)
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
    for slab in slabs:
        yield from map(encode, [slab] if only_copied else slab.split(block_rows(slab)))


def _stack(tensors: list[Tensor]) -> Tensor:
    return tensors[0].contiguous() if len(tensors) == 1 else torch.cat(tensors)
