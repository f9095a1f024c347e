"""One new token in each sequence. The cache is dealt out to many programs; a second kernel merges them."""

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
from torchchat.models.attention.rule import AttentionRule
from torchchat.models.compiling.launching import await_predecessor, can_chain, launchable, release_successor

_PROGRAMS = 256  # about two for each multiprocessor
_MOST_SPLITS = 32


def attend_one(qkv: Tensor, rule: AttentionRule, placement: Placement, cache: LayerCache) -> Tensor:
    arguments = shared_arguments(qkv, rule, placement, cache)
    sequences, heads, kv_heads, width = (
        qkv.shape[0],
        arguments["HEADS"],
        arguments["KV_HEADS"],
        arguments["WIDTH"],
    )
    tile = tile_length(qkv, width)
    splits = min(_PROGRAMS // (sequences * kv_heads), triton.cdiv(arguments["CONTEXT"], tile), _MOST_SPLITS)
    splits = triton.next_power_of_2(max(1, splits))
    arguments |= {
        "mixes": qkv.new_empty(sequences * heads * splits, width, dtype=torch.float32),
        "log_masses": qkv.new_empty(sequences * heads * splits, dtype=torch.float32),
        "TILE": tile,
        "SPLITS": splits,
        "CHAINED": can_chain(qkv),
    }
    group = max(16, triton.next_power_of_2(heads // kv_heads))
    launchable(chained_attend_to_cache)[kv_heads, sequences, splits](
        **arguments, GROUP=group, num_warps=4, num_stages=1
    )
    output = qkv.new_empty(sequences, heads * arguments["HEAD_DIM"])
    launchable(chained_merge_attention)[heads, sequences, 1](
        **arguments, output=output, num_warps=max(2, width // 64)
    )
    return output


@triton.jit
def chained_attend_to_cache(
    qkv: tl.tensor,
    rotations: tl.tensor,
    variant: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    mixes: tl.tensor,
    log_masses: tl.tensor,
    VARIED: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    CONTEXT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    SPLITS: tl.constexpr,
    CHAINED: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """One KV head's queries over every SPLITS-th tile of the tokens that came before."""
    kv_head, sequence, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    release_successor(CHAINED)
    position = tl.load(positions + sequence)
    rotations, window = layer_rule(rotations, variant, VARIED, CONTEXT, HEAD_DIM)
    earliest = tl.maximum(position + 1 - window, 0)
    first = (tl.load(slots + sequence).to(tl.int64) * KV_HEADS + kv_head) * (CONTEXT * HEAD_DIM)
    if split > 0 and earliest + split * TILE >= position:
        return
    place = earliest + split * TILE + tl.arange(0, TILE)
    next_keys = load_heads(keys + first + place * HEAD_DIM, place < position, HEAD_DIM, WIDTH)
    next_values = load_heads(values + first + place * HEAD_DIM, place < position, HEAD_DIM, WIDTH)
    angles = load_angles(rotations, position[None], HEAD_DIM, WIDTH)
    await_predecessor(CHAINED)

    member = tl.arange(0, GROUP)
    present = member < HEADS // KV_HEADS
    head = kv_head * (HEADS // KV_HEADS) + member
    queries = load_rotated(
        qkv + (sequence * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM, present, angles, HEAD_DIM
    )
    best = tl.full([GROUP], NO_SCORE, tl.float32)
    mass = tl.zeros([GROUP], tl.float32)
    mixed = tl.zeros([GROUP, WIDTH], tl.float32)
    for start in range(earliest + split * TILE, position, SPLITS * TILE):
        tile_keys, tile_values = next_keys, next_values
        place = start + SPLITS * TILE + tl.arange(0, TILE)
        next_keys = load_heads(keys + first + place * HEAD_DIM, place < position, HEAD_DIM, WIDTH)
        next_values = load_heads(values + first + place * HEAD_DIM, place < position, HEAD_DIM, WIDTH)
        scores = as_scores(tl.dot(queries, tile_keys.T, input_precision="ieee"), SCALE, SOFTCAP)
        scores = tl.where(start + tl.arange(0, TILE)[None, :] < position, scores, NO_SCORE)
        best, mass, mixed = absorb(scores, tile_values, best, mass, mixed)
    row = (sequence * HEADS + head) * SPLITS + split
    store_heads(mixes + row * WIDTH, present, mixed * (1 / mass)[:, None], WIDTH)
    tl.store(log_masses + row, best + tl.log2(mass), present)


@triton.jit
def chained_merge_attention(
    qkv: tl.tensor,
    rotations: tl.tensor,
    variant: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    mixes: tl.tensor,
    log_masses: tl.tensor,
    output: tl.tensor,
    VARIED: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    CONTEXT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    SPLITS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One head: merge the splits with the new token itself, and put that token in the cache."""
    head, sequence = tl.program_id(0) + tl.arange(0, 1), tl.program_id(1)
    kv_head = head // (HEADS // KV_HEADS)
    release_successor(CHAINED)
    position = tl.load(positions + sequence)
    rotations, window = layer_rule(rotations, variant, VARIED, CONTEXT, HEAD_DIM)
    earliest = tl.maximum(position + 1 - window, 0)
    place = ((tl.load(slots + sequence).to(tl.int64) * KV_HEADS + kv_head) * CONTEXT + position) * HEAD_DIM
    angles = load_angles(rotations, position[None], HEAD_DIM, WIDTH)
    await_predecessor(CHAINED)

    split = tl.arange(0, SPLITS)
    row = (sequence * HEADS + head) * SPLITS + split
    used = earliest + split * TILE < position
    split_scores = tl.load(log_masses + row, used, NO_SCORE)
    split_mixes = load_heads(mixes + row * WIDTH, used, WIDTH, WIDTH)
    token = qkv + sequence * (HEADS + 2 * KV_HEADS) * HEAD_DIM
    always = head >= 0
    query = load_rotated(token + head * HEAD_DIM, always, angles, HEAD_DIM)
    key = load_rotated(token + (HEADS + kv_head) * HEAD_DIM, always, angles, HEAD_DIM)
    value = load_heads(token + (HEADS + KV_HEADS + kv_head) * HEAD_DIM, always, HEAD_DIM, WIDTH)

    own_score = as_scores(tl.sum(query.to(tl.float32) * key.to(tl.float32)), SCALE, SOFTCAP)
    best = tl.maximum(own_score, tl.max(split_scores))
    own_weight, weights = tl.exp2(own_score - best), tl.exp2(split_scores - best)
    mixed = tl.sum(weights[:, None] * split_mixes, 0, keep_dims=True) + own_weight * value.to(tl.float32)
    store_heads(
        output + (sequence * HEADS + head) * HEAD_DIM,
        always,
        mixed / (own_weight + tl.sum(weights)),
        HEAD_DIM,
    )
    writes = (head % (HEADS // KV_HEADS) == 0) & (position >= 0)
    store_heads(keys + place, writes, key, HEAD_DIM)
    store_heads(values + place, writes, value, HEAD_DIM)
