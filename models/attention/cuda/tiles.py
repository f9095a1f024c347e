"""The pieces that the attention kernels share. A head is `WIDTH` lanes, of which `HEAD_DIM` are real."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from torchchat.models.attention.cache import LayerCache, Placement
from torchchat.models.attention.rule import AttentionRule, HeadNorms

LOG2_E = tl.constexpr(math.log2(math.e))
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row with nothing to see gives no NaN


def shared_arguments(
    qkv: Tensor, rule: AttentionRule, placement: Placement, cache: LayerCache, norms: HeadNorms | None
) -> dict[str, Any]:
    """What every attention kernel takes. A tensor that the layer lacks is stood in for by another."""
    _, kv_heads, context_length, head_dim = cache.keys.shape
    return (
        placement._asdict()
        | cache._asdict()
        | {
            "qkv": qkv.contiguous(),
            "rotations": rule.rotations,
            "variant": placement.slots if rule.variant is None else rule.variant,
            "query_gain": norms.query_gain if norms else rule.rotations,
            "key_gain": norms.key_gain if norms else rule.rotations,
            "VARIED": rule.variant is not None,
            "NORMED": norms is not None,
            "EPS": norms.eps if norms else 0.0,
            "SCALE": rule.scale,
            "SOFTCAP": rule.softcap or 0.0,
            "HEADS": qkv.shape[1] // head_dim - 2 * kv_heads,
            "KV_HEADS": kv_heads,
            "CONTEXT": context_length,
            "HEAD_DIM": head_dim,
            "WIDTH": max(16, triton.next_power_of_2(head_dim)),
        }
    )


def tile_length(qkv: Tensor, width: int) -> int:
    """Positions in a tile. Its keys take at most 16 KiB, to fit in registers or shared memory."""
    return max(16, min(64, 16384 // (width * qkv.dtype.itemsize)))


@triton.jit
def layer_rule(
    rotations: tl.tensor,
    variant: tl.tensor,
    VARIED: tl.constexpr,
    CONTEXT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The layer's rotation table and its window."""
    window = CONTEXT
    if VARIED:
        rotations += tl.load(variant) * (CONTEXT * HEAD_DIM)
        window = tl.load(variant + 1)
    return rotations, window


@triton.jit
def as_scores(products: tl.tensor, SCALE: tl.constexpr, SOFTCAP: tl.constexpr) -> tl.tensor:
    """Scores are kept in base 2."""
    if SOFTCAP > 0:
        scores = (2 * tl.sigmoid(products * (2 * SCALE / SOFTCAP)) - 1) * (SOFTCAP * LOG2_E)
    else:
        scores = products * (SCALE * LOG2_E)
    return scores


@triton.jit
def load_heads(
    starts: tl.tensor, present: tl.tensor, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """`[rows]` pointers to `[rows, WIDTH]` values, with zeros for what is absent."""
    lane = tl.arange(0, WIDTH)[None, :]
    return tl.load(starts[:, None] + lane, present[:, None] & (lane < HEAD_DIM), 0.0)


@triton.jit
def store_heads(starts: tl.tensor, present: tl.tensor, values: tl.tensor, HEAD_DIM: tl.constexpr) -> None:
    lane = tl.arange(0, values.shape[1])[None, :]
    tl.store(starts[:, None] + lane, values, present[:, None] & (lane < HEAD_DIM))


@triton.jit
def load_angles(
    rotations: tl.tensor,
    positions: tl.tensor,
    gain: tl.tensor,
    NORMED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For each lane, the factors of itself and of its partner, with the norm's gains in them."""
    lane = tl.arange(0, WIDTH)[None, :]
    cosines = rotations + tl.maximum(positions, 0)[:, None] * HEAD_DIM + lane % (HEAD_DIM // 2)
    sines = tl.load(cosines + HEAD_DIM // 2)
    own, partner = tl.load(cosines), tl.where(lane < HEAD_DIM // 2, -sines, sines)
    if NORMED:
        lane = lane.broadcast_to(own.shape)  # or the gains would pass through shared memory
        own *= tl.load(gain + lane % HEAD_DIM).to(tl.float32)
        partner *= tl.load(gain + (lane + HEAD_DIM // 2) % HEAD_DIM).to(tl.float32)
    return own, partner


@triton.jit
def load_rotated(
    starts: tl.tensor,
    present: tl.tensor,
    angles: tl.tuple,
    NORMED: tl.constexpr,
    EPS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    WIDTH: tl.constexpr = angles[0].shape[1]
    lane = tl.arange(0, WIDTH)[None, :]
    own = load_heads(starts, present, HEAD_DIM, WIDTH)
    partner = tl.load(
        starts[:, None] + (lane + HEAD_DIM // 2) % HEAD_DIM, present[:, None] & (lane < HEAD_DIM), 0.0
    )
    wide = own.to(tl.float32)
    rotated = wide * angles[0] + partner.to(tl.float32) * angles[1]
    if NORMED:
        rotated *= tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) / HEAD_DIM + EPS)
    return rotated.to(own.dtype)


@triton.jit
def absorb(
    scores: tl.tensor, values: tl.tensor, best: tl.tensor, mass: tl.tensor, mixed: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add a tile to a running softmax: each row's best score, its mass and its unnormalised output."""
    new_best = tl.maximum(best, tl.max(scores, 1))
    weights = tl.exp2(scores - new_best[:, None])
    kept = tl.exp2(best - new_best)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * kept[:, None], input_precision="ieee")
    return new_best, mass * kept + tl.sum(weights, 1), mixed
