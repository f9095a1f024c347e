"""The architecture of a model, independent of the file format that described it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from torchchat.models.errors import TorchchatError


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

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "ModelConfig":
        """The inverse of `to_json`. A field that this version does not know is an error."""
        try:
            fields = dict(stored)
            if fields.get("rope_scaling") is not None:
                fields["rope_scaling"] = Llama3RopeScaling(**fields["rope_scaling"])
            return cls(**fields)
        except (TypeError, ValueError) as error:
            raise TorchchatError(
                f"The stored model config does not suit this version of torchchat ({error}). "
                "Export the model again."
            ) from error
