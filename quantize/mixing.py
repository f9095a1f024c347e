"""Gives single matrices formats of their own: by a recipe's rules, and as its budget allows."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

import torch

from torchchat.models.config import ModelConfig
from torchchat.models.decoder import Decoder
from torchchat.models.errors import TorchchatError
from torchchat.models.matrix import Matrix
from torchchat.models.parameters import BLOCK_MATRICES
from torchchat.models.sources.source import ModelSource
from torchchat.quantize.formats import IntegerMatrix
from torchchat.quantize.methods.budget import Widening, choose_widenings
from torchchat.quantize.methods.calibrated import CalibratedSource
from torchchat.quantize.methods.sensitivity import sensitivities
from torchchat.quantize.recipe import Recipe
from torchchat.quantize.recipes.reading import shorten
from torchchat.quantize.recipes.sections import Budget, Rule
from torchchat.quantize.scheme import Scheme

_MOST_NAMED = 12


def ruled_schemes(rules: tuple[Rule, ...], config: ModelConfig) -> dict[str, Scheme | None]:
    """The last rule that matches a matrix wins."""
    names = [f"blocks.{layer}.{name}" for layer in range(config.layers) for name in BLOCK_MATRICES]
    schemes: dict[str, Scheme | None] = {}
    for rule in rules:
        if not (matched := [name for name in names if fnmatchcase(name, rule.match)]):
            raise TorchchatError(
                f"The rule for {shorten(rule.match)} matches no matrix. Their names are blocks.N.NAME, with "
                f"N from 0 to {config.layers - 1} and NAME one of {', '.join(BLOCK_MATRICES)}."
            )
        schemes |= dict.fromkeys(matched, rule.scheme)
    return schemes


def widened_schemes(
    budget: Budget,
    narrow: Mapping[str, Scheme],
    decoder_with: Callable[[dict[str, Scheme | None]], Decoder],
    source: ModelSource,
    device: torch.device,
) -> dict[str, Scheme | None]:
    """8 bits for those of the `narrow` matrices that rounding harms most."""
    wide: dict[str, Scheme | None] = {
        name: replace(scheme, bits=8, group_size=0, symmetric=True, asked_method=scheme.method)
        for name, scheme in narrow.items()
    }
    decoder, widest = decoder_with({}), decoder_with(wide)
    matrices = {
        name: module
        for name, module in decoder.named_modules()
        if name in narrow and isinstance(module, IntegerMatrix)
    }
    spare_bytes = _spare_bytes(budget, decoder, list(matrices.values()))
    extra = {name: stored_bytes(widest.get_submodule(name)) - stored_bytes(matrices[name]) for name in narrow}
    if sum(extra.values()) <= spare_bytes:
        return wide
    if min(extra.values()) > spare_bytes:
        return {}
    gains = sensitivities(matrices, CalibratedSource.of(source), device)
    chosen = choose_widenings({name: Widening(gains[name], extra[name]) for name in narrow}, spare_bytes)
    return {name: scheme for name, scheme in wide.items() if name in chosen}


def budget_notices(
    overrides: Mapping[str, Scheme | None], recipe: Recipe, config: ModelConfig
) -> tuple[str, ...]:
    if recipe.budget is None:
        return ()
    ruled = ruled_schemes(recipe.rules, config)
    names = [name for name in overrides if name not in ruled]
    more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    return (f"The budget gives 8 bits to {', '.join(names[:_MOST_NAMED]) or 'no matrix'}{more}.",)


def _spare_bytes(budget: Budget, decoder: Decoder, matrices: list[Matrix]) -> int:
    if budget.bits is not None:  # Padding may have used it all, and then nothing is widened.
        allowed = budget.bits / 8 * sum(matrix.rows * matrix.columns for matrix in matrices)
        return max(0, int(allowed) - sum(map(stored_bytes, matrices)))
    assert budget.megabytes is not None
    spare = int(budget.megabytes * 1e6) - stored_bytes(decoder)
    if spare < 0:
        raise TorchchatError(
            f"The budget is {budget.megabytes} MB, and the weights take {stored_bytes(decoder) / 1e6:.2f} MB "
            "with nothing widened. Raise it, use larger groups, or quantize the embedding."
        )
    return spare


def stored_bytes(module: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in module.parameters())
