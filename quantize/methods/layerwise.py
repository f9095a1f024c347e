"""Runs the unquantized model over a batch of tokens, holding one block's weights at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from torchchat.models.attention import reference
from torchchat.models.attention.cache import LayerCache, Placement
from torchchat.models.decoder import Decoder, Kernels
from torchchat.models.matrix import Fusion, Matrix, rms_norm
from torchchat.models.parameters import checkpoint_names, derived_tensors
from torchchat.models.sources.source import ModelSource
from torchchat.quantize.formats import FloatMatrix

NamedProject = Callable[[str, Tensor, Matrix, Fusion], Tensor]  # a `Project` that is told the matrix's name


class Layerwise:
    """Computes in float32, on samples of `length` tokens that lie one after another: `[tokens, width]`."""

    def __init__(self, source: ModelSource, device: torch.device, length: int, project: NamedProject) -> None:
        self.source, self.device, self.length = source, device, length
        self.head_name = "embedding" if source.config.tied_head else "head"
        names: dict[Matrix, str] = {}

        def make(name: str, rows: int, columns: int) -> Matrix:
            names[matrix := FloatMatrix(rows, columns, torch.float32)] = name
            return matrix

        kernels = Kernels(
            lambda x, matrix, fusion: project(names[matrix], x, matrix, fusion), reference.attend
        )
        with torch.device("meta"):
            self.decoder = Decoder(source.config, length, torch.float32, make, kernels)
        self._matrices = set(names.values())
        self._slot_shape = self.decoder.empty_cache()[0].keys.shape[1:]
        self._assign({name: tensor.to(device) for name, tensor in derived_tensors(self.decoder)})

    @contextmanager
    def holding(self, *modules: str) -> Iterator[None]:
        """Matrices stay in the checkpoint's dtype, and are widened for each product."""
        tensors: dict[str, Tensor] = {}
        for name, parts in checkpoint_names(self.decoder):
            if name in modules or name.rpartition(".")[0] in modules:
                loaded = [self.source.weights.load(part, self.device) for part in parts]
                stacked = loaded[0] if len(loaded) == 1 else torch.cat(loaded)
                tensors |= {f"{name}.values": stacked} if name in self._matrices else {name: stacked.float()}
        self._assign(tensors)
        yield
        self._assign({name: tensor.to("meta") for name, tensor in tensors.items()})

    def embed(self, tokens: Tensor) -> Tensor:
        with self.holding("embedding"):
            return self.decoder.embed(tokens.to(self.device))

    def block(self, layer: int, hidden: Tensor) -> Tensor:
        """Call it while holding `blocks.{layer}`."""
        samples = len(hidden) // self.length
        positions = torch.arange(self.length, dtype=torch.int32, device=self.device).expand(samples, -1)
        placement = Placement(positions, torch.arange(samples, dtype=torch.int32, device=self.device))
        cache = LayerCache(*(hidden.new_zeros(samples, *self._slot_shape) for _ in LayerCache._fields))
        output: Tensor = self.decoder.blocks[layer](hidden, self.decoder.rotations, placement, cache)
        return output

    def advance(self, layer: int, hidden: Tensor) -> Tensor:
        with self.holding(f"blocks.{layer}"):
            return self.block(layer, hidden)

    def head_input(self, hidden: Tensor) -> Tensor:
        with self.holding("norm"):
            return rms_norm(hidden, self.decoder.norm, self.source.config.norm_eps)

    def _assign(self, tensors: dict[str, Tensor]) -> None:
        self.decoder.load_state_dict(tensors, strict=False, assign=True)
