"""Several tokens in each sequence: one kernel fills the cache, and flash attention reads it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchchat.models.attention.cache import LayerCache, Placement
from torchchat.models.attention.cuda.tiles import (
    NO_SCORE,
    absorb,
    as_scores,
    layer_rule,
    load_angles,
    load_heads,
    load_rotated,
    shared_arguments,
    store_heads,
    tile_length,
)
from torchchat.models.attention.rule import AttentionRule, HeadNorms
from torchchat.models.compiling.launching import launchable, pipeline_stages

_STORED_AT_ONCE = 16


def attend_many(
    qkv: Tensor, rule: AttentionRule, placement: Placement, cache: LayerCache, norms: HeadNorms | None
) -> Tensor:
    sequences, tokens = placement.positions.shape
    arguments = shared_arguments(qkv, rule, placement, cache, norms) | {"tokens": tokens}
    grid = (arguments["KV_HEADS"], sequences, triton.cdiv(tokens, _STORED_AT_ONCE))
    launchable(store_in_cache)[grid](**arguments, QUERIES=_STORED_AT_ONCE)
    tile = tile_length(qkv, arguments["WIDTH"])
    queries = 32 if qkv.dtype == torch.float32 else 64
    output = qkv.new_empty(qkv.shape[0], arguments["HEADS"] * arguments["HEAD_DIM"])
    launchable(flash_attention)[arguments["HEADS"], sequences, triton.cdiv(tokens, queries)](
        **arguments, output=output, QUERIES=queries, TILE=tile, num_warps=4, num_stages=pipeline_stages(qkv)
    )
    return output


@triton.jit
def store_in_cache(
    qkv: tl.tensor,
    rotations: tl.tensor,
    variant: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tokens: tl.tensor,
    VARIED: tl.constexpr,
    NORMED: tl.constexpr,
    EPS: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    CONTEXT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    kv_head, sequence = tl.program_id(0), tl.program_id(1)
    token = tl.program_id(2) * QUERIES + tl.arange(0, QUERIES)
    row = sequence.to(tl.int64) * tokens + token
    position = tl.load(positions + row, token < tokens, -1)
    real = position >= 0
    key = qkv + (row * (HEADS + 2 * KV_HEADS) + HEADS + kv_head) * HEAD_DIM
    place = ((tl.load(slots + sequence).to(tl.int64) * KV_HEADS + kv_head) * CONTEXT + position) * HEAD_DIM
    rotations, _ = layer_rule(rotations, variant, VARIED, CONTEXT, HEAD_DIM)
    angles = load_angles(rotations, position, key_gain, NORMED, HEAD_DIM, WIDTH)
    store_heads(keys + place, real, load_rotated(key, real, angles, NORMED, EPS, HEAD_DIM), HEAD_DIM)
    store_heads(values + place, real, load_heads(key + KV_HEADS * HEAD_DIM, real, HEAD_DIM, WIDTH), HEAD_DIM)


@triton.jit
def flash_attention(
    qkv: tl.tensor,
    rotations: tl.tensor,
    variant: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    VARIED: tl.constexpr,
    NORMED: tl.constexpr,
    EPS: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    CONTEXT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    head, sequence = tl.program_id(0), tl.program_id(1)
    # The last tokens see the most, so they start first.
    token = (tl.num_programs(2) - 1 - tl.program_id(2)) * QUERIES + tl.arange(0, QUERIES)
    row = sequence.to(tl.int64) * tokens + token
    position = tl.load(positions + row, token < tokens, -1)
    real = position >= 0
    rotations, window = layer_rule(rotations, variant, VARIED, CONTEXT, HEAD_DIM)
    angles = load_angles(rotations, position, query_gain, NORMED, HEAD_DIM, WIDTH)
    queries = load_rotated(
        qkv + (row * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM, real, angles, NORMED, EPS, HEAD_DIM
    )
    first = (tl.load(slots + sequence).to(tl.int64) * KV_HEADS + head // (HEADS // KV_HEADS)) * (
        CONTEXT * HEAD_DIM
    )

    end = tl.max(position) + 1
    nearest_end = tl.min(tl.where(real, position + 1, end))
    # Tiles that every query sees whole need no mask. Under a window, none is taken to be such.
    masked_from = tl.maximum(nearest_end - window, 0) if VARIED else nearest_end // TILE * TILE
    best = tl.full([QUERIES], NO_SCORE, tl.float32)
    mass = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, WIDTH], tl.float32)
    for masked in tl.static_range(1 if VARIED else 0, 2):
        for start in range(masked_from if masked else 0, end if masked else masked_from, TILE):
            place = start + tl.arange(0, TILE)
            present = place < end if masked else tl.full([TILE], True, tl.int1)
            tile_keys = load_heads(keys + first + place * HEAD_DIM, present, HEAD_DIM, WIDTH)
            tile_values = load_heads(values + first + place * HEAD_DIM, present, HEAD_DIM, WIDTH)
            scores = as_scores(tl.dot(queries, tile_keys.T, input_precision="ieee"), SCALE, SOFTCAP)
            if masked:
                distance = position[:, None] - place[None, :]
                scores = tl.where((distance >= 0) & (distance < window), scores, NO_SCORE)
            best, mass, mixed = absorb(scores, tile_values, best, mass, mixed)
    mixed *= tl.where(real, 1 / mass, 0.0)[:, None]
    store_heads(output + (row * HEADS + head) * HEAD_DIM, token < tokens, mixed, HEAD_DIM)
