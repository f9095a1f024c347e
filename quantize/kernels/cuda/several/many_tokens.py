"""Tens of tokens times a matrix, through shared memory: a program's warps split its rows.

A matrix with too few rows to fill the GPU has its columns split among programs too, and a second kernel adds
their sums in a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchchat.models.compiling.launching import (
    await_predecessor,
    launchable,
    register_limit,
    release_successor,
)
from torchchat.models.matrix import Fusion, Matrix
from torchchat.quantize.formats import IntegerMatrix
from torchchat.quantize.formats.float8 import Float8Matrix
from torchchat.quantize.kernels.cuda.prefetching import prefetch_rows
from torchchat.quantize.kernels.cuda.several.blocks import load_below, load_groups, scale_codes, unpack_codes
from torchchat.quantize.kernels.cuda.several.finishing import (
    finish,
    finishing_arguments,
    normalize,
    output_places,
    sum_splits,
)
from torchchat.quantize.kernels.cuda.several.token_tiling import choose_blocks
from torchchat.quantize.kernels.cuda.stored import stored_arguments
from torchchat.quantize.kernels.cuda.tiles import matrix_row

# Past these cuBLAS is faster, even if a packed matrix must be written out as floats for it.
_MOST_TOKENS_PACKED, _MOST_TOKENS_FLOAT = 128, 64
# Of each row, asked for before the kernel ahead has ended. Attention leaves the memory idle for longer.
_LEAD_BYTES, _LEAD_BYTES_AFTER_ATTENTION = 256, 4096


def serves(x: Tensor, matrix: Matrix) -> bool:
    if x.dtype == torch.float32:
        return False
    if isinstance(matrix, Float8Matrix):
        return not matrix.rounds(x)
    if isinstance(matrix, IntegerMatrix):
        return x.shape[0] <= _MOST_TOKENS_PACKED
    return x.shape[0] <= _MOST_TOKENS_FLOAT and matrix.columns % 8 == 0


def project(x: Tensor, matrix: Matrix, fusion: Fusion) -> Tensor:
    tokens, stored = int(x.shape[0]), {"FLOAT8": False} | stored_arguments(matrix)
    lines = max(16, triton.next_power_of_2(tokens))
    tiling = choose_blocks(stored, lines, x.device)
    x = normalize(x, fusion)
    finishing = finishing_arguments(x, matrix.rows, fusion)
    blocks = triton.cdiv(stored["PADDED"], tiling.columns)
    steps = triton.cdiv(blocks, tiling.splits)
    splits = triton.cdiv(blocks, steps)
    after_attention = fusion.norm is None and fusion.upcoming is not None
    lead = _LEAD_BYTES_AFTER_ATTENTION if after_attention else _LEAD_BYTES
    y: Tensor = finishing["y"]
    sums = x.new_empty(splits, tokens, matrix.rows, dtype=torch.float32) if splits > 1 else y
    launchable(chained_block_product)[triton.cdiv(matrix.rows, tiling.rows), splits, 1](
        x=x,
        **stored,
        **finishing | {"y": sums},
        LINES=lines,
        OWN_ROWS=tiling.rows,
        WIDTH=tiling.columns,
        STEPS=steps,
        SPLITS=splits,
        STAGES=tiling.stages,
        LEAD=min(lead, steps * tiling.columns * stored["BITS"] // 8),
        **register_limit(tiling.registers),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if splits > 1:
        sum_splits(sums, finishing)
    return y


@triton.jit
def chained_block_product(
    x: tl.tensor,
    y: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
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
    BIAS: tl.constexpr,
    RESIDUAL: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    SCALE: tl.constexpr,
    LINES: tl.constexpr,
    OWN_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEPS: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
    LEAD: tl.constexpr,
    CHAINED: tl.constexpr,
    REGISTERS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = x.dtype.element_ty
    WORDS: tl.constexpr = PADDED * BITS // 16
    PAIRS: tl.constexpr = WIDTH * BITS // 32  # of words, in a block
    WHOLE: tl.constexpr = SPLITS * STEPS * WIDTH == COLUMNS
    GROUPED: tl.constexpr = GROUP < PADDED or ASYMMETRIC
    UNIT: tl.constexpr = 512.0 if DTYPE == tl.float16 else 64.0  # the least that a subnormal can be lifted to

    release_successor(CHAINED)
    row = matrix_row(tl.arange(0, OWN_ROWS), ROWS, OWN_ROWS, GATED)
    prefetch_rows(words, row, tl.program_id(1) * STEPS * PAIRS * 2, WORDS, LEAD, CHAINED)
    row_scales = tl.load(scales + row).to(tl.float32)[:, None] * UNIT if BITS < 16 and not GROUPED else 1.0
    await_predecessor(CHAINED)

    token = tl.arange(0, LINES)
    inputs = x + tl.minimum(token, TOKENS - 1)[None, :] * COLUMNS
    start = words + row.to(tl.int64)[:, None] * WORDS
    totals = tl.zeros([OWN_ROWS, LINES], tl.float32)
    for step in tl.range(STEPS, num_stages=STAGES):
        block = tl.program_id(1) * STEPS + step
        column = block * WIDTH + tl.arange(0, WIDTH)
        if BITS == 16:
            weights = load_below(start, column[None, :], COLUMNS, WHOLE, "evict_first")
        else:
            pair = block * PAIRS + tl.arange(0, PAIRS)[None, :]
            pairs = load_below(start.to(tl.pointer_type(tl.int32)), pair, WORDS // 2, WHOLE, "evict_first")
            weights = unpack_codes(pairs, BITS, FLOAT8, UNIT, DTYPE, CHAINED)
        if GROUPED:
            scale = load_groups(scales, row, block, PADDED // GROUP, GROUP, WIDTH, WHOLE)
            zero = load_groups(zeros, row, block, PADDED // GROUP, GROUP, WIDTH, WHOLE) if ASYMMETRIC else 0.0
            weights = scale_codes(weights, scale * UNIT, -zero * scale, CHAINED)
        totals = tl.dot(weights, load_below(inputs, column[:, None], COLUMNS, WHOLE, ""), totals)
        if BITS < 16:
            # Times 1. Unless the sums are used in each step, Triton 3.6 leaves Hopper's asynchronous products
            # running while the next step overwrites the registers that they read.
            totals *= tl.num_programs(2)

    sums = (totals * row_scales).trans()
    place, exists = output_places(token, TOKENS, ROWS, OWN_ROWS, GATED and SPLITS == 1)
    if SPLITS > 1:
        tl.store(y + tl.program_id(1) * TOKENS * ROWS + place, sums, exists)
    else:
        added = tl.load(residual + place, exists) if RESIDUAL else 0.0
        tl.store(y + place, finish(sums, bias, ROWS, OWN_ROWS, BIAS, GATED, GELU, SCALE) + added, exists)
