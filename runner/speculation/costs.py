"""What a step of several rows costs, in steps of one.

The figures are fixed, and not timed while running: kernels for different sizes round differently, so choices
that followed the clock would keep a seed from repeating its text.
"""

import numpy as np

from torchchat.models.description import Description

_ROWS = (1, 2, 4, 8, 16, 32, 128)
# The products, by device and the bits of a weight. See docs/speculation.md; the rest are estimates.
_PRODUCTS: dict[str, dict[int, tuple[float, ...]]] = {
    "cpu": {
        16: (1, 1.15, 1.7, 3, 5.5, 9, 30),
        8: (1, 1.12, 1.55, 2.8, 6, 11, 40),
        4: (1, 1.6, 2.8, 5.2, 10, 18, 60),
    },
    "cuda": {
        16: (1, 1.04, 1.04, 1.05, 1.1, 1.15, 1.6),
        8: (1, 1.06, 1.06, 1.09, 1.35, 1.5, 3),
        4: (1, 1.13, 1.13, 1.2, 1.56, 1.75, 5),
    },
}
_GPU_ATTENTION_PER_ROW = 0.08  # of reading the cache once, which the rows of a slot share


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
        config, growth = self._description.config, 1 + (size - 1) * _GPU_ATTENTION_PER_ROW
        if self._description.device_type == "cpu":  # each query head of each row goes over the cache
            cache_bytes, growth = cache_bytes * config.heads // config.kv_heads, size
        whole = self.weight_bytes * self._products[size] + cache_bytes * growth
        return whole / (self.weight_bytes + cache_bytes)
