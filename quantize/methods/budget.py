"""Chooses the matrices that spare bytes help most, in few enough combinations to compile."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from torchchat.models.parameters import BLOCK_MATRICES

MOST_COMBINATIONS = 3  # of widened matrices in a layer: each is compiled apart


class Widening(NamedTuple):
    gain: float
    extra_bytes: int


def choose_widenings(offers: Mapping[str, Widening], spare_bytes: int) -> set[str]:
    """Of matrices by name. Tries each ladder of combinations, in which one rung holds the one below."""
    kinds = [
        frozenset(kind)
        for count in range(len(BLOCK_MATRICES) + 1)
        for kind in itertools.combinations(BLOCK_MATRICES, count)
    ]
    choices = (
        _climb(ladder, offers, spare_bytes)
        for ladder in itertools.combinations(kinds, MOST_COMBINATIONS)
        if all(lower < upper for lower, upper in itertools.pairwise(ladder))
    )
    affordable = (names for names in choices if _sum(offers, names).extra_bytes <= spare_bytes)
    return max(affordable, key=lambda names: _sum(offers, names).gain)


def _climb(ladder: tuple[frozenset[str], ...], offers: Mapping[str, Widening], spare_bytes: int) -> set[str]:
    """Puts each layer on the lowest rung, then raises them in the order of gain for each byte."""
    rungs: dict[tuple[str, int], set[str]] = defaultdict(set)  # by layer and height
    for name in offers:
        layer, _, kind = name.rpartition(".")
        for height, kinds in enumerate(ladder):
            if kind in kinds or (height and not layer):  # The head is free to differ.
                rungs[layer, height].add(name)
    chosen = {name for (_, height), names in rungs.items() if height == 0 for name in names}
    spare_bytes -= _sum(offers, chosen).extra_bytes
    while True:
        steps = [(_sum(offers, added), added) for names in rungs.values() if (added := names - chosen)]
        fitting = [(offer, added) for offer, added in steps if offer.extra_bytes <= spare_bytes]
        if not fitting:
            return chosen
        offer, added = max(fitting, key=lambda step: step[0].gain / max(1, step[0].extra_bytes))
        chosen |= added
        spare_bytes -= offer.extra_bytes


def _sum(offers: Mapping[str, Widening], names: set[str]) -> Widening:
    ordered = [offers[name] for name in sorted(names)]
    return Widening(sum(offer.gain for offer in ordered), sum(offer.extra_bytes for offer in ordered))
