"""A model as it is run: its architecture, and the choices that fix its stored tensors."""

from dataclasses import asdict, dataclass
from typing import Any

from torchchat.models.config import ModelConfig


@dataclass(frozen=True)
class StoredGroup:
    """The tensors of one role (layer, head, embedding, other), for summaries."""

    role: str
    format: str
    tensors: int
    unquantized_bytes: int
    stored_bytes: int


@dataclass(frozen=True)
class Description:
    name: str
    config: ModelConfig
    random_weights: bool
    recipe: dict[str, Any]
    dtype: str
    device_type: str
    context_length: int
    stored: tuple[StoredGroup, ...]
    cache_bytes: int  # of one slot
    notices: tuple[str, ...] = ()  # on what became of a quantized checkpoint or an adapter
    file_flags: tuple[str, ...] = ()  # those that named its files; their paths are not kept

    @property
    def weight_bytes(self) -> int:
        return sum(group.stored_bytes for group in self.stored)

    def bytes_read_per_token(self, position: int) -> int:
        """What one decode step must read: each matrix that it multiplies, and the cache that it sees."""
        matrices = sum(group.stored_bytes for group in self.stored if group.role in ("layer", "head"))
        config = self.config
        sliding = len(config.sliding_layers)
        places = sliding * min(position, config.sliding_window or 0) + (config.layers - sliding) * position
        return matrices + self.cache_bytes * places // (config.layers * self.context_length)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"config": self.config.to_json()}
