"""The many-token product's unit of work: WIDTH columns of a program's rows, widened in registers.

Between a load and its product there are only elementwise operations and views. Triton then reads the packed
words from shared memory in the tensor cores' own layout, and the widened ones never pass through it.
"""

import triton
import triton.language as tl

from torchchat.quantize.kernels.cuda.tiles import float8_fields


@triton.jit
def load_below(
    start: tl.tensor, index: tl.tensor, COUNT: tl.constexpr, WHOLE: tl.constexpr, POLICY: tl.constexpr
) -> tl.tensor:
    """Zero from COUNT on. WHOLE promises that no index gets there."""
    if WHOLE:
        values = tl.load(start + index, eviction_policy=POLICY)
    else:
        values = tl.load(start + index, index < COUNT, 0, eviction_policy=POLICY)
    return values


@triton.jit
def _halves(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """int32 `[rows, n]` to 16-bit floats `[rows, 2 * n]`."""
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return halves.to(DTYPE, bitcast=True).reshape(pairs.shape[0], pairs.shape[1] * 2)


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, CHAINED: tl.constexpr) -> tl.tensor:
    """Left to itself, LLVM swaps the halves of each pair before and after."""
    if CHAINED:
        KIND: tl.constexpr = "f16x2" if a.dtype == tl.float16 else "bf16x2"
        a = tl.inline_asm_elementwise(
            f"fma.rn.{KIND} $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], a.dtype, True, 2
        )
    else:
        a = tl.fma(a, b, c)
    return a


@triton.jit
def load_groups(
    values: tl.tensor,
    row: tl.tensor,
    block: tl.tensor,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """Scales or zeros, float32 `[rows, runs, 1]`, for the runs of a block's columns that share them."""
    RUN: tl.constexpr = min(GROUP & -GROUP, WIDTH)
    if RUN == GROUP and RUN < WIDTH and GROUPS % 2 == 0:  # only loads of 4 bytes or more are pipelined
        pair = block * (WIDTH // RUN // 2) + tl.arange(0, WIDTH // RUN // 2)
        start = values.to(tl.pointer_type(tl.int32)) + row * (GROUPS // 2)
        loaded = _halves(load_below(start[:, None], pair[None, :], GROUPS // 2, WHOLE, ""), tl.float16)
    else:
        group = (block * (WIDTH // RUN) + tl.arange(0, WIDTH // RUN)) // (GROUP // RUN)
        loaded = load_below(values + row[:, None] * GROUPS, group[None, :], GROUPS, WHOLE, "")
    return loaded.to(tl.float32)[:, :, None]


@triton.jit
def unpack_codes(
    pairs: tl.tensor,
    BITS: tl.constexpr,
    FLOAT8: tl.constexpr,
    UNIT: tl.constexpr,
    DTYPE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> tl.tensor:
    """Pairs of words to `[rows, columns]`: exactly the signed codes, or the 8-bit floats, over UNIT."""
    ROWS: tl.constexpr = pairs.shape[0]
    SEGMENTS: tl.constexpr = pairs.shape[1] // 16
    FIELD_TO_CODE: tl.constexpr = (
        (2.0**8 if FLOAT8 else 2.0**24) if DTYPE == tl.float16 else (2.0**120 if FLOAT8 else 2.0**133)
    )
    middle = tl.full([], 0.0 if FLOAT8 else -(1 << BITS - 1) / UNIT, DTYPE)
    planes = ()
    for plane in tl.static_range(16 // BITS):
        if FLOAT8:
            fields = float8_fields(pairs if plane else pairs << 8, 1, DTYPE)  # as high bytes
        else:
            fields = pairs >> (plane * BITS & 8) & ((1 << BITS) - 1 << plane * BITS % 8) * 0x10001
        if CHAINED:  # hides the mask from LLVM, which would take the halves apart
            fields = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [fields], tl.int32, True, 1)
        factor = tl.full([], FIELD_TO_CODE / UNIT / (1 << plane * BITS % 8), DTYPE)
        planes += (_fma(_halves(fields, DTYPE), factor, middle, CHAINED),)
    if BITS == 4:
        planes = tl.join(planes[0], planes[2]), tl.join(planes[1], planes[3])  # type: ignore[misc]
    codes = tl.join(planes[0], planes[1]).reshape(ROWS, SEGMENTS, 32, 16 // BITS)  # type: ignore[misc]
    return codes.permute(0, 1, 3, 2).reshape(ROWS, SEGMENTS * 512 // BITS)


@triton.jit
def scale_codes(codes: tl.tensor, factor: tl.tensor, shift: tl.tensor, CHAINED: tl.constexpr) -> tl.tensor:
    """`codes * factor + shift`, which are float32 `[rows, runs, 1]`."""
    runs = codes.reshape(codes.shape[0], factor.shape[1], codes.shape[1] // factor.shape[1])
    return _fma(runs, factor.to(codes.dtype), shift.to(codes.dtype), CHAINED).reshape(codes.shape)
