"""Short names for well-known models, each with its architecture, so that random weights need no download."""

import difflib
from dataclasses import dataclass, replace

from torchchat.models.config import LinearRopeScaling, Llama3RopeScaling, ModelConfig
from torchchat.models.errors import TorchchatError

STORIES_REPO = "karpathy/tinyllamas"
STORIES_TOKENIZER_REPO = "hf-internal-testing/llama-tokenizer"  # Llama 2's, with no licence to accept


@dataclass(frozen=True)
class KnownModel:
    name: str  # The Hub repo, if it has one of its own.
    config: ModelConfig
    aliases: tuple[str, ...]

    @property
    def is_stories(self) -> bool:
        """Whether it is `<name>.pt` in `STORIES_REPO`."""
        return "/" not in self.name


def _llama(
    vocab: int, width: int, mlp: int, layers: int, heads: int, kv_heads: int, context: int, rope_base: float
) -> ModelConfig:
    return ModelConfig(vocab, width, mlp, layers, heads, kv_heads, width // heads, context, 1e-5, rope_base)


def _tied(config: ModelConfig) -> ModelConfig:
    return replace(config, tied_head=True)


def _long(config: ModelConfig, factor: float) -> ModelConfig:
    return replace(config, context_length=131072, rope_scaling=Llama3RopeScaling(factor, 1.0, 4.0, 8192))


def _biased(config: ModelConfig) -> ModelConfig:
    return replace(config, qkv_bias=True, attention_output_bias=True, mlp_bias=True)


def _granite3(width: int, mlp: int, context: int, rope_base: float) -> ModelConfig:
    return replace(
        _tied(_llama(49155, width, mlp, 40, 32, 8, context, rope_base)),
        embedding_scale=12.0,
        attention_scale=32 / width,
        residual_scale=0.22,
        logit_scale=256 / width,
        family="granite",
    )


_LLAMA2_7B = _llama(32000, 4096, 11008, 32, 32, 32, 4096, 1e4)
_LLAMA2_13B = _llama(32000, 5120, 13824, 40, 40, 40, 4096, 1e4)
_LLAMA2_70B = _llama(32000, 8192, 28672, 80, 64, 8, 4096, 1e4)
_CODE_7B = _llama(32000, 4096, 11008, 32, 32, 32, 16384, 1e6)
_CODE_34B = _llama(32000, 8192, 22016, 48, 64, 8, 16384, 1e6)
_OPEN_7B = replace(_LLAMA2_7B, context_length=2048, norm_eps=1e-6)
_LLAMA3_8B = _llama(128256, 4096, 14336, 32, 32, 8, 8192, 5e5)
_LLAMA3_70B = _llama(128256, 8192, 28672, 80, 64, 8, 8192, 5e5)
_LLAMA31_8B = _long(_LLAMA3_8B, 8.0)
_LLAMA31_70B = _long(_LLAMA3_70B, 8.0)
_LLAMA32_1B = _tied(_long(_llama(128256, 2048, 8192, 16, 32, 8, 8192, 5e5), 32.0))
_LLAMA32_3B = _tied(_long(_llama(128256, 3072, 8192, 28, 24, 8, 8192, 5e5), 32.0))
_GUARD3_1B = replace(_LLAMA32_1B, tied_head=False)
_GRANITE_3B = _tied(_biased(_llama(49152, 2560, 10240, 32, 32, 32, 128000, 1e7)))
_GRANITE_8B = _tied(_biased(_llama(49152, 4096, 14336, 36, 32, 8, 128000, 1e7)))
_GRANITE30_2B = _granite3(2048, 8192, 4096, 1e4)
_GRANITE30_8B = _granite3(4096, 12800, 4096, 1e4)
_GRANITE31_2B = _granite3(2048, 8192, 131072, 5e6)
_GRANITE31_8B = _granite3(4096, 12800, 131072, 1e7)
_MISTRAL_V2 = replace(_llama(32000, 4096, 14336, 32, 32, 8, 32768, 1e6), family="mistral")
_MISTRAL_V1 = replace(_MISTRAL_V2, rope_base=1e4, sliding_window=4096, sliding_layers=tuple(range(32)))
_QWEN25_7B = ModelConfig(152064, 3584, 18944, 28, 28, 4, 128, 32768, 1e-6, 1e6, qkv_bias=True, family="qwen2")
_QWEN3_8B = ModelConfig(151936, 4096, 12288, 36, 32, 8, 128, 40960, 1e-6, 1e6, qk_norm=True, family="qwen3")
_GEMMA3_4B = replace(
    ModelConfig(262208, 2560, 10240, 34, 8, 4, 256, 131072, 1e-6, 1e6, LinearRopeScaling(8.0)),
    tied_head=True,
    activation="gelu_tanh",
    qk_norm=True,
    output_norms=True,
    embedding_scale=2560**0.5,
    attention_scale=256**-0.5,
    sliding_window=1024,
    sliding_layers=tuple(layer for layer in range(34) if layer % 6 != 5),
    sliding_rope_base=1e4,
    family="gemma3_text",
)
_SMOL_135M = _tied(_llama(49152, 576, 1536, 30, 9, 3, 8192, 1e5))
_SMOL_360M = _tied(_llama(49152, 960, 2560, 32, 15, 5, 8192, 1e5))
_SMOL_1_7B = _tied(_llama(49152, 2048, 8192, 24, 32, 32, 8192, 1.3e5))
_STORIES_15M = _tied(_llama(32000, 288, 768, 6, 6, 6, 256, 1e4))
_STORIES_42M = _tied(_llama(32000, 512, 1376, 8, 8, 8, 1024, 1e4))
_STORIES_110M = _tied(_llama(32000, 768, 2048, 12, 12, 12, 1024, 1e4))


def _chat(alias: str) -> tuple[str, ...]:
    return alias, f"{alias}-chat", f"{alias}-instruct"


KNOWN_MODELS = (
    KnownModel("HuggingFaceTB/SmolLM2-135M-Instruct", _SMOL_135M, ("smollm2", "smollm2-135m")),
    KnownModel("HuggingFaceTB/SmolLM2-360M-Instruct", _SMOL_360M, ("smollm2-360m",)),
    KnownModel("HuggingFaceTB/SmolLM2-1.7B-Instruct", _SMOL_1_7B, ("smollm2-1.7b",)),
    KnownModel("meta-llama/Meta-Llama-3-8B-Instruct", _LLAMA3_8B, _chat("llama3")),
    KnownModel("meta-llama/Meta-Llama-3-8B", _LLAMA3_8B, ("llama3-base",)),
    KnownModel("meta-llama/Meta-Llama-3-70B-Instruct", _LLAMA3_70B, ("llama3-70b",)),
    KnownModel("meta-llama/Meta-Llama-3.1-8B-Instruct", _LLAMA31_8B, _chat("llama3.1")),
    KnownModel("meta-llama/Meta-Llama-3.1-8B", _LLAMA31_8B, ("llama3.1-base",)),
    KnownModel("meta-llama/Meta-Llama-3.1-70B-Instruct", _LLAMA31_70B, ("llama3.1-70b",)),
    KnownModel("meta-llama/Llama-3.2-1B-Instruct", _LLAMA32_1B, _chat("llama3.2-1b")),
    KnownModel("meta-llama/Llama-3.2-1B", _LLAMA32_1B, ("llama3.2-1b-base",)),
    KnownModel("meta-llama/Llama-3.2-3B-Instruct", _LLAMA32_3B, _chat("llama3.2-3b")),
    KnownModel("meta-llama/Llama-3.2-3B", _LLAMA32_3B, ("llama3.2-3b-base",)),
    KnownModel("meta-llama/Llama-Guard-3-1B", _GUARD3_1B, ("llama3-1b-guard", "llama3.2-1b-guard")),
    KnownModel("meta-llama/Llama-2-7b-chat-hf", _LLAMA2_7B, ("llama2", "llama2-chat", "llama2-7b-chat")),
    KnownModel("meta-llama/Llama-2-7b-hf", _LLAMA2_7B, ("llama2-base", "llama2-7b")),
    KnownModel("meta-llama/Llama-2-13b-chat-hf", _LLAMA2_13B, ("llama2-13b-chat",)),
    KnownModel("meta-llama/Llama-2-70b-chat-hf", _LLAMA2_70B, ("llama2-70b-chat",)),
    KnownModel("meta-llama/CodeLlama-7b-Python-hf", _CODE_7B, ("codellama", "codellama-7b")),
    KnownModel("meta-llama/CodeLlama-34b-Python-hf", _CODE_34B, ("codellama-34b",)),
    KnownModel("deepseek-ai/DeepSeek-R1-Distill-Llama-8B", _LLAMA31_8B, ("deepseek-r1:8b",)),
    KnownModel("ibm-granite/granite-3b-code-instruct-128k", _GRANITE_3B, ("granite-code", "granite-code-3b")),
    KnownModel("ibm-granite/granite-8b-code-instruct-128k", _GRANITE_8B, ("granite-code-8b",)),
    KnownModel("ibm-granite/granite-3.0-2b-instruct", _GRANITE30_2B, ("granite3", "granite3-2b")),
    KnownModel("ibm-granite/granite-3.0-8b-instruct", _GRANITE30_8B, ("granite3-8b",)),
    KnownModel("ibm-granite/granite-3.1-2b-instruct", _GRANITE31_2B, ("granite3.1", "granite3.1-2b")),
    KnownModel("ibm-granite/granite-3.1-8b-instruct", _GRANITE31_8B, ("granite3.1-8b",)),
    KnownModel(
        "mistralai/Mistral-7B-Instruct-v0.2", _MISTRAL_V2, ("mistral", "mistral-7b", "mistral-7b-instruct")
    ),
    KnownModel("mistralai/Mistral-7B-Instruct-v0.1", _MISTRAL_V1, ("mistral-7b-v01-instruct",)),
    KnownModel("mistralai/Mistral-7B-v0.1", _MISTRAL_V1, ("mistral-7b-v01-base",)),
    KnownModel("Qwen/Qwen2.5-7B-Instruct", _QWEN25_7B, ("qwen2.5-7b",)),
    KnownModel("Qwen/Qwen3-8B", _QWEN3_8B, ("qwen3-8b",)),
    KnownModel("google/gemma-3-4b-it", _GEMMA3_4B, ("gemma3-4b",)),
    KnownModel("openlm-research/open_llama_7b", _OPEN_7B, ("open-llama", "open-llama-7b")),
    KnownModel("stories15M", _STORIES_15M, ("stories15m",)),
    KnownModel("stories42M", _STORIES_42M, ("stories42m",)),
    KnownModel("stories110M", _STORIES_110M, ("stories110m",)),
)

_BY_NAME = {name.lower(): model for model in KNOWN_MODELS for name in (model.name, *model.aliases)}


def find_known_model(name: str) -> KnownModel | None:
    """Looks up an alias, or the Hub id behind one, in any letter case."""
    return _BY_NAME.get(name.lower())


def unknown_model_error(name: str) -> TorchchatError:
    aliases = [alias for model in KNOWN_MODELS for alias in model.aliases]
    nearest = difflib.get_close_matches(name.lower(), aliases, n=1)
    hint = (
        f"Did you mean {nearest[0]}?" if nearest else "Try smollm2, or HuggingFaceTB/SmolLM2-360M-Instruct."
    )
    return TorchchatError(f"{name!r} is not an alias, a Hub id (owner/name) or an existing folder. {hint}")
