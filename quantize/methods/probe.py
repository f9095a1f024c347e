"""Finds the columns that matter with no data: a model's outlying activations show on random tokens too."""

import torch
from torch import Tensor

from torchchat.models.config import ModelConfig
from torchchat.models.matrix import Fusion, Matrix, project_reference
from torchchat.models.progress import track
from torchchat.models.sources.source import ModelSource
from torchchat.quantize.methods.layerwise import Layerwise

_SAMPLES, _LENGTH = 4, 64
_EQUALLY_COMMON = 256  # tokens, before Zipf's law sets in


def random_tokens(config: ModelConfig, samples: int, length: int, seed: int = 0) -> Tensor:
    """int32 `[samples, length]`. Low ids are likelier, as vocabularies list their common tokens first."""
    shape = samples, min(length, config.context_length)
    uniform = torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return ((torch.pow(config.vocab_size / _EQUALLY_COMMON + 1, uniform) - 1) * _EQUALLY_COMMON).int()


def importance_of(x: Tensor) -> Tensor:
    """Each column's mean square, in steps so coarse that the order of a sum almost never shows."""
    energy = torch.linalg.vector_norm(x, dim=0).square() / len(x)
    return torch.exp2((torch.log2(energy) * 2).round() / 2)


def probe_importance(source: ModelSource, device: torch.device) -> dict[str, Tensor]:
    """`[columns]` for each matrix that is multiplied, by name."""
    importance = {}

    def project(name: str, x: Tensor, matrix: Matrix, fusion: Fusion) -> Tensor:
        importance[name] = importance_of(fusion.before(x))
        return project_reference(x, matrix, fusion)

    tokens = random_tokens(source.config, _SAMPLES, _LENGTH)
    model = Layerwise(source, device, tokens.shape[1], project)
    hidden = model.embed(tokens)
    for layer in track(range(source.config.layers), "Probing activations"):
        hidden = model.advance(layer, hidden)
    return importance | {model.head_name: importance_of(model.head_input(hidden))}
