"""The decoder as the module that is traced: tokens, positions and the cache in, logits and the cache out."""

from functools import partial

from torch import Tensor, nn

from torchchat.exporter.onnx.attention import FusedAttention, StandardAttention
from torchchat.exporter.onnx.matrices import BlockedMatrix, CodedMatrix, GemmMatrix, Int4Matrix, Int8Matrix
from torchchat.exporter.onnx.operators import rms_norm
from torchchat.models.attention.cache import LayerCache, Placement
from torchchat.models.attention.rule import AttentionRule
from torchchat.models.decoder import Decoder, Kernels
from torchchat.models.matrix import Fusion, Matrix
from torchchat.models.parameters import BLOCK_MATRICES
from torchchat.models.rope import layer_ropes
from torchchat.quantize.formats import IntegerMatrix
from torchchat.quantize.plan import Plan


class Step(nn.Module):
    """Its weights are never touched, so take no memory. `fused` allows ONNX Runtime's own operators."""

    def __init__(self, plan: Plan, fused: bool) -> None:
        super().__init__()
        twin, config = plan.decoder(tuned=False), plan.config
        self.fused = fused
        self.layers = _Layers(fused and FusedAttention.serves(config, plan.device_type, twin.dtype))
        kernels = Kernels(_project, self.layers.attend, add_normed=_add_normed)
        make = partial(_matrix, twin, plan.device_type, fused)
        self.decoder = Decoder(config, plan.context_length, twin.dtype, make, kernels)
        self.cache_shape = twin.empty_cache()[0].keys.shape
        cache = [f"{layer}.{part}" for layer in range(config.layers) for part in ("key", "value")]
        self.inputs = ("tokens", "input_pos", *(f"past.{name}" for name in cache))
        self.outputs = ("logits", *(f"present.{name}" for name in cache))

    def forward(self, tokens: Tensor, input_pos: Tensor, cache: list[Tensor]) -> list[Tensor]:
        self.layers.begin(self.decoder, input_pos)
        layers = list(map(LayerCache, cache[::2], cache[1::2]))
        hidden = self.decoder(tokens, Placement(input_pos[None], input_pos.new_zeros(1)), layers)
        return [self.decoder.logits(hidden)[None], *self.layers.updated]


class _Layers:
    """Operators need a layer's RoPE and window as constants, so this counts the layers as they attend."""

    def __init__(self, fused: bool) -> None:
        self.kind = FusedAttention if fused else StandardAttention

    def begin(self, decoder: Decoder, positions: Tensor) -> None:
        self.config = decoder.config
        self.attention = self.kind(decoder.config, positions, decoder.context_length)
        self.tables = [table.to(decoder.dtype).chunk(2, dim=-1) for table in decoder.rotations]
        self.updated: list[Tensor] = []  # each layer's keys, then its values

    def attend(self, qkv: Tensor, rule: AttentionRule, placement: Placement, cache: LayerCache) -> Tensor:
        config, layer = self.config, len(self.updated) // 2
        window = config.sliding_window if layer in config.sliding_layers else None
        mixed, *updated = self.attention(qkv, rule, cache, self.tables[layer_ropes(config)[1][layer]], window)
        self.updated += updated
        return mixed


def _matrix(twin: Decoder, device_type: str, fused: bool, name: str, rows: int, columns: int) -> Matrix:
    matrix = twin.get_submodule(name)
    if not isinstance(matrix, IntegerMatrix):
        return GemmMatrix(rows, columns, twin.dtype)
    blocked = BlockedMatrix(matrix, twin.dtype)
    only_looked_up = name == "embedding" and twin.head is not None
    if not (only_looked_up or (fused and blocked.multipliable)):
        return (Int8Matrix if blocked.bits == 8 else Int4Matrix)(matrix, twin.dtype)
    # Rounded activations add little to the error of layers in 4 bits, and much to that of 8.
    narrow = sum(isinstance(each, IntegerMatrix) and each.packing.bits == 4 for each in twin.blocks.modules())
    coarse = 2 * narrow > len(BLOCK_MATRICES) * len(twin.blocks)
    blocked.rounds_activations = device_type == "cpu"
    blocked.keeps_remainder = blocked.rounds_activations and not coarse
    return blocked


def _project(x: Tensor, matrix: Matrix, fusion: Fusion) -> Tensor:
    if fusion.norm is not None:
        x = rms_norm(x, fusion.norm, fusion.norm_eps)
    assert isinstance(matrix, GemmMatrix | CodedMatrix)
    return fusion.after(matrix.product(matrix.operand(x)))


def _add_normed(hidden: Tensor, x: Tensor, gain: Tensor, eps: float, scale: float) -> Tensor:
    return hidden + scale * rms_norm(x, gain, eps)
