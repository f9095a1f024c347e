"""Runs an exported .so. It knows the programs by their manifest alone, and no weight's layout."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from torchchat.models.artifact.container import Artifact
from torchchat.models.artifact.manifest import Program
from torchchat.models.artifact.target import device_for
from torchchat.models.machine.devices import require_model_memory
from torchchat.runner.backends.base import Backend
from torchchat.runner.backends.cuda_graph import GraphDrawer
from torchchat.runner.backends.host_memory import keep_freed_memory, use_huge_pages
from torchchat.runner.backends.native import StockProgram, load_program

# A GPU pass costs about as much as this many more tokens would, for reading the weights.
_PASS_COST_IN_TOKENS = 192


class _BoundProgram:
    """A program with the stock one's tensors filled in as its last inputs, for each layer."""

    def __init__(
        self, program: Program, library: bytes, stock: StockProgram, layers: int, device: torch.device
    ):
        self._run = load_program(library, device)
        self._owned = [
            [
                stock.tensors[name]
                for name in (name.format(layer=layer) for name in program.inputs)
                if "." in name
            ]
            for layer in range(layers if program.kind == "block" else 1)
        ]

    def __call__(self, first: Tensor, *others: Tensor) -> Tensor:
        for owned in self._owned:
            first = self._run([first, *others, *owned])[0]
        return first


class _Layers:
    """The embed, block and head programs, put together."""

    def __init__(self, artifact: Artifact, stock: StockProgram, device: torch.device) -> None:
        self._stock = stock  # its tensors live as long as it does
        self._slots = stock.tensors["slots"]
        layers = artifact.manifest.model.config.layers
        self.programs = {
            (program.kind, program.tokens): _BoundProgram(
                program, artifact.files[program.file], stock, layers, device
            )
            for program in artifact.manifest.programs[1:]
        }

    def sizes(self, kind: str) -> tuple[int, ...]:
        return tuple(sorted(size for known, size in self.programs if known == kind and size))

    def hidden(self, tokens: Tensor, positions: Tensor) -> Tensor:
        embedded = self.programs["embed", tokens.shape[1]](tokens)
        size = positions.shape[1]
        return self.programs["block", size](embedded[:size], positions, self._slots)

    def step(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.programs["head", 1](self.hidden(tokens, positions))


class DsoBackend(Backend):
    @torch.inference_mode()
    def __init__(self, artifact: Artifact, device: str | None = None) -> None:
        manifest = artifact.manifest
        super().__init__(manifest.model, device_for(manifest, artifact.path, device))
        require_model_memory(self.device, manifest.model.weight_bytes, manifest.model.cache_bytes)
        self.stock = StockProgram(artifact.file, self.device)
        if self.device.type == "cpu":
            keep_freed_memory()
            use_huge_pages(self.stock.tensors.values())
        self._layers = _Layers(artifact, self.stock, self.device)
        self._block_sizes, self._embed_sizes = self._layers.sizes("block"), self._layers.sizes("embed")
        if sampler := self._layers.programs.get(("sample", 1)):
            self.drawer = GraphDrawer(
                manifest.model,
                self.device,
                self._layers.step,
                lambda logits, state: sampler(logits, *state),
                manifest.chained_kernel_prefix,
            )

    def chunk_size(self, remaining: int) -> int:
        largest = self._block_sizes[-1]
        return largest if remaining >= largest else min(remaining, _cheapest(self._block_sizes, remaining)[1])

    def run_chunk(self, tokens: Sequence[int], start: int, want_logits: bool) -> Tensor | None:
        count = len(tokens)
        if count == 1 and self._block_sizes[0] > 1:  # the stock program is the one-token path
            inputs = [torch.tensor([tokens], dtype=torch.int32), torch.tensor([start], dtype=torch.int32)]
            return self.stock.run(inputs)[0][0]
        block, embed = (
            next(size for size in sizes if size >= count) for sizes in (self._block_sizes, self._embed_sizes)
        )
        padded = torch.zeros(1, embed, dtype=torch.int32)
        padded[0, :count] = torch.tensor(tokens)
        positions = torch.arange(start, start + block, dtype=torch.int32)[None]
        positions[0, count:] = -1
        hidden = self._layers.hidden(
            padded.to(self.device, non_blocking=True), positions.to(self.device, non_blocking=True)
        )
        return self._layers.programs["head", 1](hidden[count - 1 : count].clone()) if want_logits else None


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
