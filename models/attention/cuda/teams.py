"""How a decode step's work is shared out. Every program works this out for itself, from the placement.

A *run* is the neighbouring rows of one slot. It is cut into *teams* of up to TEAM rows, which read the cache
together. A team's tiles are the run's new tokens and then the cache. They are dealt out in turn to its
*splits*, and each team gets splits in proportion to its tiles.
"""

import triton
import triton.language as tl


@triton.jit
def share_out(
    position: tl.tensor,
    slot: tl.tensor,
    window: tl.tensor,
    TEAM: tl.constexpr,
    TILE: tl.constexpr,
    WORKERS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For each row: its rank in its run, and how many splits it leads.

    Torch takes a pointer to be written if it goes into a call whose results make up a store's address. So
    the caller loads the arguments.
    """
    row = tl.arange(0, position.shape[0])
    continues = (slot == tl.gather(slot, tl.maximum(row - 1, 0), 0)) & (position >= 0)
    rank = row - tl.associative_scan(tl.where(continues, 0, row), 0, _larger)
    # Even as padding the first row leads, so that some program waits for the kernel before.
    leads = (rank % TEAM == 0) & ((position >= 0) | (row == 0))
    cached = tl.maximum(position - rank - earliest_seen(position, window), 0)
    tiles = tl.where(leads, 1 + tl.cdiv(cached, TILE), 0)
    spare = WORKERS - tl.sum(leads.to(tl.int32))
    splits = tl.minimum(1 + tiles * spare // tl.sum(tiles), tl.minimum(tiles, SPLITS))
    return rank, splits


@triton.jit
def earliest_seen(position: tl.tensor, window: tl.tensor) -> tl.tensor:
    return tl.maximum(position + 1 - window, 0)


@triton.jit
def pick(values: tl.tensor, row: tl.tensor) -> tl.tensor:
    """`values[row]`, or zero past the end."""
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == row, values, 0))


@triton.jit
def _larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second)
