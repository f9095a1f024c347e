"""One token times a matrix of any format, with all of its `Fusion`, in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchchat.models.compiling.launching import (
    await_predecessor,
    can_chain,
    issue_loads,
    launchable,
    register_limit,
    release_successor,
    settle,
)
from torchchat.models.matrix import Fusion, Matrix
from torchchat.quantize.formats import IntegerMatrix
from torchchat.quantize.kernels.cuda.fragments import sum_buckets
from torchchat.quantize.kernels.cuda.prefetching import prefetch_share, upcoming_arguments
from torchchat.quantize.kernels.cuda.stored import stored_arguments
from torchchat.quantize.kernels.cuda.tiles import (
    activate,
    element_sums,
    load_groups,
    load_vector,
    load_words,
    matrix_row,
    multiply_tile,
)
from torchchat.quantize.kernels.cuda.tiling import choose_tiling


def serves(x: Tensor, matrix: Matrix) -> bool:
    if x.dtype == torch.float32 or matrix.columns % 8:
        return False
    if not isinstance(matrix, IntegerMatrix):
        return True
    return matrix.group_size in (32, 64) or matrix.group_size % matrix.packing.block == 0


def project(x: Tensor, matrix: Matrix, fusion: Fusion) -> Tensor:
    stored = {"FLOAT8": False} | stored_arguments(matrix)
    tiling = choose_tiling(
        matrix.rows, stored["PADDED"] * stored["BITS"] // 8, stored["BITS"], stored["GROUP"], stored["FLOAT8"]
    )
    programs = triton.cdiv(matrix.rows, tiling.rows)
    outputs = matrix.rows // 2 if fusion.gated else matrix.rows
    y = x.new_empty(1, outputs, dtype=torch.float32 if fusion.float32_output else x.dtype)
    optional = {"gain": fusion.norm, "bias": fusion.bias, "residual": fusion.residual}
    launchable(chained_vector_product)[programs, 1, 1](
        x=x,
        y=y,
        **upcoming_arguments(matrix, fusion, programs),
        **stored,
        **{name: x if tensor is None else tensor for name, tensor in optional.items()},
        **{name.upper(): tensor is not None for name, tensor in optional.items()},
        EPS=fusion.norm_eps,
        GATED=fusion.gated is not None,
        GELU=fusion.gated == "gelu_tanh",
        SCALE=fusion.scale,
        OWN_ROWS=tiling.rows,
        WARPS=tiling.warps,
        DEPTH=tiling.depth,
        CHAINED=can_chain(x),
        **register_limit(tiling.registers),
        num_warps=tiling.warps,
        num_stages=1,
    )
    return y


@triton.jit
def _inverse_rms(squares: tl.tensor, COLUMNS: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    diagonal = tl.arange(0, 8)[None, :, None] == tl.arange(0, 8)[None, None, :]
    return tl.rsqrt(tl.sum(tl.where(diagonal, squares, 0.0)) / COLUMNS + EPS)


@triton.jit
def chained_vector_product(
    x: tl.tensor,
    y: tl.tensor,
    upcoming: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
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
    OWN_ROWS: tl.constexpr,
    WARPS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
    REGISTERS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = x.dtype.element_ty
    FLOAT16: tl.constexpr = DTYPE == tl.float16
    INTEGER: tl.constexpr = BITS < 16 and not FLOAT8
    PLANES: tl.constexpr = 16 // BITS
    PARTS: tl.constexpr = max(1, 32 * PLANES // GROUP) if BITS < 16 else 1  # groups in a segment
    STEPS: tl.constexpr = (PADDED * BITS + WARPS * 4096 - 1) // (WARPS * 4096)
    BANDS: tl.constexpr = OWN_ROWS // 4
    # bfloat16's subnormals are so small that the vector is lifted, to keep the products normal.
    LIFT: tl.constexpr = 1.0 if FLOAT16 or BITS == 16 else 2.0**64
    FIELD_TO_CODE: tl.constexpr = (
        (2.0**8 if FLOAT16 else 2.0**56) if FLOAT8 else (2.0**24 if FLOAT16 else 2.0**69)
    )

    # The weights do not depend on the kernel before, so they load while it ends.
    release_successor(CHAINED)
    tiles, groups = (), ()
    for index in tl.static_range(min(DEPTH, STEPS * BANDS)):
        tiles += (load_words(words, index, ROWS, PADDED, BITS, GATED, OWN_ROWS, WARPS, PARTS),)
    issue_loads(CHAINED)
    for index in tl.static_range(len(tiles)):
        groups += (
            load_groups(
                scales, zeros, index, ROWS, PADDED, BITS, GATED, OWN_ROWS, WARPS, PARTS, GROUP, ASYMMETRIC
            ),
        )
    gains = ()
    for step in tl.static_range(STEPS if GAIN else 0):
        gains += (load_vector(gain, step, COLUMNS, PLANES, WARPS, PARTS),)
    await_predecessor(CHAINED)

    vectors = ()
    for step in tl.static_range(STEPS if GAIN else 1):
        vectors += (load_vector(x, step, COLUMNS, PLANES, WARPS, PARTS),)
    OUTPUTS: tl.constexpr = OWN_ROWS // 2 if GATED else OWN_ROWS
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    exists = output < (ROWS // 2 if GATED else ROWS)
    added = tl.load(residual + output, exists) if RESIDUAL else 0.0
    prefetch_share(upcoming, PREFETCH_FROM, PREFETCH_BYTES, CHAINED)
    issue_loads(CHAINED)
    squares = tl.zeros([WARPS, 8, 8], tl.float32)
    for index in tl.static_range(STEPS * PLANES if GAIN else 0):
        plane = vectors[index // PLANES][index % PLANES]
        squares = tl.dot(plane, plane.permute(0, 2, 1), squares)
    # The norm's divisor is applied last, except that float16 needs it first to stay in range.
    early = _inverse_rms(squares, COLUMNS, EPS).to(DTYPE) if GAIN and FLOAT16 else tl.full([], LIFT, DTYPE)

    issue_loads(CHAINED and GAIN)
    totals = ()
    for step in tl.static_range(STEPS):
        if not GAIN and step + 1 < STEPS:
            vectors += (load_vector(x, step + 1, COLUMNS, PLANES, WARPS, PARTS),)
        planes = ()
        for index in tl.static_range(PLANES):
            plane = vectors[step][index] * early
            planes += (plane * gains[step][index] if GAIN else plane,)
        elements = element_sums(planes, PARTS) * (1 / LIFT) if INTEGER else 0.0
        for index in tl.static_range(step * BANDS, (step + 1) * BANDS):
            scale, zero = groups[index]
            sums = multiply_tile(tiles[index], planes, BITS, PARTS, FLOAT8)
            if INTEGER:
                offset = tl.cast(zero, tl.float32) + (1 << BITS - 1)
                sums = (sums * FIELD_TO_CODE - offset * elements) * scale.to(tl.float32)
            totals += (settle(sums if step == 0 else sums + totals[index - BANDS], CHAINED),)
            if index + DEPTH < STEPS * BANDS:
                tiles += (
                    load_words(words, index + DEPTH, ROWS, PADDED, BITS, GATED, OWN_ROWS, WARPS, PARTS),
                )
                groups += (
                    load_groups(
                        scales,
                        zeros,
                        index + DEPTH,
                        ROWS,
                        PADDED,
                        BITS,
                        GATED,
                        OWN_ROWS,
                        WARPS,
                        PARTS,
                        GROUP,
                        ASYMMETRIC,
                    ),
                )

    stacked = tl.zeros([BANDS, PARTS, WARPS * 32], tl.float32)
    for band in tl.static_range(BANDS):
        total = totals[(STEPS - 1) * BANDS + band]
        stacked = tl.where(tl.arange(0, BANDS)[:, None, None] == band, total[None, :, :], stacked)
    result = sum_buckets(stacked.reshape(BANDS * PARTS, WARPS * 32), PARTS)
    row = matrix_row(tl.arange(0, OWN_ROWS), ROWS, OWN_ROWS, GATED)
    if FLOAT8:
        result = result * FIELD_TO_CODE * tl.load(scales + row)
    if GAIN:
        result *= _inverse_rms(squares, COLUMNS, EPS) / (early.to(tl.float32) if FLOAT16 else 1.0)
    if BIAS:
        result += tl.load(bias + row)
    if GATED:
        gate, up = result.reshape(OUTPUTS, 2).split()
        result = activate(gate, GELU) * up
    tl.store(y + output, result * SCALE + added, exists)
