"""Attention in Triton. Positions are read on the device, so a pass can be captured in a graph."""

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torchchat.models.attention.cache import LayerCache, Placement
from torchchat.models.attention.cuda.many_tokens import attend_many
from torchchat.models.attention.cuda.step import attend_step
from torchchat.models.attention.rule import AttentionRule, HeadNorms


def attend(
    qkv: Tensor, rule: AttentionRule, placement: Placement, cache: LayerCache, norms: HeadNorms | None = None
) -> Tensor:
    one_token = statically_known_true(placement.positions.shape[1] == 1)
    return (attend_step if one_token else attend_many)(qkv, rule, placement, cache, norms)
