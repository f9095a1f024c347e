"""Where each of the decoder's parameters comes from."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchchat.models.decoder import Decoder
from torchchat.models.rope import layer_ropes, rotation_tables

BLOCK_MATRICES = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
_BLOCK_NORMS = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "out_norm": "attention_output_norm",
    "down_norm": "mlp_output_norm",
}


def checkpoint_names(decoder: Decoder) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each matrix, norm and bias, with the checkpoint tensors that are stacked to make it."""
    yield "embedding", ("model.embed_tokens.weight",)
    for index, block in enumerate(decoder.blocks):
        ours, theirs = f"blocks.{index}", f"model.layers.{index}"
        for name, norm in _BLOCK_NORMS.items():
            if getattr(block, name) is not None:
                yield f"{ours}.{name}", (f"{theirs}.{norm}.weight",)
        for name, parts in BLOCK_MATRICES.items():
            yield f"{ours}.{name}", tuple(f"{theirs}.{part}.weight" for part in parts)
            if getattr(block, f"{name}_bias") is not None:
                yield f"{ours}.{name}_bias", tuple(f"{theirs}.{part}.bias" for part in parts)
    yield "norm", ("model.norm.weight",)
    if decoder.head is not None:
        yield "head", ("lm_head.weight",)


def derived_tensors(decoder: Decoder) -> Iterator[tuple[str, Tensor]]:
    """The parameters that follow from the config alone."""
    config = decoder.config
    yield "rotations", rotation_tables(config, decoder.context_length)
    for index, (block, rope) in enumerate(zip(decoder.blocks, layer_ropes(config)[1], strict=True)):
        if block.variant is not None:
            window = config.sliding_window if index in config.sliding_layers else decoder.context_length
            yield f"blocks.{index}.variant", torch.tensor([rope, window], dtype=torch.int32)
