"""Sampling on the CPU, and the plain twin of the GPU's sampler. NumPy costs less for each call than torch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchchat.models.sampling.settings import NOT_FINITE, Sampling

_NOISE_RANGE = 19.5  # from -2.82 to 16.64, since the uniform draw has 23 bits


def draw(
    logits: NDArray[np.float32],
    seen: NDArray[np.bool_] | None,
    sampling: Sampling,
    key: tuple[int, int],
    position: int,
) -> int:
    """The token that follows `position`. `seen` marks the ids that the repetition penalty applies to."""
    if not np.isfinite(logits.max()):
        return NOT_FINITE
    if seen is not None and (penalty := sampling.repetition_penalty) != 1:
        repeated = logits[seen]
        logits = logits.copy()
        logits[seen] = np.where(repeated > 0, repeated / penalty, repeated * penalty)
    if sampling.greedy:
        return int(logits.argmax())
    ids, scores = kept_tokens(logits, sampling)
    return int(ids[(scores + gumbel_noise(ids, key, position)).argmax()])


def kept_tokens(logits: NDArray[np.float32], sampling: Sampling) -> tuple[NDArray[Any], NDArray[Any]]:
    """The ids that pass the filters, and their logits over the temperature. Ties pass together."""
    cut = len(logits) - sampling.top_k
    if 0 < cut < len(logits):
        floor = np.partition(logits, cut)[cut]
    else:  # Most tokens are too unlikely for any noise to lift them to the top.
        floor = logits.max() - _NOISE_RANGE * sampling.temperature if sampling.top_p == 1 else -np.inf
    ids = np.flatnonzero(logits >= floor)
    scores = logits[ids] / np.float32(sampling.temperature)
    if sampling.top_p == 1 and sampling.min_p == 0:
        return ids, scores
    best = scores.max()
    floor = best + sampling.log_min_p
    if sampling.top_p < 1:
        descending = np.sort(scores)[::-1]
        mass = np.exp(descending - best).cumsum(dtype=np.float64)
        floor = max(floor, descending[np.searchsorted(mass, sampling.top_p * mass[-1])])
    kept = scores >= floor
    return ids[kept], scores[kept]


def gumbel_noise(ids: NDArray[Any], key: tuple[int, int], position: int) -> NDArray[Any]:
    """The largest of score + noise is a draw from the scores' softmax."""
    salts = _scramble(np.array(key, dtype=np.uint32) + np.uint32(position))
    bits = _scramble(_scramble(ids.astype(np.uint32) ^ salts[0]) + salts[1])
    uniform = ((bits >> 9).astype(np.float32) + 0.5) * 2.0**-23
    noise: NDArray[Any] = -np.log(-np.log(uniform))
    return noise


def _scramble(x: NDArray[Any]) -> NDArray[Any]:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return np.asarray(x ^ x >> 16)
