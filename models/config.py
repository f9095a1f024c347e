"""The architecture of a model, independent of the file format that described it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from torchchat.models.errors import TorchchatError

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class Llama3RopeScaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context_length: int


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
    rope_scaling: Llama3RopeScaling | None = None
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

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "ModelConfig":
        """The inverse of `to_json`. A field that this version does not know is an error."""
        try:
            fields = {
                key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()
            }
            if fields.get("rope_scaling") is not None:
                fields["rope_scaling"] = Llama3RopeScaling(**fields["rope_scaling"])
            return cls(**fields)
        except (TypeError, ValueError) as error:
            raise TorchchatError(
                f"The stored model config does not suit this version of torchchat ({error}). "
                "Export the model again."
            ) from error
