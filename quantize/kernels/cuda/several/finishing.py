"""A `Fusion` for several tokens: its steps inside a product, and small kernels for those left outside."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchchat.models.compiling.launching import await_predecessor, can_chain, launchable, release_successor
from torchchat.models.matrix import Fusion
from torchchat.quantize.kernels.cuda.tiles import activate, matrix_row

_SUMMED_ROWS = 512


def normalize(x: Tensor, fusion: Fusion) -> Tensor:
    """`Fusion.before`, as a link of the chain."""
    x = x.contiguous()
    if fusion.norm is None:
        return x
    tokens, columns = x.shape
    y = torch.empty_like(x)
    launchable(chained_norm)[tokens, 1, 1](
        x,
        fusion.norm,
        y,
        COLUMNS=columns,
        ROOM=triton.next_power_of_2(columns),
        EPS=fusion.norm_eps,
        CHAINED=can_chain(x),
        num_warps=8,
    )
    return y


def finishing_arguments(x: Tensor, rows: int, fusion: Fusion) -> dict[str, Any]:
    """The output `y`, and what `finish` needs. `x` stands in for a tensor that is not read."""
    dtype = torch.float32 if fusion.float32_output else x.dtype
    return {
        "y": x.new_empty(x.shape[0], rows // 2 if fusion.gated else rows, dtype=dtype),
        "bias": x if fusion.bias is None else fusion.bias,
        "residual": x if fusion.residual is None else fusion.residual.contiguous(),
        "TOKENS": x.shape[0],
        "BIAS": fusion.bias is not None,
        "RESIDUAL": fusion.residual is not None,
        "GATED": fusion.gated is not None,
        "GELU": fusion.gated == "gelu_tanh",
        "SCALE": fusion.scale,
        "CHAINED": can_chain(x),
    }


def sum_splits(partial: Tensor, finishing: dict[str, Any]) -> None:
    """Finish float32 `[splits, tokens, rows]`, in which a gate and its up row are neighbours."""
    splits, tokens, rows = partial.shape
    launchable(chained_split_sum)[triton.cdiv(rows, _SUMMED_ROWS), tokens, 1](
        partial, **finishing, ROWS=rows, SPLITS=splits, OWN_ROWS=_SUMMED_ROWS, num_warps=4
    )


@triton.jit
def output_places(
    token: tl.tensor, TOKENS: tl.constexpr, ROWS: tl.constexpr, OWN_ROWS: tl.constexpr, GATED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a program's outputs `[tokens, outputs]` go, and which of them exist."""
    HALVES: tl.constexpr = 2 if GATED else 1
    output = tl.program_id(0) * (OWN_ROWS // HALVES) + tl.arange(0, OWN_ROWS // HALVES)[None, :]
    return token[:, None] * (ROWS // HALVES) + output, (token[:, None] < TOKENS) & (output < ROWS // HALVES)


@triton.jit
def finish(
    sums: tl.tensor,
    bias: tl.tensor,
    ROWS: tl.constexpr,
    OWN_ROWS: tl.constexpr,
    BIAS: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    SCALE: tl.constexpr,
) -> tl.tensor:
    """The bias, gate and scale, for float32 `[tokens, OWN_ROWS]`."""
    if BIAS:
        sums += tl.load(bias + matrix_row(tl.arange(0, OWN_ROWS), ROWS, OWN_ROWS, GATED))[None, :]
    if GATED:
        gate, up = sums.reshape(sums.shape[0], OWN_ROWS // 2, 2).split()
        sums = activate(gate, GELU) * up
    return sums * SCALE


@triton.jit
def chained_norm(
    x: tl.tensor,
    gain: tl.tensor,
    y: tl.tensor,
    COLUMNS: tl.constexpr,
    ROOM: tl.constexpr,
    EPS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_successor(CHAINED)
    column = tl.arange(0, ROOM)
    gains = tl.load(gain + column, column < COLUMNS)
    await_predecessor(CHAINED)
    place = tl.program_id(0) * COLUMNS + column
    wide = tl.load(x + place, column < COLUMNS, 0.0).to(tl.float32)
    tl.store(y + place, wide * tl.rsqrt(tl.sum(wide * wide) / COLUMNS + EPS) * gains, column < COLUMNS)


@triton.jit
def chained_split_sum(
    partial: tl.tensor,
    y: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    TOKENS: tl.constexpr,
    BIAS: tl.constexpr,
    RESIDUAL: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    SCALE: tl.constexpr,
    CHAINED: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    OWN_ROWS: tl.constexpr,
) -> None:
    release_successor(CHAINED)
    token = tl.program_id(1) + tl.arange(0, 1)
    source, stored = output_places(token, TOKENS, ROWS, OWN_ROWS, False)
    place, exists = output_places(token, TOKENS, ROWS, OWN_ROWS, GATED)
    await_predecessor(CHAINED)
    added = tl.load(residual + place, exists) if RESIDUAL else 0.0
    sums = tl.zeros([1, OWN_ROWS], tl.float32)
    for split in tl.static_range(SPLITS):
        sums += tl.load(partial + split * TOKENS * ROWS + source, stored, 0.0)
    tl.store(y + place, finish(sums, bias, ROWS, OWN_ROWS, BIAS, GATED, GELU, SCALE) + added, exists)
