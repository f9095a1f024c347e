"""Products with many tokens through oneDNN, on CPUs that have instructions for int8 or bfloat16."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchchat.models.alignment import round_up
from torchchat.models.compiling.materialize import materialize
from torchchat.quantize.formats import IntegerMatrix
from torchchat.quantize.formats.interleaved import InterleavedMatrix
from torchchat.quantize.kernels.cpu.fixed_point import LARGEST_BYTE, pad_to, step_for
from torchchat.quantize.kernels.cpu.widening import as_bfloat16_columns, as_byte_columns, pieces

_TOKEN_MULTIPLE = 8  # oneDNN generates code for each shape that it meets

Product = Callable[[Tensor], list[Tensor]]  # `[tokens, columns]` to `[tokens, some rows]` for each piece


def product_for(matrix: IntegerMatrix, instruction_set: str) -> Product | None:
    """int8 takes one scale for each row, which would flatten the groups beside a large weight."""
    if instruction_set not in ("avx512_vnni", "avx512_bf16"):
        return None
    if not isinstance(matrix, InterleavedMatrix):
        return (lambda x: _int8(x, matrix)) if matrix.groups == 1 else None
    if matrix.int8_activations:
        return lambda x: _int4_in_bytes(x, matrix)
    return (lambda x: _int4_in_bfloat16(x, matrix)) if instruction_set == "avx512_bf16" else None


def multiply(x: Tensor, matrix: IntegerMatrix, product: Product) -> Tensor:
    """`[tokens, columns]` to `[tokens, rows]`."""
    count = x.shape[0]
    parts = product(materialize(pad_to(x, round_up(count, _TOKEN_MULTIPLE), matrix.padded_columns)))
    return torch.cat(parts, dim=-1).narrow(0, 0, count)[:, : matrix.rows]


def _in_byte_range(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each token over its step, not yet rounded, and that step."""
    step = step_for(x.abs().amax(-1, keepdim=True), LARGEST_BYTE)
    return x * materialize(1 / step), materialize(step)


def _int8(x: Tensor, matrix: IntegerMatrix) -> list[Tensor]:
    """Unless it is int8 already, a token is two rows: its rounded value, and what rounding left over."""
    scaled, step = _in_byte_range(x)
    finer = 2 * LARGEST_BYTE
    digits = [scaled] if matrix.int8_activations else [scaled, (scaled - scaled.round()) * finer]
    tokens = torch.cat([each.round().to(torch.int8) for each in digits], dim=1).view(-1, x.shape[1])
    parts = []
    for rows in pieces(matrix, 1):
        sums = torch._int_mm(tokens, matrix.words[rows].T).unflatten(0, (-1, len(digits))).float()
        total = sums[:, 0] if matrix.int8_activations else sums[:, 0] + sums[:, 1] * (1 / finer)
        parts.append(total * step * materialize(matrix.scales[rows, 0].float()))
    return parts


def _int4_in_bytes(x: Tensor, matrix: InterleavedMatrix) -> list[Tensor]:
    scaled, step = _in_byte_range(x)
    tokens = scaled.round().to(torch.int8)
    widened = (as_byte_columns(matrix, rows) for rows in pieces(matrix, 1))
    return [torch._int_mm(tokens, weights) * step * row_steps for weights, row_steps in widened]


def _int4_in_bfloat16(x: Tensor, matrix: InterleavedMatrix) -> list[Tensor]:
    tokens = x.bfloat16()
    return [(tokens @ as_bfloat16_columns(matrix, rows)).float() for rows in pieces(matrix, 2)]
