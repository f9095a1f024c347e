"""Asking for weights to be brought into the L2 cache while the memory would be idle."""

from typing import Any

import triton
import triton.language as tl

from torchchat.models.compiling.launching import prefetch
from torchchat.models.matrix import Fusion, Matrix
from torchchat.quantize.kernels.cuda.stored import stored_arguments
from torchchat.quantize.kernels.cuda.tiling import prefetched_bytes


def upcoming_arguments(matrix: Matrix, fusion: Fusion, programs: int) -> dict[str, Any]:
    """Each program's share of the upcoming matrix, for `prefetch_share`."""
    upcoming = stored_arguments(fusion.upcoming or matrix)
    size = upcoming["ROWS"] * upcoming["PADDED"] * upcoming["BITS"] // 8
    wanted = prefetched_bytes(size, upcoming["BITS"], fusion.gated is None) if fusion.upcoming else 0
    return {
        "upcoming": upcoming["words"],
        # The next kernel's first programs load their own rows early. These are rows of its later ones.
        "PREFETCH_FROM": size * 7 // 10 // 128 * 128,
        "PREFETCH_BYTES": wanted // programs // 128 * 128,
    }


@triton.jit
def prefetch_share(
    upcoming: tl.tensor, FROM: tl.constexpr, BYTES: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    if BYTES > 0:
        prefetch(upcoming.to(tl.pointer_type(tl.int8)) + FROM + tl.program_id(0) * BYTES, BYTES, CHAINED)


@triton.jit
def prefetch_rows(
    words: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    WORDS: tl.constexpr,
    BYTES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Up to BYTES of those rows of WORDS words, from word `first`. Threads that repeat a row ask nothing."""
    if CHAINED and BYTES > 0:
        size = tl.minimum(tl.full([], (WORDS - first) * 2, tl.int32), BYTES)
        tl.inline_asm_elementwise(
            "{.reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.lt.u32 p, t, $3; "
            "setp.gt.and.s32 p, $2, 0, p; @p cp.async.bulk.prefetch.L2.global [$1], $2;} // $0",
            "=r,l,r,r",
            [words + row.to(tl.int64) * WORDS + first, size, tl.full([], row.shape[0], tl.int32)],
            tl.int32,
            False,
            1,
        )
