"""Sampling on the GPU, for any settings, with nothing read on the host. host.py is its twin.

The k-th largest of the maxima of blocks of logits bounds the k-th largest logit from below, so only a few
more than k candidates reach the one program that applies the filters exactly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchchat.models.compiling.launching import await_predecessor, can_chain, launchable, release_successor
from torchchat.models.sampling import settings
from torchchat.models.sampling.state import SamplerState

_BLOCKS = 512
_BLOCKS_PER_PROGRAM = 4
_LONG_TILE = tl.constexpr(4096)  # for settings that leave many candidates
_NOT_FINITE = tl.constexpr(settings.NOT_FINITE)
_MASS_OF_THE_BEST = tl.constexpr(1 << 40)  # whole numbers add up alike in any order


def draw(logits: Tensor, state: SamplerState) -> Tensor:
    """Draw from float32 `[sequences, vocab_size]` into `state`. Returns the counts of candidates."""
    sequences, vocab_size = logits.shape
    block = triton.next_power_of_2(triton.cdiv(vocab_size, _BLOCKS))
    scores, candidate_scores, candidate_noise = (torch.empty_like(logits) for _ in range(3))
    candidate_ids = torch.empty_like(logits, dtype=torch.int32)
    summary = (logits.new_empty(sequences, _BLOCKS), logits.new_empty(sequences, _BLOCKS))
    counts = logits.new_empty(sequences, dtype=torch.int32)
    candidates = (counts, candidate_ids, candidate_scores, candidate_noise)
    shared = {"VOCAB": vocab_size, "CHAINED": can_chain(logits), "BLOCKS": _BLOCKS}
    blocks = shared | {"BLOCK": block, "SHARE": _BLOCKS_PER_PROGRAM, "num_warps": 8}
    grid = (_BLOCKS // _BLOCKS_PER_PROGRAM, sequences, 1)
    launchable(chained_score_tokens)[grid](
        logits, state.real_settings, state.positions, state.seen, scores, *summary, counts, **blocks
    )
    launchable(chained_collect_candidates)[grid](
        scores, *summary, state.real_settings, state.integer_settings, state.positions, *candidates, **blocks
    )
    launchable(chained_choose_token)[1, sequences, 1](
        *state, *summary, *candidates, **shared, CONTEXT=state.drawn.shape[1], num_warps=8
    )
    return counts


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an integer that sorts like the float, in either direction."""
    return bits ^ (bits >> 31) & 0x7FFFFFFF


@triton.jit
def _key(scores: tl.tensor) -> tl.tensor:
    return _ordered(scores.to(tl.int32, bitcast=True))


@triton.jit
def _score(keys: tl.tensor) -> tl.tensor:
    return _ordered(keys.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _load(scores: tl.tensor, start: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    index = start + tl.arange(0, TILE)
    return tl.load(scores + index, index < count, float("-inf"))


@triton.jit
def _tally_tile(
    tile: tl.tensor, floor: tl.tensor, best: tl.tensor, BY_MASS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    reaches = tile >= floor
    number = tl.sum(reaches.to(tl.int32))
    return number, tl.sum(
        tl.where(reaches, tl.exp(tile - best) * _MASS_OF_THE_BEST, 0.0).to(tl.int64)
    ) if BY_MASS else number.to(tl.int64)


@triton.jit
def _tally(
    first: tl.tensor,
    scores: tl.tensor,
    count: tl.tensor,
    floor: tl.tensor,
    best: tl.tensor,
    BY_MASS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """How many scores reach `floor`, and their mass or number. `first` holds the first of them."""
    number, total = _tally_tile(first, floor, best, BY_MASS)
    for start in range(first.shape[0], count, _LONG_TILE):
        more_number, more_total = _tally_tile(_load(scores, start, count, _LONG_TILE), floor, best, BY_MASS)
        number, total = number + more_number, total + more_total
    return number, total


@triton.jit
def _threshold(
    first: tl.tensor,
    scores: tl.tensor,
    count: tl.tensor,
    target: tl.tensor,
    best: tl.tensor,
    BY_MASS: tl.constexpr,
) -> tl.tensor:
    """A floor that keeps the fewest best scores that reach `target`, in number or in mass, and their ties."""
    lowest = tl.min(tl.where(tl.arange(0, first.shape[0]) < count, first, best))
    low = _key(tl.where(count > first.shape[0], float("-inf"), lowest)).to(tl.int64)
    high = _key(best).to(tl.int64) + 1
    at_low, at_high = tl.cast(count, tl.int32), 0
    while tl.minimum(high - low, at_low - at_high) > 1:
        # Halving by value, where that moves, takes fewer rounds than halving the bit patterns.
        middle = _key((_score(low) + _score(high)) / 2).to(tl.int64)
        middle = tl.where((low < middle) & (middle < high), middle, (low + high) >> 1)
        number, total = _tally(first, scores, count, _score(middle), best, BY_MASS)
        if total >= target:
            low, at_low = middle, number
        else:
            high, at_high = middle, number
    return _score(low)


@triton.jit
def _best_and_mass(
    maxima: tl.tensor, masses: tl.tensor, BLOCKS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each block's best score, the best of all, and the mass of all tokens over that of the best."""
    block = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    bests = tl.load(maxima + block)
    best = tl.max(bests)
    return bests, best, tl.sum(tl.load(masses + block) * tl.exp(bests - best))


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def _winner(
    scores: tl.tensor,
    noise: tl.tensor,
    ids: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    floor: tl.tensor,
    noisy: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The best noisy score, above the complement of its id so that the lowest id wins a tie."""
    index = start + tl.arange(0, TILE)
    tile = _load(scores, start, count, TILE)
    tile = tl.where(tile < floor, float("-inf"), tile + tl.load(noise + index, index < count, 0.0) * noisy)
    return tl.max(
        (_key(tile).to(tl.int64) << 32) + (0xFFFFFFFF - tl.load(ids + index, index < count, 0).to(tl.int64))
    )


@triton.jit
def chained_score_tokens(
    logits: tl.tensor,
    real_settings: tl.tensor,
    positions: tl.tensor,
    seen: tl.tensor,
    scores: tl.tensor,
    maxima: tl.tensor,
    masses: tl.tensor,
    counts: tl.tensor,
    VOCAB: tl.constexpr,
    CHAINED: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    SHARE: tl.constexpr,
) -> None:
    """Apply the penalty and the temperature. NaN becomes infinity, which wins and is reported."""
    sequence = tl.program_id(1)
    block = tl.program_id(0) * SHARE + tl.arange(0, SHARE)
    ids = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    release_successor(CHAINED)
    if tl.load(positions + sequence) < 0:
        return
    temperature, penalty = tl.load(real_settings + sequence * 4), tl.load(real_settings + sequence * 4 + 3)
    repeated = tl.load(seen + sequence * VOCAB + ids, ids < VOCAB, 0) != 0
    await_predecessor(CHAINED)
    tile = tl.load(logits + sequence * VOCAB + ids, ids < VOCAB, float("-inf"))
    tile = tl.where(repeated, tl.where(tile > 0, tl.div_rn(tile, penalty), tile * penalty), tile)
    tile = tl.div_rn(tile, tl.where(temperature > 0, temperature, 1.0))
    tile = tl.where(tile == tile, tile, float("inf"))
    tl.store(scores + sequence * VOCAB + ids, tile, ids < VOCAB)
    best = tl.max(tile, 1)
    tl.store(maxima + sequence * BLOCKS + block, best)
    tl.store(
        masses + sequence * BLOCKS + block,
        tl.sum(tl.where(tile > float("-inf"), tl.exp(tile - best[:, None]), 0.0), 1),
    )
    tl.store(counts + sequence, 0)


@triton.jit
def chained_collect_candidates(
    scores: tl.tensor,
    maxima: tl.tensor,
    masses: tl.tensor,
    real_settings: tl.tensor,
    integer_settings: tl.tensor,
    positions: tl.tensor,
    counts: tl.tensor,
    candidate_ids: tl.tensor,
    candidate_scores: tl.tensor,
    candidate_noise: tl.tensor,
    VOCAB: tl.constexpr,
    CHAINED: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    SHARE: tl.constexpr,
) -> None:
    sequence = tl.program_id(1)
    ids = tl.program_id(0) * (SHARE * BLOCK) + tl.arange(0, SHARE * BLOCK)
    release_successor(CHAINED)
    top_k, position = tl.load(integer_settings + sequence * 3), tl.load(positions + sequence)
    if position < 0:
        return
    top_p, log_min_p = tl.load(real_settings + sequence * 4 + 1), tl.load(real_settings + sequence * 4 + 2)
    first_salt = _scramble(
        (tl.load(integer_settings + sequence * 3 + 1) + position).to(tl.uint32, bitcast=True)
    )
    second_salt = _scramble(
        (tl.load(integer_settings + sequence * 3 + 2) + position).to(tl.uint32, bitcast=True)
    )
    bits = _scramble(_scramble(ids.to(tl.uint32) ^ first_salt) + second_salt)
    noise = -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))
    await_predecessor(CHAINED)

    tile = tl.load(scores + sequence * VOCAB + ids, ids < VOCAB)
    bests, best, mass = _best_and_mass(maxima, masses, BLOCKS)
    floor = float("-inf")
    if top_k >= VOCAB:
        # Tokens rarer than (1 - top_p) / VOCAB cannot add up to what top-p leaves out.
        floor = best + tl.minimum(tl.maximum(tl.log(mass * (1 - top_p) / VOCAB), log_min_p), 0.0)
    elif top_k <= BLOCKS:
        floor = _threshold(bests, maxima, BLOCKS, top_k, best, False)
    kept = (tile >= floor) & (tile > float("-inf")) & (ids < VOCAB)
    if top_k >= VOCAB and top_p >= 1:  # the floor is exact, so only this program's winner can win
        noisy = tl.where(kept, tile + noise, float("-inf"))
        kept &= noisy == tl.max(noisy)
    first = tl.atomic_add(counts + sequence, tl.sum(kept.to(tl.int32)), sem="relaxed")
    index = sequence * VOCAB + first + tl.cumsum(kept.to(tl.int32)) - 1
    kept &= index < (sequence + 1) * VOCAB  # the compiler's trial runs do not start from a count of 0
    tl.store(candidate_ids + index, ids, kept)
    tl.store(candidate_scores + index, tile, kept)
    tl.store(candidate_noise + index, noise, kept)


@triton.jit
def chained_choose_token(
    real_settings: tl.tensor,
    integer_settings: tl.tensor,
    seen: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    drawn: tl.tensor,
    maxima: tl.tensor,
    masses: tl.tensor,
    counts: tl.tensor,
    candidate_ids: tl.tensor,
    candidate_scores: tl.tensor,
    candidate_noise: tl.tensor,
    VOCAB: tl.constexpr,
    CHAINED: tl.constexpr,
    BLOCKS: tl.constexpr,
    CONTEXT: tl.constexpr,
) -> None:
    sequence = tl.program_id(1)
    temperature, top_p = tl.load(real_settings + sequence * 4), tl.load(real_settings + sequence * 4 + 1)
    log_min_p = tl.load(real_settings + sequence * 4 + 2)
    top_k, position = tl.load(integer_settings + sequence * 3), tl.load(positions + sequence)
    if position < 0:
        return
    scores = candidate_scores + sequence * VOCAB
    await_predecessor(CHAINED)
    count = tl.minimum(tl.load(counts + sequence), VOCAB)
    first = _load(scores, 0, count, BLOCKS)
    _, best, whole_mass = _best_and_mass(maxima, masses, BLOCKS)

    floor = float("-inf")
    if top_k < count:
        floor = _threshold(first, scores, count, top_k, best, False)
    if top_p < 1:
        mass = (whole_mass * _MASS_OF_THE_BEST).to(tl.int64)
        if top_k < VOCAB:
            mass = _tally(first, scores, count, floor, best, True)[1]
        target = tl.maximum((mass.to(tl.float64) * top_p).to(tl.int64), 1)
        floor = tl.maximum(floor, _threshold(first, scores, count, target, best, True))
    floor = tl.maximum(floor, best + log_min_p)

    noise, ids = candidate_noise + sequence * VOCAB, candidate_ids + sequence * VOCAB
    noisy = tl.where(temperature > 0, 1.0, 0.0)
    winner = _winner(scores, noise, ids, 0, count, floor, noisy, BLOCKS)
    for start in range(BLOCKS, count, _LONG_TILE):
        winner = tl.maximum(winner, _winner(scores, noise, ids, start, count, floor, noisy, _LONG_TILE))
    token = tl.minimum(tl.maximum(~winner.to(tl.int32), 0), VOCAB - 1)
    finite = tl.abs(best) < float("inf")
    tl.store(drawn + sequence * CONTEXT + position, tl.where(finite, token, _NOT_FINITE))
    tl.store(tokens + sequence, token)
    tl.store(positions + sequence, position + 1)
    tl.store(seen + sequence * VOCAB + token, 1)
