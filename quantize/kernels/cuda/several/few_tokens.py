"""Up to 8 tokens times a matrix, from registers: a program's warps share its rows and split the columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchchat.models.compiling.launching import (
    await_predecessor,
    issue_loads,
    launchable,
    register_limit,
    release_successor,
    settle,
)
from torchchat.models.matrix import Fusion, Matrix
from torchchat.quantize.kernels.cuda import one_token
from torchchat.quantize.kernels.cuda.fragments import as_operand
from torchchat.quantize.kernels.cuda.prefetching import prefetch_rows, prefetch_share, upcoming_arguments
from torchchat.quantize.kernels.cuda.several.finishing import (
    finish,
    finishing_arguments,
    normalize,
    output_places,
)
from torchchat.quantize.kernels.cuda.several.strips import load_inputs, load_strip, multiply_strip, sum_warps
from torchchat.quantize.kernels.cuda.several.token_tiling import choose_strips
from torchchat.quantize.kernels.cuda.stored import stored_arguments
from torchchat.quantize.kernels.cuda.tiles import matrix_row

_LINES = 8  # the tensor cores' narrow side


def serves(x: Tensor, matrix: Matrix) -> bool:
    return x.shape[0] <= _LINES and one_token.serves(x, matrix)


def project(x: Tensor, matrix: Matrix, fusion: Fusion) -> Tensor:
    stored = {"FLOAT8": False} | stored_arguments(matrix)
    tiling = choose_strips(stored, normed=fusion.norm is not None)
    # A fused norm has its divisor applied last, but float16 needs it first to stay in range.
    gain = fusion.norm if tiling.fuses_norm and x.dtype == torch.bfloat16 else None
    x = normalize(x, fusion) if gain is None else x.contiguous()
    finishing = finishing_arguments(x, matrix.rows, fusion)
    programs = triton.cdiv(matrix.rows, tiling.rows)
    launchable(chained_strip_product)[programs, 1, 1](
        x=x,
        gain=x if gain is None else gain,
        **stored,
        **finishing,
        **upcoming_arguments(matrix, fusion, programs),
        GAIN=gain is not None,
        EPS=fusion.norm_eps,
        LINES=_LINES,
        OWN_ROWS=tiling.rows,
        WARPS=tiling.warps,
        SPAN=tiling.span,
        DEPTH=tiling.depth,
        AHEAD=tiling.ahead,
        LEAD=tiling.lead,
        **register_limit(tiling.registers),
        num_warps=tiling.warps,
        num_stages=1,
    )
    y: Tensor = finishing["y"]
    return y


@triton.jit
def chained_strip_product(
    x: tl.tensor,
    y: tl.tensor,
    upcoming: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDED: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    ASYMMETRIC: tl.constexpr,
    FLOAT8: tl.constexpr,
    GAIN: tl.constexpr,
    BIAS: tl.constexpr,
    RESIDUAL: tl.constexpr,
    EPS: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    SCALE: tl.constexpr,
    PREFETCH_FROM: tl.constexpr,
    PREFETCH_BYTES: tl.constexpr,
    LINES: tl.constexpr,
    OWN_ROWS: tl.constexpr,
    WARPS: tl.constexpr,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
    AHEAD: tl.constexpr,
    LEAD: tl.constexpr,
    CHAINED: tl.constexpr,
    REGISTERS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = x.dtype.element_ty
    PLANES: tl.constexpr = SPAN * 16 // BITS
    STEPS: tl.constexpr = (PADDED + WARPS * PLANES * 32 - 1) // (WARPS * PLANES * 32)
    ROW_SCALES: tl.constexpr = BITS < 16 and GROUP == PADDED and not ASYMMETRIC

    # The weights do not depend on the kernel before, so they load while it ends.
    release_successor(CHAINED)
    strips, inputs, gains = (), (), ()
    for step in tl.static_range(DEPTH):
        strips += (
            load_strip(
                words,
                scales,
                zeros,
                step,
                ROWS,
                PADDED,
                BITS,
                GROUP,
                ASYMMETRIC,
                GATED,
                OWN_ROWS,
                WARPS,
                SPAN,
            ),
        )
    for step in tl.static_range(AHEAD):
        gains += (load_inputs(gain, step, 1, COLUMNS, LINES, WARPS, PLANES) if GAIN else (),)
    row = matrix_row(tl.arange(0, OWN_ROWS), ROWS, OWN_ROWS, GATED)
    row_scales = tl.load(scales + row)[None, :] if ROW_SCALES else 1.0
    prefetch_rows(words, row, DEPTH * WARPS * SPAN * 32, PADDED * BITS // 16, LEAD, CHAINED)
    issue_loads(CHAINED)
    await_predecessor(CHAINED)

    for step in tl.static_range(AHEAD):
        inputs += (load_inputs(x, step, TOKENS, COLUMNS, LINES, WARPS, PLANES),)
    place, exists = output_places(tl.arange(0, LINES), TOKENS, ROWS, OWN_ROWS, GATED)
    added = tl.load(residual + place, exists) if RESIDUAL else 0.0
    prefetch_share(upcoming, PREFETCH_FROM, PREFETCH_BYTES, CHAINED)
    issue_loads(CHAINED)
    totals = tl.zeros([WARPS, OWN_ROWS, LINES], tl.float32)
    squares = tl.zeros([WARPS, LINES, LINES], tl.float32)
    # After DEPTH steps the queues are back in their own registers. The last steps branch rather than
    # follow the loop, or the assembler would unpack each strip a step early and spill it.
    for first in range(0, STEPS, DEPTH):
        for offset in tl.static_range(DEPTH):
            strip, piece, factors = strips[0], inputs[0], gains[0]  # type: ignore[misc]
            if offset <= (STEPS - 1) % DEPTH or first + offset < STEPS:
                planes = ()
                for index in tl.static_range(PLANES):
                    plane = as_operand(piece[index], WARPS, DTYPE)
                    if GAIN:
                        squares = tl.dot(plane, plane.permute(0, 2, 1), squares)
                        plane *= as_operand(factors[index], WARPS, DTYPE)
                    planes += (plane,)
                totals = settle(multiply_strip(totals, strip, planes, BITS, FLOAT8), CHAINED)
            if AHEAD < STEPS and first + offset + AHEAD < STEPS:
                piece = load_inputs(x, first + offset + AHEAD, TOKENS, COLUMNS, LINES, WARPS, PLANES)
                if GAIN:
                    factors = load_inputs(gain, first + offset + AHEAD, 1, COLUMNS, LINES, WARPS, PLANES)
            if DEPTH < STEPS and first + offset + DEPTH < STEPS:
                strip = load_strip(
                    words,
                    scales,
                    zeros,
                    first + offset + DEPTH,
                    ROWS,
                    PADDED,
                    BITS,
                    GROUP,
                    ASYMMETRIC,
                    GATED,
                    OWN_ROWS,
                    WARPS,
                    SPAN,
                )
            strips, inputs, gains = strips[1:], inputs[1:], gains[1:]
            strips += (strip,)
            inputs += (piece,)
            gains += (factors,)

    sums = sum_warps(totals) * row_scales
    if GAIN:
        diagonal = tl.arange(0, LINES)[None, :, None] == tl.arange(0, LINES)[None, None, :]
        sums *= tl.rsqrt(
            sum_warps(tl.sum(tl.where(diagonal, squares, 0.0), 1, keep_dims=True)) / COLUMNS + EPS
        )
    tl.store(y + place, finish(sums, bias, ROWS, OWN_ROWS, BIAS, GATED, GELU, SCALE) + added, exists)
