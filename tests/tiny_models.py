"""Small random models, saved by transformers, for checking our results against its own."""

import copy
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL_TOKENS = ["<|pad|>", "<|begin|>", "<|im_end|>", "<|im_start|>"]  # ids 0 to 3
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = """Once upon a time, there was a little girl who lived beside a quiet river.
Hello, my name is Ada, and every morning I count the boats that pass under the old stone bridge.
The user asks a question, the system keeps its rules, and the assistant writes an answer.
Some days bring rain and thunder; other days are bright enough for walking through the orchard.
Numbers such as 12, 345 and 6789 appear in programs: for index in range(10): print(index * 2)."""

_DEFAULTS: dict[str, Any] = {
    "vocab_size": 512,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": 16, "tie_word_embeddings": True}
_GEMMA3 = _GEMMA | {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
    },
}
_ORIGINAL = {"original_max_position_embeddings": 16}
# By model_type: what differs from the defaults, chosen so that each family's own mathematics matters.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": _ORIGINAL
        | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
    "mistral": {"sliding_window": 16},
    "granite": {
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "embedding_multiplier": 6.0,
        "attention_multiplier": 0.4,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.0,
    },
    "qwen2": {
        "use_sliding_window": True,
        "sliding_window": 16,
        "max_window_layers": 1,
        "rope_parameters": _ORIGINAL | {"rope_type": "yarn", "factor": 4.0},
    },
    "qwen3": {"head_dim": 32, "attention_bias": True},
    "phi3": {  # Its default context is the original 16: ask for 64.
        **_ORIGINAL,
        "pad_token_id": 0,
        "sliding_window": 20,
        "rope_parameters": {
            "rope_type": "longrope",
            "short_factor": [1.0 + pair / 8 for pair in range(8)],
            "long_factor": [1.5 + pair for pair in range(8)],
        },
    },
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA3,
    "gemma3": _GEMMA3,  # with a vision tower
    "smollm3": {"pad_token_id": 0, "no_rope_layer_interval": 2, "tie_word_embeddings": True},
}
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}


def save_tiny_llama(folder: Path, **overrides: Any) -> Path:
    """A plain Llama, with none of `FAMILIES`' options."""
    return _save("llama", folder, **overrides)


def save_tiny_model(family: str, folder: Path, **overrides: Any) -> Path:
    """One of `FAMILIES`. Overrides are `dtype`, `max_shard_size`, or settings under transformers' names."""
    return _save(family, folder, **(FAMILIES[family] | overrides))


def _save(
    model_type: str,
    folder: Path,
    *,
    dtype: torch.dtype = torch.float32,
    max_shard_size: int | str | None = None,
    **config_overrides: Any,
) -> Path:
    """Saves a seeded model with its tokenizer, which needs a vocabulary of 260 or more."""
    settings = copy.deepcopy(_DEFAULTS | config_overrides)  # transformers edits nested settings in place.
    if model_type == "gemma3":
        settings = {"text_config": settings, "vision_config": _VISION, "mm_tokens_per_image": 4}
    config = AutoConfig.for_model(model_type, **settings)
    unit = 0.0 if model_type.startswith("gemma") else 1.0  # Gemma stores a gain less one.
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.uniform_(unit - 0.5, unit + 0.5)
            elif name.endswith("bias"):
                weight.normal_(std=0.2)
            else:  # Keeps activations and logits near unit variance, so every layer matters.
                weight.normal_(std=weight.shape[-1] ** -0.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size or "5GB")
    save_tiny_tokenizer(folder, config.get_text_config().vocab_size)
    return Path(folder)


def save_tiny_tokenizer(folder: Path, vocab_size: int = 512) -> Path:
    """Saves a byte-level BPE of at most `vocab_size` tokens that starts prompts with BOS."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|begin|> $A", special_tokens=[("<|begin|>", 1)]
    )
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<|begin|>",
        eos_token="<|im_end|>",
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(folder)
    return Path(folder)
