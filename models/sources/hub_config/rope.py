"""Reads a config's RoPE. transformers 4 wrote rope_scaling beside rope_theta; 5 writes rope_parameters."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torchchat.models.config import (
    LinearRopeScaling,
    Llama3RopeScaling,
    LongRopeScaling,
    RopeScaling,
    YarnRopeScaling,
)
from torchchat.models.errors import TorchchatError
from torchchat.models.sources.families import Family
from torchchat.models.sources.hub_config.settings import Settings

_ORIGINAL = "original_max_position_embeddings"


class RopeSettings(NamedTuple):
    base: float
    scaling: RopeScaling | None
    sliding_base: float | None


class _Sizes(NamedTuple):
    head_dim: int
    context: int
    original_context: int


def read_rope(settings: Settings, family: Family, head_dim: int, context_length: int) -> RopeSettings:
    rope = settings.section("rope_parameters")
    sliding_base = None
    if "rope_local_base_freq" in family.defaults:  # Here rope_parameters holds a RoPE for each type of layer.
        _refuse_others(rope, {"full_attention", "sliding_attention"}, "beside those of the layer types")
        sliding, rope = rope.section("sliding_attention"), rope.section("full_attention")
        _kind(sliding, family, ("default",))
        sliding_base = _base(sliding, settings.number("rope_local_base_freq"))
    base = _base(rope, settings.number("rope_theta", 10000.0))
    if settings.section("rope_scaling").values:
        rope = settings.section("rope_scaling")
        base = _base(rope, base)

    read, _ = _KINDS[_kind(rope, family, tuple(_KINDS))]
    original = (settings if _ORIGINAL in settings else rope).count(_ORIGINAL, context_length)
    return RopeSettings(base, read(rope, _Sizes(head_dim, context_length, max(original, 2))), sliding_base)


def _base(rope: Settings, default: float) -> float:
    base = rope.number("rope_theta", default)
    if base <= 1:
        raise TorchchatError(f"RoPE's base, rope_theta, must be greater than 1, not {base}.")
    return base


def _kind(rope: Settings, family: Family, supported: tuple[str, ...]) -> str:
    key = "rope_type" if "rope_type" in rope else "type"
    spelling = str(rope.values.get(key, "default"))
    kind = family.rope_aliases.get(spelling, spelling)
    if kind not in supported:
        raise rope.unsupported(key, f"Supported RoPE types: {', '.join(supported)}.")
    if rope.values.get("partial_rotary_factor", 1) != 1:
        raise rope.unsupported("partial_rotary_factor", "Use a model that rotates whole heads.")
    common = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
    _refuse_others(rope, common | _KINDS[kind][1], f"for the RoPE type {kind!r}")
    return kind


def _refuse_others(rope: Settings, known: set[str], where: str) -> None:
    if unknown := set(rope.values) - known:
        raise TorchchatError(f"{rope.prefix}{min(unknown)} is not supported {where}. Use a model without it.")


def _llama3(rope: Settings, sizes: _Sizes) -> RopeScaling:
    factor, low, high = map(rope.number, ("factor", "low_freq_factor", "high_freq_factor"))
    if high <= low:
        raise rope.wrong("high_freq_factor", "greater than low_freq_factor")
    return Llama3RopeScaling(factor, low, high, sizes.original_context)


def _yarn(rope: Settings, sizes: _Sizes) -> RopeScaling:
    factor = rope.number("factor", sizes.context / sizes.original_context)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    attention_factor = gain(1)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        attention_factor = gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim"))
    return YarnRopeScaling(
        factor,
        sizes.original_context,
        rope.number("attention_factor", attention_factor),
        rope.number("beta_fast", YarnRopeScaling.beta_fast),
        rope.number("beta_slow", YarnRopeScaling.beta_slow),
        rope.switch("truncate", YarnRopeScaling.truncate),
    )


def _longrope(rope: Settings, sizes: _Sizes) -> RopeScaling:
    factor = rope.number("factor", sizes.context / sizes.original_context)
    attention_factor = math.sqrt(1 + math.log(max(factor, 1), sizes.original_context))
    return LongRopeScaling(
        rope.numbers("short_factor", sizes.head_dim // 2),
        rope.numbers("long_factor", sizes.head_dim // 2),
        sizes.original_context,
        rope.number("attention_factor", attention_factor),
    )


_EXTENDING = {"factor", "attention_factor", _ORIGINAL}
# Each type's reader, and the keys that it takes. YaRN's `finetuned` is a note that changes nothing.
_KINDS: dict[str, tuple[Callable[[Settings, _Sizes], RopeScaling | None], set[str]]] = {
    "default": (lambda rope, sizes: None, {_ORIGINAL}),
    "linear": (lambda rope, sizes: LinearRopeScaling(rope.number("factor")), {"factor"}),
    "llama3": (_llama3, {"factor", "low_freq_factor", "high_freq_factor", _ORIGINAL}),
    "yarn": (
        _yarn,
        _EXTENDING | {"beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "finetuned"},
    ),
    "longrope": (_longrope, _EXTENDING | {"short_factor", "long_factor"}),
}
