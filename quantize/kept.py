"""What becomes of a checkpoint that is quantized already: each matrix is kept, widened or rounded again."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import torch

from torchchat.models.decoder import Decoder
from torchchat.models.matrix import Matrix
from torchchat.models.parameters import checkpoint_names
from torchchat.models.sources.checkpoint import CheckpointWeights
from torchchat.models.sources.formats.stored import Codes, Stored
from torchchat.models.sources.source import ModelSource
from torchchat.quantize.formats import IntegerMatrix
from torchchat.quantize.methods.rounding import Quantized
from torchchat.quantize.recipe import Recipe
from torchchat.quantize.scheme import Scheme

_GROUP_SIZES = (128, 64, 32)  # A longer group is split, and its scale repeated.
_SMALLEST_SCALE = 2.0**-24


def kept_schemes(decoder: Decoder, source: ModelSource, recipe: Recipe) -> dict[str, Scheme]:
    """The matrices that stay in 4 bits, by their name in a block or in the decoder.

    One compiled block serves every layer, so by itself a matrix stays only if it can in all of them.
    """
    tensors: dict[str, list[Stored]] = defaultdict(list)
    for name, _, tensor in _stored_matrices(decoder, source):
        tensors[name].append(tensor)
    tied = recipe.embedding or (recipe.head if source.config.tied_head else None)
    schemes = {}
    for name, parts in tensors.items():
        asked = {"embedding": tied, "head": recipe.head}.get(name, recipe.layer)
        for size in _GROUP_SIZES:
            suits = asked in (None, Scheme(4, None, False), Scheme(4, size, False))
            if suits and (all if asked is None else any)(_fits(part, size) for part in parts):
                schemes[name] = Scheme(4, size, symmetric=False, asked_method=asked.method if asked else None)
                break
    return schemes


def keeps(matrix: Matrix, tensor: Stored) -> bool:
    """Whether `matrix` takes the tensor's own codes."""
    return (
        isinstance(matrix, IntegerMatrix)
        and matrix.packing.bits == 4
        and matrix.zeros is not None
        and _fits(tensor, matrix.group_size)
    )


def _fits(tensor: Stored, group_size: int) -> bool:
    own = tensor.int4
    return own is not None and (own.group_size % group_size == 0 or own.group_size >= tensor.shape[1])


def regroup(own: Codes, own_group_size: int, matrix: IntegerMatrix) -> Quantized:
    """The same weights in the matrix's groups, with the positive scales that kernels count on."""
    codes = torch.nn.functional.pad(own.codes, (0, matrix.padded_columns - matrix.columns))
    codes = codes.unflatten(1, (matrix.groups, -1))
    starts = torch.arange(0, matrix.padded_columns, matrix.group_size, device=codes.device)
    groups = starts.clamp(max=matrix.columns - 1) // own_group_size
    scales, zeros = (field[:, groups, None] for field in (own.scales, own.zeros))
    # ~code is -1 - code, which mirrors the range from -8 to 7 onto itself.
    mirrored, used = scales < 0, scales != 0
    codes = (codes ^ -mirrored.to(torch.int8)) * used
    zeros = torch.where(mirrored, -1 - zeros, zeros) * used
    return Quantized(codes, scales.abs().clamp(min=_SMALLEST_SCALE), zeros)


def source_notices(decoder: Decoder, source: ModelSource) -> tuple[str, ...]:
    """What a user should know of how the stored values came from the files'."""
    kept, rounded, widened = Counter[str](), Counter[str](), Counter[str]()
    mixed = False
    for _, matrix, tensor in _stored_matrices(decoder, source):
        if tensor.quantized:
            fate = (
                kept if keeps(matrix, tensor) else rounded if isinstance(matrix, IntegerMatrix) else widened
            )
            fate[tensor.kind] += 1
            mixed |= fate is widened and _fits(tensor, min(_GROUP_SIZES))
    dtype = str(decoder.dtype).removeprefix("torch.")
    notices = [f"The adapter {source.adapter} is merged into the weights."] if source.adapter else []
    for counts, fate_in_words in (
        (kept, "Kept in int4 with the checkpoint's own values"),
        (rounded, "Rounded a second time, as --quantize asks"),
        (widened, f"Widened to {dtype}"),
    ):
        if counts:
            listed = ", ".join(f"{kind} ({n} tensor{'s' * (n > 1)})" for kind, n in sorted(counts.items()))
            notices.append(f"{fate_in_words}: {listed}.")
    if mixed:
        notices.append(
            "A matrix has one format in all layers, so 4-bit tensors were widened with those of other types. "
            """--quantize '{"linear:int4": {}}' keeps their values, and rounds only the others."""
        )
    return tuple(notices)


def _stored_matrices(decoder: Decoder, source: ModelSource) -> Iterator[tuple[str, Matrix, Stored]]:
    if not isinstance(source.weights, CheckpointWeights):
        return
    modules = dict(decoder.named_modules())
    for name, parts in checkpoint_names(decoder):
        if isinstance(matrix := modules.get(name), Matrix):
            yield from ((name.rpartition(".")[2], matrix, source.weights.tensors[part]) for part in parts)
