"""Small random models, saved by transformers, for checking our results against its own."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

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


def save_tiny_llama(
    folder: Path,
    *,
    dtype: torch.dtype = torch.float32,
    max_shard_size: int | str | None = None,
    **config_overrides: Any,
) -> Path:
    """Saves a seeded Llama with its tokenizer. Overrides use `LlamaConfig`'s names; vocabulary >= 260."""
    config = LlamaConfig(**(_DEFAULTS | config_overrides))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = LlamaForCausalLM(config)
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.uniform_(0.5, 1.5)
            elif name.endswith("bias"):
                weight.normal_(std=0.2)
            else:  # Keeps activations and logits near unit variance, so every layer matters.
                weight.normal_(std=weight.shape[1] ** -0.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size or "5GB")
    save_tiny_tokenizer(folder, config.vocab_size)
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
