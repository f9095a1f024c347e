"""Tokens times a matrix of 8-bit floats. One kernel turns the activations into e4m3, and one multiplies.

A prompt's activations are rounded. Those of a few tokens are kept as precisely as bfloat16 would keep them,
in two *lines* each: the rounded values, and 16 times what rounding left over.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from torchchat.models.compiling.launching import (
    await_predecessor,
    can_chain,
    launchable,
    pipeline_stages,
    release_successor,
)
from torchchat.models.matrix import Fusion, Matrix
from torchchat.quantize.formats import float8
from torchchat.quantize.formats.float8 import Float8Matrix
from torchchat.quantize.kernels.cuda.tiles import activate

_ENOUGH_PROGRAMS = 120  # about one for each multiprocessor


class _Tiling(NamedTuple):
    tokens: int
    rows: int
    columns: int
    warps: int
    stages: int


def serves(x: Tensor, matrix: Matrix) -> bool:
    return isinstance(matrix, Float8Matrix)


def project(x: Tensor, matrix: Matrix, fusion: Fusion) -> Tensor:
    assert isinstance(matrix, Float8Matrix)
    tokens, padded = x.shape[0], matrix.padded_columns
    rounded = matrix.rounds(x)
    shared = {
        "operand": x.new_empty(tokens if rounded else 2 * tokens, padded, dtype=torch.uint8),
        "steps": x.new_empty(tokens, dtype=torch.float32),
        "PADDED": padded,
        "ROUNDED": rounded,
        "CHAINED": can_chain(x),
    }
    launchable(chained_float8_operand)[tokens, 1, 1](
        x=x.contiguous(),
        gain=matrix.scales if fusion.norm is None else fusion.norm,
        **shared,
        COLUMNS=matrix.columns,
        ROOM=triton.next_power_of_2(padded),
        GAIN=fusion.norm is not None,
        EPS=fusion.norm_eps,
        LARGEST=float8.LARGEST,
        SMALLEST_SCALE=float8.SMALLEST_SCALE,
        num_warps=4 if padded <= 4096 else 8 if padded <= 8192 else 16,
    )
    outputs = matrix.rows // 2 if fusion.gated else matrix.rows
    y = x.new_empty(tokens, outputs, dtype=torch.float32 if fusion.float32_output else x.dtype)
    tiling = _choose_tiling(x, matrix.rows)
    launchable(chained_float8_product)[
        triton.cdiv(tokens, tiling.tokens), triton.cdiv(matrix.rows, tiling.rows), 1
    ](
        y=y,
        words=matrix.words,
        scales=matrix.scales,
        bias=matrix.scales if fusion.bias is None else fusion.bias,
        residual=matrix.scales if fusion.residual is None else fusion.residual.contiguous(),
        tokens=tokens,
        **shared,
        OUTPUTS=outputs,
        BIAS=fusion.bias is not None,
        RESIDUAL=fusion.residual is not None,
        GATED=fusion.gated is not None,
        GELU=fusion.gated == "gelu_tanh",
        SCALE=fusion.scale,
        OWN_TOKENS=tiling.tokens,
        OWN_ROWS=tiling.rows,
        WIDTH=tiling.columns,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return y


def _choose_tiling(x: Tensor, rows: int) -> _Tiling:
    tokens = int(x.shape[0]) if has_static_value(x.shape[0]) else 2048
    stages = pipeline_stages(x)
    deep = 2 * stages - 1  # small tiles wait for memory, so more of them are in flight
    for tiling in _Tiling(128, 256, 128, 8, stages), _Tiling(128, 128, 128, 8, deep):
        programs = triton.cdiv(tokens, tiling.tokens) * triton.cdiv(rows, tiling.rows)
        if tokens >= tiling.tokens and programs >= _ENOUGH_PROGRAMS:
            return tiling
    return _Tiling(min(64, max(8, triton.next_power_of_2(tokens))), 64, 256, 4, deep)


@triton.jit
def chained_float8_operand(
    x: tl.tensor,
    gain: tl.tensor,
    operand: tl.tensor,
    steps: tl.tensor,
    PADDED: tl.constexpr,
    ROUNDED: tl.constexpr,
    CHAINED: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROOM: tl.constexpr,
    GAIN: tl.constexpr,
    EPS: tl.constexpr,
    LARGEST: tl.constexpr,
    SMALLEST_SCALE: tl.constexpr,
) -> None:
    """One token: normed, in multiples of its step, and in the order of the matrix's bytes."""
    release_successor(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    gains = _load_in_byte_order(gain, COLUMNS, ROOM) if GAIN else 1.0
    await_predecessor(CHAINED)
    wide = _load_in_byte_order(x + token * COLUMNS, COLUMNS, ROOM)
    if GAIN:
        wide *= tl.rsqrt(tl.sum(wide * wide) / COLUMNS + EPS) * gains
    step = tl.maximum(tl.max(tl.abs(wide)) / LARGEST, SMALLEST_SCALE)
    tl.store(steps + token, step)
    wide *= 1 / step
    LINES: tl.constexpr = 1 if ROUNDED else 2
    place = tl.arange(0, ROOM)
    for line in tl.static_range(LINES):
        narrow = wide.to(tl.float8e4nv)
        tl.store(
            operand + (token * LINES + line) * PADDED + place,
            narrow.to(tl.uint8, bitcast=True),
            place < PADDED,
        )
        wide = (wide - narrow.to(tl.float32)) * 16


@triton.jit
def _load_in_byte_order(start: tl.tensor, COLUMNS: tl.constexpr, ROOM: tl.constexpr) -> tl.tensor:
    word = tl.arange(0, ROOM // 2)
    column = word // 32 * 64 + word % 32
    low = tl.load(start + column, column < COLUMNS, 0.0)
    high = tl.load(start + column + 32, column + 32 < COLUMNS, 0.0)
    return tl.interleave(low.to(tl.float32), high.to(tl.float32))


@triton.jit
def chained_float8_product(
    y: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    operand: tl.tensor,
    steps: tl.tensor,
    tokens: tl.tensor,
    PADDED: tl.constexpr,
    ROUNDED: tl.constexpr,
    CHAINED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BIAS: tl.constexpr,
    RESIDUAL: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    SCALE: tl.constexpr,
    OWN_TOKENS: tl.constexpr,
    OWN_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Neighbouring programs take the same rows, so that the matrix is read from memory once."""
    HALVES: tl.constexpr = 2 if GATED else 1  # a gate and its up row are neighbours
    LINES: tl.constexpr = 1 if ROUNDED else 2
    release_successor(CHAINED)
    token = tl.program_id(0) * OWN_TOKENS + tl.arange(0, OWN_TOKENS)
    first, own = tl.program_id(1) * (OWN_ROWS // HALVES), tl.arange(0, OWN_ROWS)
    row = tl.minimum(first + own // HALVES, OUTPUTS - 1) + own % HALVES * OUTPUTS
    column = tl.arange(0, WIDTH)[None, :]
    weights = words.to(tl.pointer_type(tl.float8e4nv)) + row.to(tl.int64)[:, None] * PADDED + column
    line = tl.minimum(
        tl.program_id(0) * OWN_TOKENS * LINES + tl.arange(0, OWN_TOKENS * LINES), tokens * LINES - 1
    )
    inputs = operand.to(tl.pointer_type(tl.float8e4nv)) + line.to(tl.int64)[:, None] * PADDED + column
    await_predecessor(CHAINED)

    sums = tl.zeros([OWN_TOKENS, OWN_ROWS] if ROUNDED else [OWN_ROWS, OWN_TOKENS * 2], tl.float32)
    for start in range(0, PADDED, WIDTH):
        if PADDED % WIDTH == 0:
            tile_inputs, tile_weights = tl.load(inputs + start), tl.load(weights + start)
        else:
            tile_inputs = tl.load(inputs + start, column < PADDED - start, 0.0)
            tile_weights = tl.load(weights + start, column < PADDED - start, 0.0)
        if ROUNDED:
            sums = tl.dot(tile_inputs, tile_weights.T, sums)
        else:  # the left operand has 64 rows or more. Left to themselves, tensor cores sum e4m3 coarsely
            sums = tl.dot(tile_weights, tile_inputs.T, sums, max_num_imprecise_acc=128)
    if not ROUNDED:
        whole, left_over = sums.reshape(OWN_ROWS, OWN_TOKENS, 2).split()
        sums = (whole + left_over / 16).T
    result = sums * tl.load(steps + token, token < tokens)[:, None] * tl.load(scales + row)[None, :]
    if BIAS:
        result += tl.load(bias + row)[None, :]
    if GATED:
        gate, up = result.reshape(OWN_TOKENS, OWN_ROWS // 2, 2).split()
        result = activate(gate, GELU) * up
    output = first + tl.arange(0, OWN_ROWS // HALVES)[None, :]
    place, exists = (
        token.to(tl.int64)[:, None] * OUTPUTS + output,
        (token[:, None] < tokens) & (output < OUTPUTS),
    )
    result = (result * SCALE).to(y.dtype.element_ty)  # in float32, adding the residual would spill
    if RESIDUAL:
        result += tl.load(residual + place, exists)
    tl.store(y + place, result, exists)
