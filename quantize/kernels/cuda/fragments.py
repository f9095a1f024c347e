"""Feeds tensor cores straight from global memory, for a product with a single vector.

A row is cut into segments of 32 words. A warp takes 8 segments at once, as 8 rows of the left operand, and
the 8 matching pieces of the vector as the columns of the right one; the wanted sums are the diagonal.
Thread t of 4 loads a quarter of a segment. The reshapes below only rename what each thread already holds,
so nothing passes through shared memory. Other Triton versions may move data, but compute the same.

A diagonal would fall in one of the 4 threads alone. Permuting the segments, by XOR, with each row or each
group within a segment spreads 4 of them over the 4 threads: these are the *buckets*.
"""

import triton
import triton.language as tl


@triton.jit
def load_quarters(
    start: tl.tensor, quarter: tl.tensor, END: tl.constexpr, COUNT: tl.constexpr, POLICY: tl.constexpr
) -> tl.tensor:
    """16 bytes for each index, as int32 `[indexes, 4]`. All indexes are below END; past COUNT is zero."""
    pointers = (start.to(tl.pointer_type(tl.int32)) + quarter * 4)[:, None] + tl.arange(0, 4)[None, :]
    if END <= COUNT:
        quarters = tl.load(pointers, eviction_policy=POLICY)
    else:
        quarters = tl.load(pointers, quarter[:, None] < COUNT, 0, eviction_policy=POLICY)
    return quarters


@triton.jit
def as_operand(quarters: tl.tensor, WARPS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """int32 `[rows * WARPS * 32, 4]` to `[WARPS, rows * 8, 32]`, its last axis in the tensor cores' order."""
    ROWS: tl.constexpr = quarters.shape[0] // (WARPS * 32)
    halves = tl.join(quarters.to(tl.int16), (quarters >> 16).to(tl.int16)).to(DTYPE, bitcast=True)
    return halves.reshape(ROWS, WARPS, 8, 4, 2, 4).permute(1, 0, 2, 4, 3, 5).reshape(WARPS, ROWS * 8, 32)


@triton.jit
def diagonals(products: tl.tensor, PART: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    """`[warps, rows * 8, 8]` to `[rows * PARTS / 4, warps * 32]`: each thread's bucket."""
    WARPS: tl.constexpr = products.shape[0]
    SHARING: tl.constexpr = 4 // PARTS  # rows in one set of buckets
    SETS: tl.constexpr = products.shape[1] // 8 // SHARING
    row = tl.arange(0, products.shape[1])[None, :, None]
    wanted = (row % 8 ^ (row // 8 % SHARING * PARTS + PART) * 2) == tl.arange(0, 8)[None, None, :]
    picked = (products * wanted.to(tl.float32)).reshape(WARPS, SETS, SHARING, 8, 4, 2)
    return tl.sum(tl.sum(picked, 5), 2).permute(1, 0, 2, 3).reshape(SETS, WARPS * 32)


@triton.jit
def bucket_of(thread: tl.tensor) -> tl.tensor:
    return thread % 4 ^ thread // 8 % 4


@triton.jit
def sum_buckets(totals: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """`[sets, threads]` to one sum for each row."""
    SETS: tl.constexpr = totals.shape[0]
    THREADS: tl.constexpr = totals.shape[1]
    home = bucket_of(tl.arange(0, SETS * THREADS // 4)[:, None] * 4 + tl.arange(0, 4)[None, :])
    in_order = tl.gather(totals.reshape(SETS * THREADS // 4, 4), home, 1)
    return tl.sum(tl.sum(in_order.reshape(SETS, THREADS // 4, 4 // PARTS, PARTS), 3), 1).reshape(
        SETS * 4 // PARTS
    )
