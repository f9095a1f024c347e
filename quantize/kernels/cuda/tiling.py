"""How the one-token product is cut into programs. The rules were fitted on an H100."""

from typing import NamedTuple

# Up to here, programs of 8 rows all run at once, 4 on each multiprocessor, and none waits for a free one.
_ONE_WAVE_ROWS = 8 * 4 * 132


class Tiling(NamedTuple):
    rows: int  # of one program
    warps: int  # each takes 512 bytes of a row in a step
    depth: int  # tiles, of 4 rows and one step, that are in flight
    registers: int  # for each thread. Fewer let more programs wait with their weights loaded


def choose_tiling(rows: int, row_bytes: int, bits: int, group_size: int, float8: bool = False) -> Tiling:
    one_wave = rows <= _ONE_WAVE_ROWS
    if float8:  # twice the arithmetic of 8-bit integers, which takes more warps to hide
        if 2048 < row_bytes <= 4096 and not one_wave and rows <= 8192:
            return Tiling(16, 8, 3, 80)
        if 8192 < row_bytes <= 16384 and one_wave:
            return Tiling(4, 4, 4, 128)
    many_scales = group_size * bits < 512  # several in a segment, which take registers
    if row_bytes <= 2048:
        warps = 4 if row_bytes > 1024 else 2
        if one_wave:
            return Tiling(8, warps, 2, 128 if many_scales else 96)
        return Tiling(16, warps, 3 if rows <= 8192 else 4, 168 if many_scales else 128)
    if row_bytes <= 4096:
        if bits == 4 and not one_wave:  # with a norm, twice as much of the vector and its gains is held
            return Tiling(8, 4, 4, 255)
        return Tiling(8, 4, 4, 168 if many_scales else 128)
    # Long rows and few of them: a deep queue in each program makes up for few programs.
    if one_wave and bits == 4 and row_bytes <= 10240:
        return Tiling(8, 2, 4 if many_scales else 5, 255)
    if one_wave and bits == 8 and row_bytes <= 16384:
        return Tiling(8, 4, 8, 255)
    if bits == 16 and row_bytes <= 5120 and not one_wave:  # four warps would half waste their last step
        return Tiling(4, 2, 5, 168)
    if row_bytes <= 8192:
        return Tiling(8, 4, 4, 128 if one_wave else 255)
    return Tiling(4, 8, 4, 255)


def prefetched_bytes(matrix_bytes: int, bits: int, after_attention: bool) -> int:
    """How much of an upcoming matrix to ask for early. 16-bit products keep the memory busy without it."""
    idle_bytes = (24 if after_attention else 16) << 20
    return 0 if bits == 16 else min(idle_bytes // bits, matrix_bytes // 4)
