"""One token times a matrix of any format, with its norm, bias, gate and residual, in one kernel."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchchat.models.launching import (
    await_predecessor,
    can_chain,
    launchable,
    prefetch,
    release_successor,
    settle,
)
from torchchat.models.matrix import Fusion, Matrix
from torchchat.quantize.formats import IntegerMatrix
from torchchat.quantize.kernels.cuda.fragments import (
    as_operand,
    bucket_of,
    diagonals,
    load_quarters,
    sum_buckets,
)
from torchchat.quantize.kernels.cuda.stored import stored_arguments


class Tiling(NamedTuple):
    rows: int  # of one program
    warps: int  # each takes 512 bytes of a row in a step
    depth: int  # tiles of 4 rows and one step that are in flight
    regs: int = 0
    ahead: int = 0
    up: int = 0
    at: float = 0


def choose_tiling(rows: int, row_bytes: int) -> Tiling:
    warps = 8 if row_bytes > 8192 else 4 if row_bytes > 1024 else 2
    steps = triton.cdiv(row_bytes, warps * 512)
    own_rows = 16 if steps == 1 and rows > 4096 else 8 if steps <= 4 and warps < 8 and row_bytes != 7168 else 4
    return Tiling(own_rows, warps, 4)


def serves(x: Tensor, matrix: Matrix) -> bool:
    if x.dtype == torch.float32 or matrix.columns % 8:
        return False
    if not isinstance(matrix, IntegerMatrix):
        return True
    return matrix.group_size in (32, 64) or matrix.group_size % matrix.packing.block == 0


def project(
    x: Tensor, matrix: Matrix, fusion: Fusion, tiling: Tiling | None = None, upcoming: Matrix | None = None
) -> Tensor:
    stored = stored_arguments(matrix)
    tiling = tiling or choose_tiling(matrix.rows, stored["PADDED"] * stored["BITS"] // 8)
    outputs = matrix.rows // 2 if fusion.gated else matrix.rows
    y = x.new_empty(1, outputs, dtype=torch.float32 if fusion.float32_output else x.dtype)
    optional = {"gain": fusion.norm, "bias": fusion.bias, "residual": fusion.residual}
    n = triton.cdiv(matrix.rows, tiling.rows)
    up = stored_arguments(upcoming or matrix)["words"]
    launchable(chained_vector_product)[n, 1, 1](
        x,
        y,
        up.view(-1)[int(up.numel() * tiling.at) // 64 * 64 :] if tiling.at else up,
        tiling.ahead // (tiling.rows * stored["words"].shape[1] * 2),
        min(tiling.up, int(up.nbytes * (1 - tiling.at)) - 128) // min(n, 256) // 16 * 16,
        min(n, 256),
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
        num_warps=tiling.warps,
        num_stages=1,
        **({"maxnreg": tiling.regs} if tiling.regs else {}),
    )
    return y


@triton.jit
def _row(own: tl.tensor, ROWS: tl.constexpr, OWN_ROWS: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """The matrix row behind a program's own row. A gate and its up row are neighbours there."""
    HALVES: tl.constexpr = 2 if GATED else 1
    output = tl.program_id(0) * (OWN_ROWS // HALVES) + own // HALVES
    if ROWS % OWN_ROWS != 0:
        output = tl.minimum(output, ROWS // HALVES - 1)
    return output + own % HALVES * (ROWS // HALVES)


@triton.jit
def _load_tile(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    ASYMMETRIC: tl.constexpr,
    GATED: tl.constexpr,
    OWN_ROWS: tl.constexpr,
    WARPS: tl.constexpr,
    PARTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of 4 rows: their words, and the scale and zero of each thread's buckets."""
    STEP: tl.constexpr = INDEX // (OWN_ROWS // 4)
    FIRST: tl.constexpr = INDEX % (OWN_ROWS // 4) * 4
    THREADS: tl.constexpr = WARPS * 32
    SHARING: tl.constexpr = 4 // PARTS
    own, thread = tl.arange(0, 4 * THREADS) // THREADS, tl.arange(0, 4 * THREADS) % THREADS
    start = words + _row(FIRST + own, ROWS, OWN_ROWS, GATED).to(tl.int64) * (PADDED * BITS // 16)
    quarter = STEP * THREADS + (thread ^ own % SHARING * PARTS * 8)
    quarters = load_quarters(start, quarter, (STEP + 1) * THREADS, PADDED * BITS // 128, "evict_first")
    scale, zero = 1.0, 0.0
    if BITS < 16:
        thread = tl.arange(0, PARTS * THREADS)
        bucket = bucket_of(thread)
        group = _row(FIRST + thread // THREADS * SHARING + bucket // PARTS, ROWS, OWN_ROWS, GATED)
        if GROUP < PADDED:
            segment = STEP * WARPS * 8 + (thread % THREADS // 4 ^ bucket // PARTS * PARTS * 2)
            column = segment * (512 // BITS) + bucket % PARTS * GROUP
            if (STEP + 1) * THREADS * 128 > PADDED * BITS:
                column = tl.minimum(column, PADDED - 1)
            group = group * (PADDED // GROUP) + column // GROUP
        scale = tl.load(scales + group).reshape(PARTS, THREADS)
        if ASYMMETRIC:
            zero = tl.load(zeros + group).reshape(PARTS, THREADS)
    return quarters, scale, zero


@triton.jit
def _load_vector(
    vector: tl.tensor,
    STEP: tl.constexpr,
    COLUMNS: tl.constexpr,
    PLANES: tl.constexpr,
    WARPS: tl.constexpr,
    PARTS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """For each plane, the `[WARPS, 8, 32]` elements that it meets in that step."""
    thread = tl.arange(0, WARPS * 32)
    planes = ()
    for plane in tl.static_range(PLANES):
        segment = STEP * WARPS * 8 + (thread // 4 ^ plane * PARTS // PLANES * 2)
        quarter = (segment * PLANES + plane) * 4 + thread % 4
        quarters = load_quarters(vector, quarter, (STEP + 1) * WARPS * 32 * PLANES, COLUMNS // 8, "")
        planes += (as_operand(quarters, WARPS, vector.dtype.element_ty),)
    return planes


@triton.jit
def _multiply(quarters: tl.tensor, planes: tl.tuple, BITS: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    """Each bucket's sum of field times element.

    A masked field is not converted: as a 16-bit float it is a subnormal, exactly proportional to its value.
    """
    WARPS: tl.constexpr = planes[0].shape[0]
    PLANES: tl.constexpr = len(planes)
    both_halves = 0x10001 * tl.num_programs(1)  # a constant would tempt LLVM to treat the halves apart
    sums = 0.0
    for part in tl.static_range(PARTS):
        products = tl.zeros([WARPS, 32, 8], tl.float32)
        for high in tl.static_range(1 if BITS == 4 else 0, -1, -1):
            for plane in tl.static_range(PLANES):
                if plane * PARTS // PLANES == part and plane * BITS % 8 == 4 * high:
                    fields = quarters
                    if BITS < 16:
                        fields = (
                            quarters >> plane * BITS // 8 * 8 & ((1 << BITS) - 1 << 4 * high) * both_halves
                        )
                    products = tl.dot(
                        as_operand(fields, WARPS, planes[0].dtype), planes[plane].permute(0, 2, 1), products
                    )
            if high:  # the upper half of a byte has counted 16 times
                products *= 1 / 16
        sums = diagonals(products, part, PARTS) + sums if part else diagonals(products, part, PARTS)
    return sums


@triton.jit
def _element_sums(planes: tl.tuple, PARTS: tl.constexpr) -> tl.tensor:
    """Each bucket's sum of the vector's elements, which the zeros multiply."""
    WARPS: tl.constexpr = planes[0].shape[0]
    ones = tl.full([WARPS, 32 // PARTS, 32], 1, planes[0].dtype)
    sums = tl.zeros([1, WARPS * 32], tl.float32)
    for part in tl.static_range(PARTS):
        products = tl.zeros([WARPS, 32 // PARTS, 8], tl.float32)
        for plane in tl.static_range(part * len(planes) // PARTS, (part + 1) * len(planes) // PARTS):
            products = tl.dot(ones, planes[plane].permute(0, 2, 1), products)
        sums += diagonals(products, part, PARTS)
    return sums


@triton.jit
def _inverse_rms(squares: tl.tensor, COLUMNS: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    diagonal = tl.arange(0, 8)[None, :, None] == tl.arange(0, 8)[None, None, :]
    return tl.rsqrt(tl.sum(tl.where(diagonal, squares, 0.0)) / COLUMNS + EPS)


@triton.jit(do_not_specialize=["ahead", "up_bytes", "up_late"])
def chained_vector_product(
    x: tl.tensor,
    y: tl.tensor,
    upcoming,
    ahead,
    up_bytes,
    up_late,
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
    GAIN: tl.constexpr,
    BIAS: tl.constexpr,
    RESIDUAL: tl.constexpr,
    EPS: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    SCALE: tl.constexpr,
    OWN_ROWS: tl.constexpr,
    WARPS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = x.dtype.element_ty
    FLOAT16: tl.constexpr = DTYPE == tl.float16
    PLANES: tl.constexpr = 16 // BITS
    PARTS: tl.constexpr = max(1, 32 * PLANES // GROUP) if BITS < 16 else 1  # groups in a segment
    STEPS: tl.constexpr = (PADDED * BITS + WARPS * 4096 - 1) // (WARPS * 4096)
    BANDS: tl.constexpr = OWN_ROWS // 4
    # bfloat16's subnormals are so small that the vector is lifted, to keep the products normal.
    LIFT: tl.constexpr = 1.0 if FLOAT16 or BITS == 16 else 2.0**64
    FIELD_TO_CODE: tl.constexpr = 2.0**24 if FLOAT16 else 2.0**69

    # The weights do not depend on the kernel before, so they load while it ends.
    release_successor(CHAINED)
    tiles = ()
    for index in tl.static_range(min(DEPTH, STEPS * BANDS)):
        tiles += (
            _load_tile(
                words,
                scales,
                zeros,
                index,
                ROWS,
                PADDED,
                BITS,
                GROUP,
                ASYMMETRIC,
                GATED,
                OWN_ROWS,
                WARPS,
                PARTS,
            ),
        )
    gains = ()
    for step in tl.static_range(STEPS if GAIN else 0):
        gains += (_load_vector(gain, step, COLUMNS, PLANES, WARPS, PARTS),)
    th = tl.arange(0, WARPS * 32)
    ROWB: tl.constexpr = PADDED * BITS // 8
    if ahead > 0 and tl.program_id(0) + ahead < tl.num_programs(0):
        prefetch(
            words.to(tl.pointer_type(tl.int8))
            + _row(th % OWN_ROWS + ahead * OWN_ROWS, ROWS, OWN_ROWS, GATED).to(tl.int64) * ROWB,
            tl.where(th < OWN_ROWS, ROWB, 0),
            CHAINED,
        )
    await_predecessor(CHAINED)

    vectors = ()
    for step in tl.static_range(STEPS if GAIN else 1):
        vectors += (_load_vector(x, step, COLUMNS, PLANES, WARPS, PARTS),)
    OUTPUTS: tl.constexpr = OWN_ROWS // 2 if GATED else OWN_ROWS
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    exists = output < (ROWS // 2 if GATED else ROWS)
    added = tl.load(residual + output, exists) if RESIDUAL else 0.0
    mine = tl.program_id(0) - (tl.num_programs(0) - up_late)
    if up_bytes > 0 and mine >= 0:
        prefetch(
            upcoming.to(tl.pointer_type(tl.int8)) + mine * up_bytes + th * 0,
            tl.where(th < 1, up_bytes, 0),
            CHAINED,
        )
    squares = tl.zeros([WARPS, 8, 8], tl.float32)
    for index in tl.static_range(STEPS * PLANES if GAIN else 0):
        plane = vectors[index // PLANES][index % PLANES]
        squares = tl.dot(plane, plane.permute(0, 2, 1), squares)
    # The norm's divisor is applied last, except that float16 needs it first to stay in range.
    early = _inverse_rms(squares, COLUMNS, EPS).to(DTYPE) if GAIN and FLOAT16 else tl.full([], LIFT, DTYPE)

    totals = ()
    for step in tl.static_range(STEPS):
        if not GAIN and step + 1 < STEPS:
            vectors += (_load_vector(x, step + 1, COLUMNS, PLANES, WARPS, PARTS),)
        planes = ()
        for index in tl.static_range(PLANES):
            planes += (
                vectors[step][index] * early * gains[step][index] if GAIN else vectors[step][index] * early,
            )
        element_sums = _element_sums(planes, PARTS) * (1 / LIFT) if BITS < 16 else 0.0
        for band in tl.static_range(BANDS):
            quarters, scale, zero = tiles[step * BANDS + band]
            sums = _multiply(quarters, planes, BITS, PARTS)
            if BITS < 16:
                sums = (
                    sums * FIELD_TO_CODE - (tl.cast(zero, tl.float32) + (1 << BITS - 1)) * element_sums
                ) * scale.to(tl.float32)
            totals += (settle(sums if step == 0 else sums + totals[(step - 1) * BANDS + band], CHAINED),)
            if step * BANDS + band + DEPTH < STEPS * BANDS:
                tiles += (
                    _load_tile(
                        words,
                        scales,
                        zeros,
                        step * BANDS + band + DEPTH,
                        ROWS,
                        PADDED,
                        BITS,
                        GROUP,
                        ASYMMETRIC,
                        GATED,
                        OWN_ROWS,
                        WARPS,
                        PARTS,
                    ),
                )

    stacked = tl.zeros([BANDS, PARTS, WARPS * 32], tl.float32)
    for band in tl.static_range(BANDS):
        stacked = tl.where(
            tl.arange(0, BANDS)[:, None, None] == band,
            totals[(STEPS - 1) * BANDS + band][None, :, :],
            stacked,
        )
    result = sum_buckets(stacked.reshape(BANDS * PARTS, WARPS * 32), PARTS)
    if GAIN:
        result *= _inverse_rms(squares, COLUMNS, EPS) / (early.to(tl.float32) if FLOAT16 else 1.0)
    if BIAS:
        result += tl.load(bias + _row(tl.arange(0, OWN_ROWS), ROWS, OWN_ROWS, GATED))
    if GATED:
        gate, up = result.reshape(OUTPUTS, 2).split()
        result = (
            gate * tl.sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate) if GELU else gate) * up
        )
    tl.store(y + output, result * SCALE + added, exists)
