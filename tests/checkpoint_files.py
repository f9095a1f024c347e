"""Writes a folder that transformers saved in the other formats, and compares what they give."""

import json

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

from tests.references import logits_in_pieces, relative_error, some_tokens
from torchchat.runner.api import load

TOKENS = some_tokens(40)  # past the tiny models' windows and original contexts


def backend_of(model=None, **options):
    return load(model, device="cpu", dtype="fp32", **options).engine.backend


def assert_logits(backend, expected):
    """`expected` are a reference's logits for `TOKENS`."""
    assert relative_error(logits_in_pieces(backend, TOKENS, [7, 40]), expected[[6, 39]]) < 1e-5


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def pair_up(name, tensor, head_dim):
    """Queries and keys as a RoPE that rotates adjacent pairs needs them."""
    if "q_proj" not in name and "k_proj" not in name:
        return tensor
    first, second = tensor.unflatten(0, (-1, 2, head_dim // 2)).unbind(1)
    return torch.stack([first, second], dim=2).reshape(tensor.shape)


def save_gguf(folder, path, kind_of=lambda name: "F32", metadata=None, extra_tensors=None, **writer_options):
    """Follows llama.cpp's converter. `kind_of` gives each matrix's type, by its name in the GGUF."""
    config = json.loads((folder / "config.json").read_text())
    architecture = {"mistral": "llama", "gemma3_text": "gemma3"}.get(
        config["model_type"], config["model_type"]
    )
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    _add_settings(writer, config | {"head_dim": head_dim})
    _add_tokenizer(writer, folder, config["vocab_size"])
    for key, value in (metadata or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        if architecture in ("llama", "granite", "smollm3"):
            tensor = pair_up(name, tensor, head_dim)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            tensor = tensor + 1
        name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        kind = gguf.GGMLQuantizationType[kind_of(name) if tensor.dim() == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
    for name, values in (extra_tensors or {}).items():
        writer.add_tensor(name, np.array(values, np.float32))
    finish(writer)
    return path


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_settings(writer, config):
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    values = config | rope | {"swa": config["rope_parameters"].get("sliding_attention", {}).get("rope_theta")}
    if config["model_type"] not in ("phi3", "gemma2", "gemma3_text"):
        values["sliding_window"] = None
    for key, add in {
        "max_position_embeddings": writer.add_context_length,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "num_hidden_layers": writer.add_block_count,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "head_dim": writer.add_key_length,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "rope_theta": writer.add_rope_freq_base,
        "swa": writer.add_rope_freq_base_swa,
        "sliding_window": writer.add_sliding_window,
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
        "attn_logit_softcapping": writer.add_attn_logit_softcapping,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
    }.items():
        if values.get(key):
            add(values[key])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(values["original_max_position_embeddings"])


def _add_tokenizer(writer, folder, vocab_size):
    description = json.loads((folder / "tokenizer.json").read_text())
    tokens = sorted(description["model"]["vocab"], key=description["model"]["vocab"].get)
    kinds = [gguf.TokenType.CONTROL if token.startswith("<|") else gguf.TokenType.NORMAL for token in tokens]
    padding = [f"[PAD{i}]" for i in range(len(tokens), vocab_size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens + padding)
    writer.add_token_types(kinds + [gguf.TokenType.UNUSED] * len(padding))
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
