"""A GGUF's tensors: their values in any type that the gguf package reads, and the Hub's names for them."""

import math
import re
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from torchchat.models.config import ModelConfig
from torchchat.models.errors import TorchchatError
from torchchat.models.sources.families import FAMILIES
from torchchat.models.sources.formats.gguf.header import TensorHeader
from torchchat.models.sources.formats.stored import FLOAT_KINDS, Codes, Int4, Rows, Stored

_FLOATS = {kind: dtype for dtype, kind in FLOAT_KINDS.items()}
_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "attention_output_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "post_ffw_norm": "mlp_output_norm",
}
# The converter reorders these families' queries and keys for a RoPE that rotates adjacent pairs.
_PAIRED_ROPE = ("llama", "mistral", "granite", "smollm3")
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


def stored_tensor(path: Path, name: str, header: TensorHeader) -> Stored:
    try:
        import gguf
    except ImportError as error:
        raise TorchchatError(f"Reading {path} needs the gguf package. Run `pip install gguf`.") from error

    label = f"number {header.type_id}"
    try:
        kind = gguf.GGMLQuantizationType(header.type_id)
        label = kind.name
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        gguf.dequantize(np.zeros(block_bytes, np.uint8), kind)
    except (ValueError, KeyError, NotImplementedError) as error:
        raise TorchchatError(
            f"{name} in {path} has the type {label}, which the gguf package cannot read. "
            "Upgrade that package, or use another quantization of the model."
        ) from error
    shape, file = header.shape, path.absolute()
    size = math.prod(shape) // block_size * block_bytes
    if not shape or not size or shape[-1] % block_size or header.offset + size > path.stat().st_size:
        raise TorchchatError(f"{path} is truncated or damaged at {name}. Download it again.")

    def raw(rows: Rows) -> Tensor:
        # A mapping for each read: its pages leave the process with it, and not with the whole file.
        data = torch.from_numpy(np.memmap(file, np.uint8, "c", header.offset, (size,)))
        return data.view(shape[0], -1)[rows] if len(shape) > 1 else data

    def read(rows: Rows) -> Tensor:
        if label in _FLOATS:
            values = raw(rows).view(_FLOATS[label])
        else:
            values = torch.from_numpy(gguf.dequantize(raw(rows).numpy(), kind))
        return values if len(shape) > 1 else values[rows]

    int4 = Int4(block_size, lambda rows: _q4_0_codes(raw(rows))) if label == "Q4_0" else None
    return Stored(path, shape, label, read, quantized=label not in _FLOATS, int4=int4)


def _q4_0_codes(data: Tensor) -> Codes:
    """A block is a float16 scale and 16 bytes: its first 16 codes in their low halves, the rest above."""
    blocks = data.unflatten(1, (-1, 18))
    scales = blocks[..., :2].contiguous().view(torch.float16)[..., 0]
    codes = torch.cat([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], dim=-1).view(torch.int8) - 8
    return Codes(codes.flatten(1), scales, torch.zeros_like(scales))


def to_hub_layout(tensors: dict[str, Stored], config: ModelConfig) -> dict[str, Stored]:
    """Undoes llama.cpp's converter. An unknown name is left as it is, for the check to report."""
    family = FAMILIES[config.family]
    layer_modules = {theirs: family.renamed.get(ours, ours) for theirs, ours in _LAYER_MODULES.items()}
    if family.fused:
        layer_modules["ffn_up"] = "mlp.gate_up_proj"
    converted = {}
    for name, tensor in tensors.items():
        if name in ROPE_TENSORS:
            continue
        module, _, leaf = name.rpartition(".")
        layer = re.fullmatch(r"blk\.(\d+)\.(.+)", module)
        if layer and layer[2] in layer_modules:
            name = f"model.layers.{layer[1]}.{layer_modules[layer[2]]}.{leaf}"
        elif module in _MODULES:
            name = f"{_MODULES[module]}.{leaf}"
        if config.family in _PAIRED_ROPE and module.endswith((".attn_q", ".attn_k")):
            tensor = tensor.rotating_halves(config.head_dim)
        converted[name] = tensor.plus(-1) if family.norms_add_one and module.endswith("norm") else tensor
    return converted
