"""Runs a checkpoint in plain PyTorch: the twin that artifacts are checked against."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchchat.models.attention.cache import Placement
from torchchat.models.machine.devices import find_device, require_model_memory
from torchchat.models.sources.source import ModelSource
from torchchat.quantize.plan import describe, plan_source
from torchchat.quantize.recipe import Recipe
from torchchat.quantize.weights import stored_tensors
from torchchat.runner.backends.base import Backend

_CHUNK = 512


class EagerBackend(Backend):
    """`recipe` has been through `resolve_settings`."""

    def __init__(self, source: ModelSource, recipe: Recipe, context_length: int | None = None) -> None:
        device = find_device(recipe.device or "fast")
        self.plan = plan_source(source, recipe, device, context_length)
        super().__init__(describe(self.plan, source, recipe), device)
        require_model_memory(device, self.description.weight_bytes, self.description.cache_bytes)
        self.decoder = self.plan.decoder(tuned=False)
        tensors = {name: tensor.to(device) for name, tensor in stored_tensors(self.decoder, source, device)}
        self.decoder.load_state_dict(tensors, assign=True)
        self.cache = self.decoder.empty_cache()
        self.slots = torch.zeros(1, dtype=torch.int32, device=device)

    def chunk_size(self, remaining: int) -> int:
        return min(remaining, _CHUNK)

    def run_chunk(self, tokens: Sequence[int], start: int, want_logits: bool) -> Tensor | None:
        ids = torch.tensor([tokens], dtype=torch.int32, device=self.device)
        positions = torch.arange(start, start + len(tokens), dtype=torch.int32, device=self.device)[None]
        return self.forward(ids, positions, want_logits)

    def forward(self, tokens: Tensor, positions: Tensor, want_logits: bool = True) -> Tensor | None:
        hidden = self.decoder(tokens, Placement(positions, self.slots), self.cache)
        return self.decoder.logits(hidden[-1:]) if want_logits else None
