"""Runs a checkpoint through torch.compile, with the kernels that an export would hold."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchchat.exporter.aoti.cpu_loops import any_length, cpu_backend
from torchchat.models.attention.cache import LayerCache, Placement
from torchchat.models.batch_sizes import step_sizes
from torchchat.models.decoder import Block, Decoder
from torchchat.models.machine.devices import require_tuned_kernels
from torchchat.models.machine.resources import require_compiler
from torchchat.models.sources.source import ModelSource
from torchchat.quantize.recipe import Recipe
from torchchat.runner.backends.aoti.graph_drawing import GraphDrawer
from torchchat.runner.backends.eager import EagerBackend

# Each model that a process compiles adds variants of the same three functions.
_VARIANTS = 256


class CompiledBackend(EagerBackend):
    """One block is compiled and serves every layer. Prompts stay eager unless `compile_prefill`."""

    warms_every_size = True

    def __init__(
        self,
        source: ModelSource,
        recipe: Recipe,
        context_length: int | None = None,
        compile_prefill: bool = False,
    ) -> None:
        require_compiler("--compile")
        super().__init__(source, recipe, context_length)
        require_tuned_kernels(self.device)
        self._compile_prefill = compile_prefill
        self.step_sizes = step_sizes(self.device.type)
        self._tuned = self.plan.decoder(tuned=True)
        self._tuned.load_state_dict(self.decoder.state_dict(), assign=True)
        torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, _VARIANTS)
        backend = cpu_backend if self.device.type == "cpu" else "inductor"
        compiled: Any = partial(torch.compile, backend=backend, fullgraph=True, dynamic=False)
        self._embed, self._block, self._logits = map(compiled, (Decoder.embed, Block.forward, Decoder.logits))
        self.use_cache(self.cache)

    @torch.inference_mode()
    def use_cache(self, cache: list[LayerCache]) -> None:
        super().use_cache(cache)
        if self.device.type == "cuda":
            from torchchat.models.sampling.cuda import draw

            self.drawer = GraphDrawer(self, draw, None)

    def run_step(self, tokens: Tensor, placement: Placement) -> Tensor:
        logits: Tensor = self._logits(self._tuned, self._tuned_forward(tokens, placement))
        return logits

    def run_head(self, hidden: Tensor) -> Tensor:
        if not self._compile_prefill:
            return super().run_head(hidden)
        hidden = hidden.clone()
        any_length(hidden, 0)
        logits: Tensor = self._logits(self._tuned, hidden)
        return logits

    def forward(self, tokens: Tensor, placement: Placement) -> Tensor:
        return (self._tuned_forward if self._compile_prefill else super().forward)(tokens, placement)

    def _tuned_forward(self, tokens: Tensor, placement: Placement) -> Tensor:
        any_length(tokens, 1)
        any_length(placement.positions, 1)
        hidden: Tensor = self._embed(self._tuned, tokens)
        for block, cache in zip(self._tuned.blocks, self.cache, strict=True):
            if tokens.shape[1] > 1:
                any_length(hidden, 0)
            hidden = self._block(block, hidden, self._tuned.rotations, placement, cache)
        return hidden
