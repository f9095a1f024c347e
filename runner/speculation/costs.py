"""What a step of several rows costs, in steps of one.

The figures are fixed, and not timed while running: kernels for different sizes round differently, so choices
that followed the clock would keep a seed from repeating its text.
"""

import numpy as np

from torchchat.models.description import Description

_ROWS = (1, 4, 8, 16, 32, 128)
# The products, by device and the bits of a weight. Measured with benchmarks/speculation.py.
_PRODUCTS: dict[str, dict[int, tuple[float, ...]]] = {
    "cpu": {16: (1, 1.7, 2.9, 5.5, 9, 30), 8: (1, 1.4, 2.4, 6, 11, 40), 4: (1, 2.8, 5.2, 10, 18, 60)},
    "cuda": {
        16: (1, 1.07, 1.07, 1.2, 1.25, 1.6),
        8: (1, 1.08, 1.09, 1.35, 1.5, 3),
        4: (1, 1.16, 1.21, 1.75, 2, 5),
    },
}
_ATTENTION_PER_ROW = {"cpu": 1.0, "cuda": 0.08}  # each further row, beside reading the cache once


class Costs:
    def __init__(self, description: Description) -> None:
        self._description = description
        layers = [group for group in description.stored if group.role == "layer"]
        share = sum(group.stored_bytes for group in layers) / sum(group.unquantized_bytes for group in layers)
        bits = share * (32 if description.dtype == "float32" else 16)
        known = _PRODUCTS[description.device_type]
        table = known[min(known, key=lambda each: abs(each - bits))]
        self._products: list[float] = np.interp(range(_ROWS[-1] + 1), _ROWS, table).tolist()
        self.weight_bytes = description.bytes_read_per_token(0)

    def step(self, size: int, position: int) -> float:
        cache_bytes = self._description.bytes_read_per_token(position) - self.weight_bytes
        attention = 1 + (size - 1) * _ATTENTION_PER_ROW[self._description.device_type]
        whole = self.weight_bytes * self._products[size] + cache_bytes * attention
        return whole / (self.weight_bytes + cache_bytes)
