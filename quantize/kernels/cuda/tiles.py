"""The one-token product's unit of work: a tile of 4 rows and one step, and the vector's piece for it."""

import triton
import triton.language as tl

from torchchat.quantize.kernels.cuda.fragments import as_operand, bucket_of, diagonals, load_quarters


@triton.jit
def matrix_row(own: tl.tensor, ROWS: tl.constexpr, OWN_ROWS: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """The matrix row behind a program's own row. A gate and its up row are neighbours there."""
    HALVES: tl.constexpr = 2 if GATED else 1
    output = tl.program_id(0) * (OWN_ROWS // HALVES) + own // HALVES
    if ROWS % OWN_ROWS != 0:
        output = tl.minimum(output, ROWS // HALVES - 1)
    return output + own % HALVES * (ROWS // HALVES)


@triton.jit
def load_words(
    words: tl.tensor,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
    BITS: tl.constexpr,
    GATED: tl.constexpr,
    OWN_ROWS: tl.constexpr,
    WARPS: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tensor:
    """A program's tiles are numbered down its rows, then along them."""
    STEP: tl.constexpr = INDEX // (OWN_ROWS // 4)
    THREADS: tl.constexpr = WARPS * 32
    own, thread = tl.arange(0, 4 * THREADS) // THREADS, tl.arange(0, 4 * THREADS) % THREADS
    row = matrix_row(INDEX * 4 % OWN_ROWS + own, ROWS, OWN_ROWS, GATED)
    quarter = STEP * THREADS + (thread ^ own * PARTS % 4 * 8)
    start = words + row.to(tl.int64) * (PADDED * BITS // 16)
    return load_quarters(start, quarter, (STEP + 1) * THREADS, PADDED * BITS // 128, "evict_first")


@triton.jit
def load_groups(
    scales: tl.tensor,
    zeros: tl.tensor,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
    BITS: tl.constexpr,
    GATED: tl.constexpr,
    OWN_ROWS: tl.constexpr,
    WARPS: tl.constexpr,
    PARTS: tl.constexpr,
    GROUP: tl.constexpr,
    ASYMMETRIC: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The scale and zero of each thread's buckets in that tile, `[PARTS, threads]`."""
    STEP: tl.constexpr = INDEX // (OWN_ROWS // 4)
    THREADS: tl.constexpr = WARPS * 32
    scale, zero = 1.0, 0.0
    if BITS < 16:
        thread = tl.arange(0, PARTS * THREADS)
        bucket = bucket_of(thread)
        group = matrix_row(
            INDEX * 4 % OWN_ROWS + (thread // THREADS * 4 + bucket) // PARTS, ROWS, OWN_ROWS, GATED
        )
        if GROUP < PADDED:
            segment = STEP * WARPS * 8 + (thread % THREADS // 4 ^ bucket // PARTS * PARTS * 2)
            column = segment * (512 // BITS) + bucket % PARTS * GROUP
            if (STEP + 1) * THREADS * 128 > PADDED * BITS:
                column = tl.minimum(column, PADDED - 1)
            group = group * (PADDED // GROUP) + column // GROUP
        scale = tl.load(scales + group).reshape(PARTS, THREADS)
        if ASYMMETRIC:
            zero = tl.load(zeros + group).reshape(PARTS, THREADS)
    return scale, zero


@triton.jit
def load_vector(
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
def float8_fields(quarters: tl.tensor, PLANE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """One plane's e4m3 bytes as 16-bit floats: 2**-8 of their values in float16, and 2**-120 in bfloat16."""
    SHIFT: tl.constexpr = 7 if DTYPE == tl.float16 else 4  # lines the exponents up
    SIGNS: tl.constexpr = ~0x7FFF7FFF
    MAGNITUDES: tl.constexpr = 0x7F007F << SHIFT
    if PLANE == 1:
        fields = quarters & SIGNS | quarters >> 8 - SHIFT & MAGNITUDES
    else:  # one multiply-add shifts the byte and carries its sign to the top
        one = tl.num_programs(1)  # with constants, LLVM would take the halves apart
        carried = (quarters & 0xFF00FF * one) * ((1 << SHIFT) * one) + (0x8000 - (0x80 << SHIFT)) * 0x10001
        fields = carried & (SIGNS | MAGNITUDES)
    return fields


@triton.jit
def multiply_tile(
    quarters: tl.tensor, planes: tl.tuple, BITS: tl.constexpr, PARTS: tl.constexpr, FLOAT8: tl.constexpr
) -> tl.tensor:
    """Each bucket's sum of field times element.

    A masked field is not converted: as a 16-bit float it is a subnormal, exactly proportional to its value.
    """
    WARPS: tl.constexpr = planes[0].shape[0]
    PLANES: tl.constexpr = len(planes)
    # With a constant mask of whole bytes, LLVM would take the halves apart. The factor is 1.
    both_halves = 0x10001 * (tl.num_programs(1) if BITS == 8 else 1)
    sums = 0.0
    for part in tl.static_range(PARTS):
        products = tl.zeros([WARPS, 32, 8], tl.float32)
        for high in tl.static_range(1 if BITS == 4 else 0, -1, -1):
            for plane in tl.static_range(PLANES):
                if plane * PARTS // PLANES == part and plane * BITS % 8 == 4 * high:
                    fields = quarters
                    if FLOAT8:
                        fields = float8_fields(quarters, plane, planes[0].dtype)
                    elif BITS < 16:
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
def element_sums(planes: tl.tuple, PARTS: tl.constexpr) -> tl.tensor:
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
def activate(gate: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    """SiLU, or GELU's tanh form as a sigmoid, whose factor is 2 * sqrt(2 / pi)."""
    return gate * tl.sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate) if GELU else gate)
