"""Traces the decoder as a method that owns its cache, with a stand-in for each product."""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from torchchat.exporter.pte.attention import PassAttention
from torchchat.models.attention.cache import LayerCache, Placement
from torchchat.models.decoder import Decoder
from torchchat.models.matrix import Fusion, Matrix

STAND_IN = "torchchat_pte::product"
_ARGUMENTS = "Tensor x, Tensor? residual, int index, int rows"
_library = torch.library.Library("torchchat_pte", "DEF")
_library.define(f"product({_ARGUMENTS}) -> Tensor")
_library.define(f"product.out({_ARGUMENTS}, *, Tensor(a!) out) -> Tensor(a!)")
_library.impl("product", lambda x, residual, index, rows: x.new_empty(x.shape[0], rows), "Meta")


class Tracer:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.products: dict[Matrix, Fusion] = {}  # in the order of the stand-ins' indices
        self.variants: dict[Tensor, list[int]] = {
            each: each.tolist() for name, each in decoder.named_parameters() if name.endswith(".variant")
        }

    def trace(self, tokens: int | None) -> ExportedProgram:
        """With None, a method for any number of tokens that gives the last one's logits."""
        example = torch.zeros(1, tokens or 2, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)
        shapes = None if tokens else ({1: Dim("tokens", min=1, max=self.decoder.context_length)}, None)
        with torch.no_grad():
            return torch.export.export(_Method(self, tokens is None), example, dynamic_shapes=shapes)

    def project(self, x: Tensor, matrix: Matrix, fusion: Fusion) -> Tensor:
        self.products[matrix] = fusion
        index, rows = list(self.products).index(matrix), matrix.rows // 2 if fusion.gated else matrix.rows
        result: Tensor = torch.ops.torchchat_pte.product(x, fusion.residual, index, rows)
        return result


class _Method(nn.Module):
    """The decoder is no submodule: its tensors stay real, and only those that operators read are stored."""

    def __init__(self, tracer: Tracer, last_only: bool) -> None:
        super().__init__()
        self.tracer = tracer
        self.last_only = last_only
        config = tracer.decoder.config
        shape = (1, tracer.decoder.context_length, config.kv_heads, config.head_dim)
        self.cache = nn.ModuleList(nn.Module() for _ in range(config.layers))
        for layer in self.cache:
            for part in LayerCache._fields:
                layer.register_buffer(part, torch.empty(shape))

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        tracer, decoder = self.tracer, self.tracer.decoder
        start = cast(int, input_pos.item())  # int() would fix it at the example's value
        torch._check(start >= 0)
        positions = torch.arange(tokens.shape[1]) + input_pos
        attend = PassAttention(positions, start, tracer.variants)
        kernels = replace(decoder.kernels, project=tracer.project, attend=attend)
        for module in decoder, *decoder.blocks:
            module.kernels = kernels
        cache = [LayerCache(*layer.buffers()) for layer in self.cache]
        hidden = decoder.forward(tokens, Placement(positions[None], input_pos.new_zeros(1)), cache)
        return decoder.logits(hidden[-1:] if self.last_only else hidden)[None]
