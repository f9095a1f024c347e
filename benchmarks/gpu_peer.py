"""transformers' side of gpu.py: Llama-3-8B's shape with random weights."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

NEW_TOKENS = 256
CONFIG: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
    "eos_token_id": None,
}


def random_llama3() -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**CONFIG)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def random_tokens(count: int) -> torch.Tensor:
    return torch.randint(CONFIG["vocab_size"], (1, count), device="cuda")


@torch.no_grad()
def save_llama3(folder: Path) -> tuple[list[int], torch.Tensor, torch.Tensor]:
    """Saves a checkpoint. Returns 316 tokens, and the logits of the last 16 in fp32 and in bf16."""
    model, tokens = random_llama3(), random_tokens(316)
    rounded = model(tokens, logits_to_keep=16).logits[0].float()
    exact = model.float()(tokens, logits_to_keep=16).logits[0]
    model.bfloat16()  # the values that it began with
    torch.cuda.empty_cache()
    model.save_pretrained(folder, max_shard_size="5GB")
    # Every id decodes to text, so that streaming costs what it does with a real vocabulary.
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"w{index}" for index in range(len(pieces), CONFIG["vocab_size"])]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokens[0].tolist(), exact, rounded


class CompiledPeer:
    """With a static cache, `generate` compiles its decode step by itself. Building this pays for that."""

    def __init__(self) -> None:
        self.model = random_llama3()
        for _ in range(2):
            self._generate(NEW_TOKENS)

    def _generate(self, count: int) -> None:
        sampling = {"do_sample": True, "temperature": 0.8, "top_k": 200}
        self.model.generate(random_tokens(5), max_new_tokens=count, cache_implementation="static", **sampling)

    @torch.no_grad()
    def measure(self) -> dict[str, Any]:
        whole, first = (_median_seconds(self._generate, count) for count in (NEW_TOKENS, 1))
        prefill = _median_seconds(lambda count: self.model(random_tokens(count), logits_to_keep=1), 2048)
        return {
            "version": transformers.__version__,
            "decode_tokens_per_s": (NEW_TOKENS - 1) / (whole - first),
            "prefill_tokens_per_s": 2048 / prefill,
        }


def _median_seconds(action: Callable[[int], object], count: int) -> float:
    times = []
    for _ in range(3):
        started = time.perf_counter()
        action(count)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return median(times)
