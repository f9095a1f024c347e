"""A decode step, of one new token in each row. Many programs attend (see teams.py); a kernel merges them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchchat.models.attention.cache import LayerCache, Placement
from torchchat.models.attention.cuda.teams import earliest_seen, pick, share_out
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
from torchchat.models.compiling.launching import await_predecessor, can_chain, launchable, release_successor

_PROGRAMS = 256  # about two for each multiprocessor
_MOST_SPLITS = 32
_FEWEST_QUERIES = 16  # the height of a tensor core's tile


def attend_step(
    qkv: Tensor, rule: AttentionRule, placement: Placement, cache: LayerCache, norms: HeadNorms | None
) -> Tensor:
    arguments = shared_arguments(qkv, rule, placement, cache, norms)
    rows, heads, kv_heads, width = qkv.shape[0], arguments["HEADS"], arguments["KV_HEADS"], arguments["WIDTH"]
    queries = max(_FEWEST_QUERIES, triton.next_power_of_2(heads // kv_heads))
    tile = tile_length(qkv, width)
    workers = max(_PROGRAMS // kv_heads, 4 * rows)  # enough to even out a batch's depths
    tiles = 1 + triton.cdiv(arguments["CONTEXT"], tile)
    splits = triton.next_power_of_2(min(workers, tiles, _MOST_SPLITS, max(8, _PROGRAMS // rows)))
    sharing = {
        "mixes": qkv.new_empty(rows * heads * splits, width, dtype=torch.float32),
        "log_masses": qkv.new_empty(rows * heads * splits, dtype=torch.float32),
        "ROWS": rows,
        "ROOM": triton.next_power_of_2(rows),
        "TEAM": min(rows, queries // (heads // kv_heads)),
        "TILE": tile,
        "WORKERS": min(workers, rows * splits),
        "SPLITS": splits,
        "CHAINED": can_chain(qkv),
    }
    launchable(chained_attend_in_splits)[kv_heads, sharing["WORKERS"], 1](
        **arguments, **sharing, QUERIES=queries, num_warps=max(4, width // 32), num_stages=1
    )
    output = qkv.new_empty(rows, heads * arguments["HEAD_DIM"])
    needed = ("variant", "positions", "slots", "VARIED", "HEADS", "CONTEXT", "HEAD_DIM", "WIDTH")
    launchable(chained_merge_attention)[heads, rows, 1](
        **{name: arguments[name] for name in needed}, **sharing, output=output, num_warps=max(2, width // 64)
    )
    return output


@triton.jit
def chained_attend_in_splits(
    qkv: tl.tensor,
    rotations: tl.tensor,
    variant: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    mixes: tl.tensor,
    log_masses: tl.tensor,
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
    ROWS: tl.constexpr,
    ROOM: tl.constexpr,
    TEAM: tl.constexpr,
    TILE: tl.constexpr,
    WORKERS: tl.constexpr,
    SPLITS: tl.constexpr,
    CHAINED: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """One KV head's queries, for a whole team, over one split. The first split also fills the cache."""
    MEMBERS: tl.constexpr = HEADS // KV_HEADS
    ROW_LENGTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * HEAD_DIM
    kv_head, worker = tl.program_id(0), tl.program_id(1)
    release_successor(CHAINED)
    rotations, _ = layer_rule(rotations, variant, VARIED, CONTEXT, HEAD_DIM)
    every = tl.arange(0, ROOM)
    all_positions, all_slots = (
        tl.load(positions + every, every < ROWS, -1),
        tl.load(slots + every, every < ROWS),
    )
    window = tl.load(variant + 1) if VARIED else CONTEXT
    ranks, all_splits = share_out(all_positions, all_slots, window, TEAM, TILE, WORKERS, SPLITS)
    finished = tl.cumsum(all_splits) <= worker
    leader = tl.sum(finished.to(tl.int32))
    if leader == ROOM:
        return
    split, splits = worker - tl.sum(tl.where(finished, all_splits, 0)), pick(all_splits, leader)
    position, rank = pick(all_positions, leader), pick(ranks, leader)
    size = tl.sum(((every - ranks + ranks // TEAM * TEAM == leader) & (all_positions >= 0)).to(tl.int32))
    first = (pick(all_slots, leader).to(tl.int64) * KV_HEADS + kv_head) * (CONTEXT * HEAD_DIM)
    keys, values = keys + first, values + first
    begin, end = earliest_seen(position, window) + (split - 1) * TILE, position - rank

    mate = tl.arange(0, QUERIES) // MEMBERS
    head, present = kv_head * MEMBERS + tl.arange(0, QUERIES) % MEMBERS, mate < size
    starts = qkv + (leader + mate) * ROW_LENGTH + head * HEAD_DIM
    own = position + tl.minimum(mate, size - 1)
    best = tl.full([QUERIES], NO_SCORE, tl.float32)
    mass = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, WIDTH], tl.float32)
    if split == 0:
        new = tl.arange(0, max(16, ROOM))
        known = new < rank + size
        angles = load_angles(rotations, own, query_gain, NORMED, HEAD_DIM, WIDTH)
        key_angles = load_angles(rotations, tl.where(known, end + new, 0), key_gain, NORMED, HEAD_DIM, WIDTH)
        await_predecessor(CHAINED)
        new_starts = qkv + (leader - rank + new) * ROW_LENGTH + (HEADS + kv_head) * HEAD_DIM
        new_values = load_heads(new_starts + KV_HEADS * HEAD_DIM, known, HEAD_DIM, WIDTH)
        new_keys = load_rotated(new_starts, known, key_angles, NORMED, EPS, HEAD_DIM)
        queries = load_rotated(starts, present, angles, NORMED, EPS, HEAD_DIM)
        begin += splits * TILE
        next_keys, next_values = _load_tile(keys, values, begin, end, TILE, HEAD_DIM, WIDTH)
        store_heads(keys + (end + new) * HEAD_DIM, known & (new >= rank), new_keys, HEAD_DIM)
        store_heads(values + (end + new) * HEAD_DIM, known & (new >= rank), new_values, HEAD_DIM)
        new_scores = as_scores(tl.dot(queries, new_keys.T, input_precision="ieee"), SCALE, SOFTCAP)
        distance = own[:, None] - (end + new)[None, :]
        new_scores = tl.where((distance >= 0) & (distance < window), new_scores, NO_SCORE)
        best, mass, mixed = absorb(new_scores, new_values, best, mass, mixed)
    else:
        next_keys, next_values = _load_tile(keys, values, begin, end, TILE, HEAD_DIM, WIDTH)
        angles = load_angles(rotations, own, query_gain, NORMED, HEAD_DIM, WIDTH)
        await_predecessor(CHAINED)
        queries = load_rotated(starts, present, angles, NORMED, EPS, HEAD_DIM)

    for start in range(begin, end, splits * TILE):
        tile_keys, tile_values = next_keys, next_values
        next_keys, next_values = _load_tile(keys, values, start + splits * TILE, end, TILE, HEAD_DIM, WIDTH)
        scores = as_scores(tl.dot(queries, tile_keys.T, input_precision="ieee"), SCALE, SOFTCAP)
        place = start + tl.arange(0, TILE)[None, :]
        visible = place < end
        if VARIED and TEAM > 1:  # the tiles begin at the leader's window
            visible &= own[:, None] - place < window
        best, mass, mixed = absorb(tl.where(visible, scores, NO_SCORE), tile_values, best, mass, mixed)
    result = ((leader + mate) * HEADS + head) * SPLITS + split
    store_heads(mixes + result * WIDTH, present, mixed * (1 / mass)[:, None], WIDTH)
    tl.store(log_masses + result, best + tl.log2(mass), present)


@triton.jit
def _load_tile(
    keys: tl.tensor,
    values: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    TILE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    place = start + tl.arange(0, TILE)
    return (
        load_heads(keys + place * HEAD_DIM, place < end, HEAD_DIM, WIDTH),
        load_heads(values + place * HEAD_DIM, place < end, HEAD_DIM, WIDTH),
    )


@triton.jit
def chained_merge_attention(
    variant: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    mixes: tl.tensor,
    log_masses: tl.tensor,
    output: tl.tensor,
    VARIED: tl.constexpr,
    HEADS: tl.constexpr,
    CONTEXT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    ROOM: tl.constexpr,
    TEAM: tl.constexpr,
    TILE: tl.constexpr,
    WORKERS: tl.constexpr,
    SPLITS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One head of one row. Padding gives zeros."""
    row = tl.program_id(1)
    head = row * HEADS + tl.program_id(0) + tl.arange(0, 1)
    release_successor(CHAINED)
    every = tl.arange(0, ROOM)
    all_positions, all_slots = (
        tl.load(positions + every, every < ROWS, -1),
        tl.load(slots + every, every < ROWS),
    )
    window = tl.load(variant + 1) if VARIED else CONTEXT
    ranks, all_splits = share_out(all_positions, all_slots, window, TEAM, TILE, WORKERS, SPLITS)
    real = pick(all_positions, row) >= 0
    splits = tl.where(real, pick(all_splits, row - pick(ranks, row) % TEAM), 0)
    await_predecessor(CHAINED)

    split = tl.arange(0, SPLITS)
    scores = tl.load(log_masses + head * SPLITS + split, split < splits, NO_SCORE)
    parts = load_heads(mixes + (head * SPLITS + split) * WIDTH, split < splits, WIDTH, WIDTH)
    weights = tl.exp2(scores - tl.max(scores))
    mixed = tl.sum(weights[:, None] * parts, 0, keep_dims=True) / tl.sum(weights)
    store_heads(output + head * HEAD_DIM, head >= 0, mixed, HEAD_DIM)
