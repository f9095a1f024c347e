"""The parsed `--quantize` recipe, and how it combines with flags and the environment."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torchchat.models.config import Role
from torchchat.models.errors import TorchchatError
from torchchat.quantize.recipes.options import Options, unknown, without_absent
from torchchat.quantize.recipes.reading import read_recipe_json, shorten
from torchchat.quantize.recipes.sections import (
    GPTQ_OPTIONS,
    Budget,
    Calibration,
    Rule,
    parse_budget,
    parse_calibration,
    parse_rules,
)
from torchchat.quantize.scheme import EMBEDDING_OPTIONS, LINEAR_OPTIONS, Scheme, parse_scheme

__all__ = ["Recipe", "Scheme", "canonical_device", "canonical_dtype", "parse_recipe", "resolve_settings"]

_DTYPES = {
    **dict.fromkeys(["float32", "fp32", "float"], "float32"),
    **dict.fromkeys(["float16", "fp16", "half"], "float16"),
    **dict.fromkeys(["bfloat16", "bf16", "fast", "fast16"], "bfloat16"),
}
_KEYS = ("precision", "executor", *LINEAR_OPTIONS, "embedding", "rules", "budget", "calibration")
_NODE_TYPES: dict[str, tuple[Role, ...]] = {
    "*": ("layer", "head"),
    "output": ("head",),
    "!output": ("layer",),
}


@dataclass(frozen=True)
class Recipe:
    dtype: str | None = None
    device: str | None = None
    layer: Scheme | None = None
    head: Scheme | None = None
    embedding: Scheme | None = None
    rules: tuple[Rule, ...] = ()
    budget: Budget | None = None
    calibration: Calibration | None = None  # present whenever GPTQ or a budget needs text

    def scheme_for(self, role: Role) -> Scheme | None:
        return {"layer": self.layer, "head": self.head, "embedding": self.embedding}[role]

    @property
    def schemes(self) -> list[Scheme]:
        asked = (self.layer, self.head, self.embedding, *(rule.scheme for rule in self.rules))
        return [scheme for scheme in asked if scheme]

    def without_paths(self) -> "Recipe":
        """As an artifact records it."""
        if self.calibration is None or self.calibration.file is None:
            return self
        return replace(self, calibration=replace(self.calibration, file=Path(self.calibration.file).name))

    def to_json(self) -> dict[str, Any]:
        """The recipe in `--quantize`'s own vocabulary, so that `parse_recipe` reads it back."""
        recipe: dict[str, Any] = {}
        if self.dtype:
            recipe["precision"] = {"dtype": self.dtype}
        if self.device:
            recipe["executor"] = {"accelerator": self.device}
        linears = (
            {"*": self.layer} if self.layer == self.head else {"!output": self.layer, "output": self.head}
        )
        for node_type, scheme in linears.items():
            if scheme:
                part = {} if node_type == "*" else {"node_type": node_type}
                recipe[scheme.linear_key] = scheme.linear_options() | part
        if self.embedding:
            recipe["embedding"] = {"bitwidth": self.embedding.bits, "groupsize": self.embedding.group_size}
        if self.rules:
            recipe["rules"] = [rule.to_json() for rule in self.rules]
        for key, section in ("budget", self.budget), ("calibration", self.calibration):
            if section and (options := without_absent(asdict(section))):
                recipe[key] = options
        return recipe


def parse_recipe(spec: str | Path | Mapping[str, Any] | None) -> Recipe:
    """Reads JSON text, a file of it, a shipped recipe's name, or JSON that is already parsed."""
    if spec is None:
        return Recipe()
    sections = spec if isinstance(spec, Mapping) else read_recipe_json(spec)
    for key in sections:
        if key not in _KEYS:
            raise unknown("recipe key", key, _KEYS)

    dtype = device = embedding = None
    if "precision" in sections:
        dtype = canonical_dtype(_setting(sections, "precision", "dtype"))
    if "executor" in sections:
        device = canonical_device(_setting(sections, "executor", "accelerator"))
    if "embedding" in sections:
        embedding = parse_scheme(Options.checked("embedding", sections["embedding"], EMBEDDING_OPTIONS))
    linears = _linear_schemes(sections)
    rules = parse_rules(sections.get("rules", []))
    budget = parse_budget(sections["budget"]) if "budget" in sections else None
    recipe = Recipe(dtype, device, linears.get("layer"), linears.get("head"), embedding, rules, budget)
    if budget and not (recipe.layer and recipe.layer.bits == 4):
        raise TorchchatError('"budget" widens some 4-bit layers to 8 bits. Add "linear:int4": {} beside it.')
    calibration = parse_calibration(sections)
    if any(scheme.method == "gptq" for scheme in recipe.schemes) or (budget and not calibration.damping):
        return replace(recipe, calibration=calibration)
    if "calibration" in sections:
        raise TorchchatError(
            '"calibration" serves a scheme with "method": "gptq" and, but for its damping, a "budget". '
            "Add one, or remove it."
        )
    return recipe


def canonical_dtype(name: str, fast: str = "bfloat16") -> str:
    if name.lower() == "fast":
        return fast
    if name.lower() not in _DTYPES:
        raise unknown("dtype", name, _DTYPES)
    return _DTYPES[name.lower()]


def canonical_device(name: str) -> str:
    if not re.fullmatch(r"cpu|fast|cuda(:(0|[1-9][0-9]{0,2}))?", name.lower()):
        raise TorchchatError(f"The device {shorten(name)} is not supported. Use cpu, cuda, cuda:N or fast.")
    return name.lower()


def resolve_settings(
    recipe: Recipe, dtype_flag: str | None, device_flag: str | None, fast_dtype: str = "bfloat16"
) -> tuple[Recipe, list[str]]:
    """Sets dtype and device from flag, recipe, environment or default, with a notice for each conflict."""
    dtype, dtype_notices = _resolve(
        "--dtype", dtype_flag, recipe.dtype, "TORCHCHAT_PRECISION", partial(canonical_dtype, fast=fast_dtype)
    )
    device, device_notices = _resolve(
        "--device", device_flag, recipe.device, "TORCHCHAT_DEVICE", canonical_device
    )
    return replace(recipe, dtype=dtype, device=device), dtype_notices + device_notices


def _resolve(
    flag: str, from_flag: str | None, from_recipe: str | None, variable: str, canonical: Callable[[str], str]
) -> tuple[str, list[str]]:
    offers = []
    for source, value in (
        (flag, from_flag),
        ("the recipe", from_recipe),
        (variable, os.getenv(variable) or None),
    ):
        if value is None:
            continue
        try:
            offers.append((source, canonical(value)))
        except TorchchatError as error:
            if not offers:
                raise TorchchatError(f"{source}: {error}") from None
            offers.append((source, value))  # It is overridden, so the notice is enough.
    if not offers:
        return canonical("fast"), []
    source, chosen = offers[0]
    losers = " or ".join(f"{value} from {other}" for other, value in offers if value != chosen)
    return chosen, [f"Using {chosen} from {source}, not {losers}."] if losers else []


def _setting(sections: Mapping[str, Any], key: str, option: str) -> str:
    return Options.checked(key, sections[key], (option,)).name(option, "fast")


def _linear_schemes(sections: Mapping[str, Any]) -> dict[Role, Scheme]:
    schemes: dict[Role, Scheme] = {}
    keys = [key for key in LINEAR_OPTIONS if key in sections]
    for key in keys:
        valid = (*LINEAR_OPTIONS[key], "node_type", *(GPTQ_OPTIONS if key == "linear:int4-gptq" else ()))
        options = Options.checked(key, sections[key], valid)
        scheme = parse_scheme(options)
        if any(other.linear_key == scheme.linear_key for other in schemes.values()):
            raise TorchchatError(f"{key} is {scheme.linear_key} by another name. Give that scheme once.")
        for role in _NODE_TYPES[options.choice("node_type", _NODE_TYPES) or "*"]:
            if role in schemes:
                raise TorchchatError(
                    f"{schemes[role].linear_key} and {key} cover the same layers. Keep one, or give one "
                    '"node_type": "output" and the other "node_type": "!output".'
                )
            schemes[role] = scheme
    return schemes
