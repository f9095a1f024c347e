"""Meta's names and order of rows, which torchchat and llama2.c share."""

import re
from dataclasses import replace

import torch
from torch import Tensor

from torchchat.models.config import ModelConfig
from torchchat.models.errors import TorchchatError
from torchchat.models.sources.formats.stored import Rows, Stored

EMBEDDING = "tok_embeddings.weight"

_MODULES = {
    "tok_embeddings": "model.embed_tokens",
    "norm": "model.norm",
    "output": "lm_head",
}
_LAYER_MODULES = {
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.w2": "mlp.down_proj",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_DERIVED = ("rope.freqs", "freqs_cis", "freqs_cos", "freqs_sin", "causal_mask", "attention.mask")


def has_meta_layout(tensors: dict[str, Stored]) -> bool:
    return EMBEDDING in tensors or f"model.{EMBEDDING}" in tensors


def join_shards(shards: list[dict[str, Stored]]) -> dict[str, Stored]:
    """Each shard has a slice of every matrix, and a copy of every vector."""
    shards = [
        {name.removeprefix("model."): t for name, t in shard.items() if not name.endswith(_DERIVED)}
        for shard in shards
    ]
    first, *others = shards
    for shard in others:
        if {name: t.shape for name, t in shard.items()} != {name: t.shape for name, t in first.items()}:
            raise TorchchatError(
                f"The shards in {first[EMBEDDING].file.parent} differ in their tensors. Download them again."
            )
    width = first["norm.weight"].shape if "norm.weight" in first else None
    joined = dict(first)
    for name, tensor in first.items():
        if others and len(tensor.shape) == 2:
            # Llama 2 cuts the embedding's columns, and Llama 3 its rows.
            by_columns = name.endswith(("wo.weight", "w2.weight")) or tensor.shape[1:] != width
            joined[name] = (_side_by_side if by_columns else _stacked)([shard[name] for shard in shards])
    return joined


def _side_by_side(parts: list[Stored]) -> Stored:
    rows, columns = parts[0].shape
    return replace(
        parts[0],
        shape=(rows, columns * len(parts)),
        read=lambda wanted: torch.cat([part.read(wanted) for part in parts], dim=1),
    )


def _stacked(parts: list[Stored]) -> Stored:
    rows, columns = parts[0].shape

    def read(wanted: Rows) -> Tensor:
        index = torch.arange(rows * len(parts))[wanted]
        owners, order = (index // rows).sort(stable=True)
        pieces = [parts[i].read(index[order][owners == i] % rows) for i in owners.unique().tolist()]
        return torch.cat(pieces)[order.argsort()]

    return replace(parts[0], shape=(rows * len(parts), columns), read=read)


def to_hub_layout(tensors: dict[str, Stored], config: ModelConfig) -> dict[str, Stored]:
    """A name that is not Meta's is left as it is, for the check to report."""
    converted = {}
    for name, tensor in _split_qkv(tensors, config).items():
        module, _, leaf = name.rpartition(".")
        layer = re.fullmatch(r"(layers\.\d+)\.(.+)", module)
        if layer and layer[2] in _LAYER_MODULES:
            name = f"model.{layer[1]}.{_LAYER_MODULES[layer[2]]}.{leaf}"
        elif module in _MODULES:
            name = f"{_MODULES[module]}.{leaf}"
        rotated = module.endswith((".wq", ".wk"))
        converted[name] = tensor.rotating_halves(config.head_dim) if rotated else tensor
    return converted


def _split_qkv(tensors: dict[str, Stored], config: ModelConfig) -> dict[str, Stored]:
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    parts = {"wq": slice(queries), "wk": slice(queries, queries + keys), "wv": slice(queries + keys, None)}
    split = {name: tensor for name, tensor in tensors.items() if ".wqkv." not in name}
    for name in tensors.keys() - split.keys():
        split |= {name.replace("wqkv", part): tensors[name].select(rows) for part, rows in parts.items()}
    return split
