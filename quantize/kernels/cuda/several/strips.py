"""The few-token product's unit of work: in one step, each warp takes a strip of all of a program's rows.

A strip is SPAN neighbouring segments of 32 words. The rows are the tensor cores' left operand and the tokens
their right one, both loaded straight into the threads that need them, as in fragments.py.
"""

import triton
import triton.language as tl

from torchchat.quantize.kernels.cuda.fragments import as_operand, load_quarters
from torchchat.quantize.kernels.cuda.tiles import float8_fields, matrix_row


@triton.jit
def _owners(LINES: tl.constexpr, WARPS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For each load of one operand: its band of 8 lines, its line there, its warp and its quarter."""
    index = tl.arange(0, LINES * WARPS * 4)
    return index // (WARPS * 32), index // 4 % 8, index // 32 % WARPS, index % 4


@triton.jit
def _load_run(
    start: tl.tensor,
    quarter: tl.tensor,
    END: tl.constexpr,
    COUNT: tl.constexpr,
    POLICY: tl.constexpr,
    RUN: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """That quarter of RUN neighbouring segments."""
    run = ()
    for index in tl.static_range(RUN):
        run += (load_quarters(start + index * 32, quarter, END - index * 4, COUNT - index * 4, POLICY),)
    return run


@triton.jit
def load_strip(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    step: tl.tensor,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    ASYMMETRIC: tl.constexpr,
    GATED: tl.constexpr,
    OWN_ROWS: tl.constexpr,
    WARPS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple]:
    """The words of each segment; and the scales and zeros of groups, if any, `[loads, groups in a strip]`."""
    QUARTERS: tl.constexpr = PADDED * BITS // 128
    END: tl.constexpr = (QUARTERS + WARPS * SPAN * 4 - 1) // (WARPS * SPAN * 4) * WARPS * SPAN * 4
    band, line, warp, quarter = _owners(OWN_ROWS, WARPS)
    # Bands that are a constant distance apart share one address register.
    if ROWS % OWN_ROWS == 0:
        row, below = matrix_row(line, ROWS, OWN_ROWS, GATED), band * (4 if GATED else 8)
    else:
        row, below = matrix_row(band * 8 + line, ROWS, OWN_ROWS, GATED), band * 0
    strip = step * WARPS + warp
    start = words + row.to(tl.int64) * (QUARTERS * 8) + below * (QUARTERS * 8)
    segments, groups = _load_run(start, strip * SPAN * 4 + quarter, END, QUARTERS, "evict_first", SPAN), ()
    if GROUP < PADDED or ASYMMETRIC:
        WIDTH: tl.constexpr = SPAN * 512 // BITS
        PARTS: tl.constexpr = max(1, WIDTH // GROUP)
        GROUPS: tl.constexpr = PADDED // GROUP
        first = strip * PARTS // max(1, GROUP // WIDTH)
        if END > QUARTERS:
            first = tl.minimum(first, GROUPS - PARTS)
        group = (row * GROUPS + first)[:, None]
        within = (below * GROUPS)[:, None] + tl.arange(0, PARTS)[None, :]
        groups += (tl.load(scales + group + within),)
        if ASYMMETRIC:
            groups += (tl.load(zeros + group + within),)
    return segments, groups


@triton.jit
def load_inputs(
    x: tl.tensor,
    step: tl.tensor,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LINES: tl.constexpr,
    WARPS: tl.constexpr,
    PLANES: tl.constexpr,
) -> tl.tuple:
    """What each of a strip's planes meets. Lines past the last token repeat it."""
    END: tl.constexpr = (COLUMNS + WARPS * PLANES * 32 - 1) // (WARPS * PLANES * 32) * WARPS * PLANES * 4
    band, line, warp, quarter = _owners(LINES, WARPS)
    if TOKENS == LINES:
        start = x + line * COLUMNS + band * (8 * COLUMNS)
    else:
        start = x + tl.minimum(band * 8 + line, TOKENS - 1) * COLUMNS
    return _load_run(start, (step * WARPS + warp) * PLANES * 4 + quarter, END, COLUMNS // 8, "", PLANES)


@triton.jit
def _of_part(values: tl.tensor, PART: tl.constexpr, WARPS: tl.constexpr, LINES: tl.constexpr) -> tl.tensor:
    """One column of `[loads, parts]`, for each sum `[WARPS, rows, LINES]` that the loading thread holds."""
    LOADS: tl.constexpr = values.shape[0]
    for bit in tl.static_range(4):
        if values.shape[1] > 1:
            even, odd = values.reshape(LOADS, values.shape[1] // 2, 2).split()
            values = odd if PART >> bit & 1 else even
    BANDS: tl.constexpr = LOADS // (WARPS * 32)
    values = values.to(tl.float32).reshape(BANDS, WARPS, 8, 1, 4, 1).permute(1, 0, 2, 3, 4, 5)
    return values.broadcast_to(WARPS, BANDS, 8, LINES // 8, 4, 2).reshape(WARPS, BANDS * 8, LINES)


@triton.jit
def multiply_strip(
    totals: tl.tensor, strip: tl.tuple, planes: tl.tuple, BITS: tl.constexpr, FLOAT8: tl.constexpr
) -> tl.tensor:
    """Add the products with `planes`, each `[warps, lines, 32]`, to `totals` `[warps, rows, lines]`.

    A scale for the whole row is left to the caller.
    """
    WARPS: tl.constexpr = totals.shape[0]
    LINES: tl.constexpr = totals.shape[2]
    DTYPE: tl.constexpr = planes[0].dtype
    # Fields are read as they lie. In bfloat16 they are so small that the tokens are lifted to meet them.
    LIFT: tl.constexpr = 1.0 if DTYPE == tl.float16 else 2.0**64
    segments, groups = strip
    if BITS == 16:
        for plane in tl.static_range(len(planes)):
            totals = tl.dot(as_operand(segments[plane], WARPS, DTYPE), planes[plane].permute(0, 2, 1), totals)
    elif FLOAT8:
        products = tl.zeros_like(totals)
        for plane in tl.static_range(len(planes)):
            fields = as_operand(float8_fields(segments[plane // 2], plane % 2, DTYPE), WARPS, DTYPE)
            products = tl.dot(fields, (planes[plane] * tl.full([], LIFT, DTYPE)).permute(0, 2, 1), products)
        totals += products * (2.0**8 if DTYPE == tl.float16 else 2.0**56)
    else:
        PARTS: tl.constexpr = groups[0].shape[1] if len(groups) > 0 else 1
        FIELD_TO_CODE: tl.constexpr = 2.0**24 if DTYPE == tl.float16 else 2.0**69
        # With a constant mask of whole bytes, LLVM would take the halves apart. The factor is 1.
        both_halves = 0x10001 * (tl.num_programs(1) if BITS == 8 else 1)
        for part in tl.static_range(PARTS):
            products, elements = tl.zeros_like(totals), tl.zeros([WARPS, 16, LINES], tl.float32)
            for high in tl.static_range(1 if BITS == 4 else 0, -1, -1):
                for plane in tl.static_range(part * len(planes) // PARTS, (part + 1) * len(planes) // PARTS):
                    if plane * BITS % 8 == 4 * high:
                        fields = segments[plane * BITS // 16] >> (plane * BITS & 8)
                        fields &= ((1 << BITS) - 1 << 4 * high) * both_halves
                        inputs = (planes[plane] * tl.full([], LIFT, DTYPE)).permute(0, 2, 1)
                        products = tl.dot(as_operand(fields, WARPS, DTYPE), inputs, products)
                        elements = tl.dot(tl.full([WARPS, 16, 32], 1, DTYPE), inputs, elements)
                if high:  # the upper half of a byte has counted 16 times
                    products *= 1 / 16
            elements = (elements * (1 / LIFT))[:, None, :, :]
            elements = elements.broadcast_to(WARPS, totals.shape[1] // 16, 16, LINES).reshape(totals.shape)
            zero = _of_part(groups[1], part, WARPS, LINES) if len(groups) > 1 else 0.0
            scale = _of_part(groups[0], part, WARPS, LINES) if len(groups) > 0 else 1.0
            totals += (products * FIELD_TO_CODE - (zero + (1 << BITS - 1)) * elements) * scale
    return totals


@triton.jit
def sum_warps(values: tl.tensor) -> tl.tensor:
    """`[warps, rows, lines]` to `[lines, rows]`, with fewer barriers than `tl.sum` takes."""
    values = values.permute(2, 1, 0)
    for _ in tl.static_range(4):
        if values.shape[2] > 1:
            even, odd = values.reshape(values.shape[0], values.shape[1], values.shape[2] // 2, 2).split()
            values = even + odd
    return values.reshape(values.shape[0], values.shape[1])
