"""The norm between a product and the residual stream, as a link of the chain."""

import triton
import triton.language as tl
from torch import Tensor

from torchchat.models.compiling.launching import await_predecessor, can_chain, launchable, release_successor


def add_normed(hidden: Tensor, x: Tensor, gain: Tensor, eps: float, scale: float) -> Tensor:
    tokens, columns = x.shape
    y = x.new_empty(tokens, columns)
    launchable(chained_add_normed)[tokens, 1, 1](
        hidden.contiguous(),
        x.contiguous(),
        gain,
        y,
        COLUMNS=columns,
        ROOM=triton.next_power_of_2(columns),
        EPS=eps,
        SCALE=scale,
        CHAINED=can_chain(x),
        num_warps=8,
    )
    return y


@triton.jit
def chained_add_normed(
    hidden: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    y: tl.tensor,
    COLUMNS: tl.constexpr,
    ROOM: tl.constexpr,
    EPS: tl.constexpr,
    SCALE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_successor(CHAINED)
    column = tl.arange(0, ROOM)
    place, exists = tl.program_id(0) * COLUMNS + column, column < COLUMNS
    gains = tl.load(gain + column, exists)
    await_predecessor(CHAINED)
    wide, added = tl.load(x + place, exists, 0.0).to(tl.float32), tl.load(hidden + place, exists)
    tl.store(
        y + place, wide * (tl.rsqrt(tl.sum(wide * wide) / COLUMNS + EPS) * SCALE) * gains + added, exists
    )
