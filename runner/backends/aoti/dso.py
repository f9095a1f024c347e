"""Runs an exported .so or .pt2."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from torchchat.models.artifact.container import Artifact
from torchchat.models.artifact.target import device_for
from torchchat.models.attention.cache import LayerCache, Placement, cache_names
from torchchat.models.machine.devices import require_model_memory
from torchchat.models.sampling.row import Row
from torchchat.runner.backends.aoti.graph_drawing import GraphDrawer
from torchchat.runner.backends.aoti.native import StockProgram
from torchchat.runner.backends.aoti.programs import Programs
from torchchat.runner.backends.base import Backend
from torchchat.runner.backends.host_memory import heap_for_model, return_freed_memory, use_huge_pages

# A GPU pass costs about as much as this many more tokens would, for reading the weights.
_PASS_COST_IN_TOKENS = 192


class _StockInHeap(StockProgram):
    def __del__(self) -> None:
        vars(self).clear()  # frees the weights
        return_freed_memory()


class DsoBackend(Backend):
    warms_every_size = True

    @torch.inference_mode()
    def __init__(self, artifact: Artifact, device: str | None = None) -> None:
        manifest = artifact.manifest
        super().__init__(manifest.model, device_for(artifact, device))
        require_model_memory(self.device, manifest.model.weight_bytes, manifest.model.cache_bytes)
        if self.device.type == "cpu":
            with heap_for_model(manifest.model.weight_bytes + manifest.model.cache_bytes):
                self.stock: StockProgram = _StockInHeap(artifact, self.device)
            use_huge_pages(self.stock.tensors.values())  # a thread with a heap of its own got small ones
        else:
            self.stock = StockProgram(artifact, self.device)
        self._programs = Programs(artifact, self.stock.tensors, self.device)
        self._chained_prefix = manifest.chained_kernel_prefix
        self._block_sizes = tuple(sorted(self._programs.block_sequences))
        self.step_sizes = manifest.step_sizes
        self._first_slots = self.integers([0] * self.step_sizes[-1])
        self._cache_names = cache_names(manifest.model.config.layers)
        owned = [self.stock.tensors[name] for name in self._cache_names]
        self.use_cache(list(map(LayerCache, owned[::2], owned[1::2])))
        self._stock_slot: int | None = 0

    def use_cache(self, cache: list[LayerCache]) -> None:
        super().use_cache(cache)
        # Programs of one sequence were compiled for a cache of one slot.
        self._slot_caches = [
            [LayerCache(keys[slot : slot + 1], values[slot : slot + 1]) for keys, values in cache]
            for slot in range(self.slots)
        ]
        self._stock_slot = None
        if self._programs.has("sample"):
            self.drawer = GraphDrawer(self, self._programs.sample, self._chained_prefix)

    def chunk_size(self, remaining: int) -> int:
        largest = self._block_sizes[-1]
        return largest if remaining >= largest else min(remaining, _cheapest(self._block_sizes, remaining)[1])

    def run_chunk(self, tokens: Sequence[int], start: int, slot: int) -> Tensor:
        count = len(tokens)
        size = next(size for size in self._block_sizes if size >= count)
        sequences = self._programs.block_sequences[size]
        positions = self.integers([*range(start, start + count), *[-1] * (size - count)])
        placement = Placement(positions.view(sequences, -1), self._first_slots[:sequences])
        padded = self.integers([*tokens, *[0] * (size - count)])
        return self._programs.hidden(padded[None], placement, self._slot_caches[slot])[:count]

    def run_head(self, hidden: Tensor) -> Tensor:
        return self._programs.logits(hidden)

    def run_step(self, tokens: Tensor, placement: Placement) -> Tensor:
        return self._programs.logits(self._programs.hidden(tokens.view(1, -1), placement, self.cache))

    def run_rows(self, rows: Sequence[Row]) -> Tensor:
        if len(rows) > 1 or self._block_sizes[0] == 1:
            return super().run_rows(rows)
        # On a CPU, the stock program is the one-token path.
        token, position, slot = rows[0][:3]
        if slot != self._stock_slot:
            tensors = (tensor for layer in self._slot_caches[slot] for tensor in layer)
            self.stock.borrow(dict(zip(self._cache_names, tensors, strict=True)))
            self._stock_slot = slot
        return self.stock.run([self.integers([token])[None], self.integers([position])])[0][0]


@cache
def _cheapest(sizes: tuple[int, ...], count: int) -> tuple[int, int]:
    """The least cost of reading `count` tokens in padded chunks, and the first chunk's size."""
    fitting = min(size for size in sizes if size >= count)
    options = [(fitting + _PASS_COST_IN_TOKENS, fitting)]
    if full := max((size for size in sizes if size < count), default=0):
        rest = count - full
        if rest < full:
            options.append((full + _PASS_COST_IN_TOKENS + _cheapest(sizes, rest)[0], full))
    return min(options)
