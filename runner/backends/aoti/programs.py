"""An artifact's programs, put together. They are known by their manifest alone, and no weight's layout is."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from torchchat.models.artifact.container import Artifact
from torchchat.models.artifact.manifest import Program, ProgramKind
from torchchat.models.attention.cache import LayerCache, Placement
from torchchat.models.sampling.state import SamplerState
from torchchat.runner.backends.aoti.native import Run, load_program


class Programs:
    """Each is loaded when it is first called."""

    def __init__(self, artifact: Artifact, weights: Mapping[str, Tensor], device: torch.device) -> None:
        self._files, self._weights, self._device = artifact.files, weights, device
        self._listed = artifact.manifest.programs[1:]
        self._layers = range(artifact.manifest.model.config.layers)
        self._load = cache(self._load_program)
        self._block = cache(self._bind_block)
        self._fitting = cache(self._bind_fitting)
        self._head_sizes = [each.rows for each in self._listed if each.kind == "head" and each.rows]
        # By the rows that a block takes: how many sequences they are.
        self.block_sequences = {
            program.rows: program.sequences
            for program in self._listed
            if program.kind == "block" and program.rows
        }

    def has(self, kind: ProgramKind) -> bool:
        return any(program.kind == kind for program in self._listed)

    def hidden(self, tokens: Tensor, placement: Placement, caches: Sequence[LayerCache]) -> Tensor:
        """int32 `[1, rows]` to `[rows, width]`, for a placement that has a block's shape."""
        hidden = self._rowwise("embed", tokens, axis=1)
        for block, layer_cache in zip(self._block(len(hidden)), caches, strict=True):
            hidden = block(hidden, *placement, *layer_cache)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        count = len(hidden)
        smaller = [size for size in self._head_sizes if size < count]
        # Several passes of a small size cost less than one that is mostly padding.
        if smaller and not any(count <= size <= 4 * count for size in self._head_sizes):
            return torch.cat([self.logits(part) for part in hidden.split(max(smaller))])
        return self._rowwise("head", hidden, axis=0)

    def sample(self, logits: Tensor, state: SamplerState) -> None:
        self._fitting("sample", len(logits))[1](logits, *state)

    def _rowwise(self, kind: ProgramKind, x: Tensor, axis: int) -> Tensor:
        count = x.shape[axis]
        size, run = self._fitting(kind, count)
        if size > count:
            return run(F.pad(x, (0, 0) * (1 - axis) + (0, size - count)))[:count]
        return run(x.clone() if x.data_ptr() % 64 else x)  # compiled code takes its inputs to be aligned

    def _bind_fitting(self, kind: ProgramKind, count: int) -> tuple[int, Callable[..., Tensor]]:
        """The smallest program of that kind that takes `count` rows, with its size."""
        fits = [each for each in self._listed if each.kind == kind and (each.rows or count) >= count]
        program = min(fits, key=lambda each: each.rows or count)
        return program.rows or count, self._bind(program, 0)

    def _bind_block(self, rows: int) -> list[Callable[..., Tensor]]:
        programs = [each for each in self._listed if (each.kind, each.rows) == ("block", rows)]
        by_layer = {layer: each for each in programs for layer in each.layers or self._layers}
        return [self._bind(by_layer[layer], layer) for layer in self._layers]

    def _bind(self, program: Program, layer: int) -> Callable[..., Tensor]:
        """The program with its weights, which are its last inputs, filled in."""
        names = (name.format(layer=layer) for name in program.inputs if name.startswith("decoder."))
        return partial(_call, self._load(program), [self._weights[name] for name in names])

    def _load_program(self, program: Program) -> Run:
        return load_program(self._files[program.file], self._device)


def _call(run: Run, weights: list[Tensor], *inputs: Tensor) -> Tensor:
    return run([*inputs, *weights])[0]
