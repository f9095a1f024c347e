"""How products with several tokens are cut into programs. The rules were fitted on an H100."""

from typing import Any, NamedTuple

import torch
import triton

_MULTIPROCESSORS = 132
_LEAST_SHARED_BYTES = 99 << 10  # of the GPUs that we compile for


class Strips(NamedTuple):
    rows: int  # of one program
    warps: int
    span: int  # segments, of 64 bytes, that a warp takes from each row in a step
    depth: int  # steps whose weights are in flight
    ahead: int  # steps whose tokens are in flight; it divides the depth
    registers: int
    fuses_norm: bool = True  # each program repeats the norm, which can cost more than a kernel of its own
    lead: int = 256  # further bytes of each row to prefetch before the kernel ahead has ended


class Blocks(NamedTuple):
    rows: int  # of one program
    columns: int  # of one step
    warps: int
    stages: int
    splits: int  # programs that share a row's columns
    registers: int


def choose_strips(stored: dict[str, Any], normed: bool) -> Strips:
    bits, group, padded = stored["BITS"], stored["GROUP"], stored["PADDED"]
    tiling = _fitted_strips(stored["ROWS"], padded * bits // 8, bits, normed, many_scales=group * bits < 512)
    width = tiling.span * 512 // bits
    if group < padded or stored["ASYMMETRIC"]:  # a strip is whole groups, or lies within one
        while padded % width or (width % group and group % width):
            width //= 2
    depth = min(tiling.depth, triton.cdiv(padded, width * tiling.warps))
    return tiling._replace(span=width * bits // 512, depth=depth, ahead=min(tiling.ahead, depth))


def _fitted_strips(rows: int, row_bytes: int, bits: int, normed: bool, many_scales: bool) -> Strips:
    """What counts most is that all programs run at once: the more rows, the fewer warps for each."""
    few, many = rows <= 32 * _MULTIPROCESSORS, rows > 64 * _MULTIPROCESSORS
    if few and normed:  # the gains take as many registers as the tokens
        return Strips(16, 4, bits // 4, 2, 1 if bits == 16 else 2, 168)
    if bits == 16:
        return Strips(16, 8, 4, 2, 2, 168, lead=0) if few else Strips(16, 4, 4, 2, 1, 168)
    if bits == 8:
        return Strips(16, 8, 2, 2, 2, 128, lead=0) if few else Strips(32, 4 if many else 8, 2, 1, 1, 128)
    if few:
        short = row_bytes <= 2048 and not many_scales  # all of it waits in registers
        return Strips(16, 4, 2, 4, 1, 168) if short else Strips(16, 8, 2, 1, 1, 128)
    if not many:
        return Strips(32, 8, 1, 1, 1, 128)
    if many_scales:
        return Strips(32, 2, 1, 1, 1, 128, fuses_norm=False)
    if rows > 256 * _MULTIPROCESSORS:  # several waves in any case
        return Strips(32, 4, 2, 1, 1, 168, fuses_norm=False)
    return Strips(64, 2, 2, 1, 1, 255, fuses_norm=False)


def choose_blocks(stored: dict[str, Any], lines: int, device: torch.device) -> Blocks:
    bits = stored["BITS"]
    tiling = _fitted_blocks(stored["ROWS"], bits, lines)
    token_bytes = lines * tiling.columns * 2
    weight_bytes = tiling.rows * (tiling.columns * bits // 8 + tiling.columns // stored["GROUP"] * 4)
    room = _LEAST_SHARED_BYTES
    if device.type == "cuda":
        properties: Any = torch.cuda.get_device_properties(device)
        room = properties.shared_memory_per_block_optin
    if bits < 16:  # packed weights leave their buffer a stage early
        room += weight_bytes
    return tiling._replace(stages=min(tiling.stages, max(2, room // (token_bytes + weight_bytes))))


def _fitted_blocks(rows: int, bits: int, lines: int) -> Blocks:
    """Fitted with 164 KiB of each multiprocessor's cache as shared memory."""

    def blocks(own_rows: int, columns: int, warps: int, stages: int, registers: int, resident: int) -> Blocks:
        splits = max(1, min(8, resident * _MULTIPROCESSORS // triton.cdiv(rows, own_rows)))
        return Blocks(own_rows, columns, warps, stages, splits, registers)

    many = rows > 128 * _MULTIPROCESSORS
    if bits == 16:
        return blocks(64, 128, 4, 3 if many else 6, 128 if lines <= 32 else 255, resident=1)
    if lines == 64 and bits == 4 and many:
        return blocks(128, 256, 4, 2, 255, resident=1)
    if lines > 32:
        return blocks(128, 1024 // bits, 8, 3 if many or bits == 4 else 4, 255, resident=1)
    if bits == 8 or not many:
        return blocks(64, 256, 4, 3, 168, resident=2)
    if lines == 32 and rows <= 256 * _MULTIPROCESSORS:
        return blocks(256, 256, 16, 3, 128, resident=1)
    return blocks(128, 256, 4, 3, 255, resident=2)
