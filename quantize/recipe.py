"""The parsed `--quantize` recipe, and how it combines with flags and the environment."""

import difflib
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchchat.models.config import Role
from torchchat.models.errors import TorchchatError
from torchchat.quantize.recipe_json import read_recipe_json, shorten

_DTYPES = {
    **dict.fromkeys(["float32", "fp32", "float"], "float32"),
    **dict.fromkeys(["float16", "fp16", "half"], "float16"),
    **dict.fromkeys(["bfloat16", "bf16", "fast", "fast16"], "bfloat16"),
}
_OPTIONS = {
    "precision": ("dtype",),
    "executor": ("accelerator",),
    "linear:int8": ("groupsize", "bitwidth", "node_type"),
    "linear:int4": ("groupsize", "node_type", "padding_allowed", "inner_k_tiles"),
    "linear:a8w8": ("groupsize", "node_type"),
    "linear:a8w4dq": ("groupsize", "node_type"),
    "embedding": ("bitwidth", "groupsize", "packed"),
}
_NODE_TYPES: dict[str, tuple[Role, ...]] = {
    "*": ("layer", "head"),
    "output": ("head",),
    "!output": ("layer",),
}
_UNSUPPORTED = re.compile("fp8|gptq|hqq")
_MAX_GROUP_SIZE = 65536


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int | None  # 0: a scale for each row. None: chosen to suit the model.
    symmetric: bool
    int8_activations: bool = False  # rounded, with a scale for each token

    @property
    def linear_key(self) -> str:
        if self.int8_activations:
            return "linear:a8w8" if self.bits == 8 else "linear:a8w4dq"
        return "linear:int8" if self.symmetric else "linear:int4"


@dataclass(frozen=True)
class Recipe:
    dtype: str | None = None
    device: str | None = None
    layer: Scheme | None = None
    head: Scheme | None = None
    embedding: Scheme | None = None

    def scheme_for(self, role: Role) -> Scheme | None:
        return {"layer": self.layer, "head": self.head, "embedding": self.embedding}[role]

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
            if scheme is None:
                continue
            options: dict[str, Any] = {"bitwidth": scheme.bits} if scheme.linear_key == "linear:int8" else {}
            if scheme.group_size is not None:
                options["groupsize"] = scheme.group_size
            if node_type != "*":
                options["node_type"] = node_type
            recipe[scheme.linear_key] = options
        if self.embedding:
            recipe["embedding"] = {"bitwidth": self.embedding.bits, "groupsize": self.embedding.group_size}
        return recipe


def parse_recipe(spec: str | Path | Mapping[str, Any] | None) -> Recipe:
    """Reads JSON text, a file of it, a shipped recipe's name, or JSON that is already parsed."""
    if spec is None:
        return Recipe()
    sections = spec if isinstance(spec, Mapping) else read_recipe_json(spec)
    for key, options in sections.items():
        _check_section(key, options)

    dtype = device = embedding = None
    if "precision" in sections:
        dtype = canonical_dtype(_required(sections, "precision", "dtype"))
    if "executor" in sections:
        device = canonical_device(_required(sections, "executor", "accelerator"))
    if "embedding" in sections:
        embedding = _symmetric_scheme("embedding", sections["embedding"])
    linears = _linear_schemes(sections)
    return Recipe(dtype, device, linears.get("layer"), linears.get("head"), embedding)


def canonical_dtype(name: str) -> str:
    if name.lower() not in _DTYPES:
        raise _unknown("dtype", name, _DTYPES)
    return _DTYPES[name.lower()]


def canonical_device(name: str) -> str:
    if not re.fullmatch(r"cpu|fast|cuda(:(0|[1-9][0-9]{0,2}))?", name.lower()):
        raise TorchchatError(f"The device {shorten(name)} is not supported. Use cpu, cuda, cuda:N or fast.")
    return name.lower()


def resolve_settings(
    recipe: Recipe, dtype_flag: str | None, device_flag: str | None
) -> tuple[Recipe, list[str]]:
    """Sets dtype and device from flag, recipe, environment or default, with a notice for each conflict."""
    dtype, dtype_notices = _resolve(
        "--dtype", dtype_flag, recipe.dtype, "TORCHCHAT_PRECISION", canonical_dtype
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


def _check_section(key: object, options: object) -> None:
    if _UNSUPPORTED.search(str(key)):
        raise TorchchatError(f"The scheme {shorten(key)} is not supported. Use linear:int4 or linear:int8.")
    if not isinstance(key, str) or key not in _OPTIONS:
        raise _unknown("recipe key", key, _OPTIONS)
    if not isinstance(options, Mapping):
        raise TorchchatError(
            f'"{key}" takes an object of options ({", ".join(_OPTIONS[key])}), not {shorten(options)}.'
        )
    for option, value in options.items():
        if option == "method":
            raise TorchchatError(f'The {key} option "method" ({shorten(value)}) is not supported. Remove it.')
        if option not in _OPTIONS[key]:
            raise _unknown(f"{key} option", option, _OPTIONS[key])
    for hint in "packed", "padding_allowed":
        _choice(key, options, hint, (True, False, "True", "False", "true", "false"))
    _choice(key, options, "inner_k_tiles", (2, 4, 8))


def _linear_schemes(sections: Mapping[str, Any]) -> dict[Role, Scheme]:
    schemes: dict[Role, Scheme] = {}
    for key in "linear:int8", "linear:int4", "linear:a8w8", "linear:a8w4dq":
        if key not in sections:
            continue
        options = sections[key]
        if key == "linear:int8":
            scheme = _symmetric_scheme(key, options)
        elif key != "linear:int4":
            defaults = {"bitwidth": 4, "groupsize": 256} if key == "linear:a8w4dq" else {}
            scheme = replace(_symmetric_scheme(key, {**defaults, **options}), int8_activations=True)
        else:
            scheme = Scheme(4, _choice(key, options, "groupsize", (32, 64, 128, 256)), symmetric=False)
        for role in _NODE_TYPES[_choice(key, options, "node_type", tuple(_NODE_TYPES)) or "*"]:
            if role in schemes:
                raise TorchchatError(
                    f"{schemes[role].linear_key} and {key} cover the same layers. Keep one, or give one "
                    '"node_type": "output" and the other "node_type": "!output".'
                )
            schemes[role] = scheme
    return schemes


def _symmetric_scheme(key: str, options: Mapping[str, Any]) -> Scheme:
    group_size = options.get("groupsize")
    if group_size is not None and (type(group_size) is not int or not 0 <= group_size <= _MAX_GROUP_SIZE):
        raise TorchchatError(
            f"{key}: groupsize must be a whole number from 0 (a scale for each row) to {_MAX_GROUP_SIZE}, "
            f"not {shorten(group_size)}."
        )
    return Scheme(_choice(key, options, "bitwidth", (8, 4)) or 8, group_size or 0, symmetric=True)


def _choice(key: str, options: Mapping[str, Any], option: str, choices: tuple[object, ...]) -> Any:
    """The option's value, or None. Types count, as 8.0 == 8 and True == 1."""
    value = options.get(option)
    if value is not None and not any(type(value) is type(choice) and value == choice for choice in choices):
        listed = ", ".join(map(shorten, choices))
        raise TorchchatError(f"{key}: {option} must be one of {listed}, not {shorten(value)}.")
    return value


def _required(sections: Mapping[str, Any], key: str, option: str) -> str:
    value = sections[key].get(option)
    if not isinstance(value, str):
        raise TorchchatError(f'"{key}" needs a name as its "{option}", as in {{"{option}": "fast"}}.')
    return value


def _unknown(what: str, name: object, valid: Collection[str]) -> TorchchatError:
    nearest = difflib.get_close_matches(str(name).lower()[:80], valid, n=1, cutoff=0.5)
    hint = f' Did you mean "{nearest[0]}"?' if nearest else ""
    return TorchchatError(f"Unknown {what} {shorten(name)}.{hint} Valid: {', '.join(valid)}.")
