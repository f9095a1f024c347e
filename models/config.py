"""The architecture of a model, independent of the file format that described it."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

Activation = Literal["silu", "gelu_tanh"]
Role = Literal["layer", "head", "embedding"]  # of a matrix


@dataclass(frozen=True)
class Llama3RopeScaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context_length: int
    kind: Literal["llama3"] = "llama3"


@dataclass(frozen=True)
class LinearRopeScaling:
    factor: float
    kind: Literal["linear"] = "linear"


@dataclass(frozen=True)
class YarnRopeScaling:
    factor: float
    original_context_length: int
    attention_factor: float  # on the cosines and sines
    beta_fast: float = 32.0  # A pair that turns more often in the original context keeps its frequency.
    beta_slow: float = 1.0  # One that turns less often is slowed by the whole factor.
    truncate: bool = True  # rounds those bounds outwards to whole pairs
    kind: Literal["yarn"] = "yarn"


@dataclass(frozen=True)
class LongRopeScaling:
    short_factors: tuple[float, ...]  # a divisor for each frequency, within the original context
    long_factors: tuple[float, ...]  # the same for a longer context
    original_context_length: int
    attention_factor: float
    kind: Literal["longrope"] = "longrope"


RopeScaling = Llama3RopeScaling | LinearRopeScaling | YarnRopeScaling | LongRopeScaling


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context_length: int
    norm_eps: float
    rope_base: float
    rope_scaling: RopeScaling | None = None
    tied_head: bool = False
    qkv_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False
    activation: Activation = "silu"
    qk_norm: bool = False  # an RMS norm over each query and key head, before RoPE
    output_norms: bool = False  # an RMS norm on what attention and the MLP add to the residual stream
    embedding_scale: float = 1.0
    attention_scale: float | None = None  # None: 1 / sqrt(head_dim)
    residual_scale: float = 1.0  # on what attention and the MLP add
    logit_scale: float = 1.0
    attention_softcap: float | None = None
    logit_softcap: float | None = None
    sliding_window: int | None = None  # tokens that one sees, itself included
    sliding_layers: tuple[int, ...] = ()
    sliding_rope_base: float | None = None  # the sliding layers' own, unscaled RoPE, if they have one
    unrotated_layers: tuple[int, ...] = ()
    family: str = "llama"  # the Hub's model_type, which says how a checkpoint names its tensors

    @property
    def natural_context_length(self) -> int:
        """The longest context that leaves short texts as they were: LongRoPE's long factors change them."""
        if isinstance(self.rope_scaling, LongRopeScaling):
            return min(self.context_length, self.rope_scaling.original_context_length)
        return self.context_length

    def to_json(self) -> dict[str, Any]:
        return asdict(self)
