"""Runs a checkpoint in plain PyTorch: the twin that artifacts are checked against."""

from collections.abc import Sequence

from torch import Tensor

from torchchat.models.attention.cache import Placement
from torchchat.models.batch_sizes import DEFAULT_BATCH_SIZE, LARGEST_BATCH_SIZE
from torchchat.models.machine.devices import find_device, require_model_memory
from torchchat.models.sources.source import ModelSource
from torchchat.quantize.plan import describe, plan_source
from torchchat.quantize.recipe import Recipe
from torchchat.quantize.weights import stored_tensors
from torchchat.runner.backends.base import Backend

_CHUNK = 512


class EagerBackend(Backend):
    """`recipe` has been through `resolve_settings`."""

    step_sizes = tuple(range(1, max(LARGEST_BATCH_SIZE.values()) + 1))

    def __init__(self, source: ModelSource, recipe: Recipe, context_length: int | None = None) -> None:
        device = find_device(recipe.device or "fast")
        self.plan = plan_source(source, recipe, device, context_length)
        super().__init__(describe(self.plan, source, recipe), device)
        require_model_memory(device, self.description.weight_bytes, self.description.cache_bytes)
        self.decoder = self.plan.decoder(tuned=False)
        tensors = {name: tensor.to(device) for name, tensor in stored_tensors(self.decoder, source, device)}
        self.decoder.load_state_dict(tensors, assign=True)
        self.cache = self.decoder.empty_cache()

    @property
    def usual_batch_size(self) -> int:
        return DEFAULT_BATCH_SIZE[self.device.type]

    def chunk_size(self, remaining: int) -> int:
        return min(remaining, _CHUNK)

    def run_chunk(self, tokens: Sequence[int], start: int, slot: int) -> Tensor:
        positions = self.integers(range(start, start + len(tokens)))
        return self.forward(self.integers(tokens)[None], Placement(positions[None], self.integers([slot])))

    def run_head(self, hidden: Tensor) -> Tensor:
        return self.decoder.logits(hidden)

    def run_step(self, tokens: Tensor, placement: Placement) -> Tensor:
        return self.run_head(self.forward(tokens, placement))

    def forward(self, tokens: Tensor, placement: Placement) -> Tensor:
        hidden: Tensor = self.decoder(tokens, placement, self.cache)
        return hidden
