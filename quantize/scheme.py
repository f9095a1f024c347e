"""What one key of a recipe asks of a matrix: a stored format, and a method that chooses its values."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from torchchat.quantize.recipes.options import Options, without_absent

Method = Literal["nearest", "search", "gptq"]

_HINTS = ("padding_allowed", "inner_k_tiles")
LINEAR_OPTIONS = {
    "linear:int8": ("groupsize", "bitwidth", "method"),
    "linear:int4": ("groupsize", "method", *_HINTS),
    "linear:fp8": (),
    "linear:a8w8": ("groupsize", "method"),
    "linear:a8w4dq": ("groupsize", "method"),
    "linear:hqq": ("groupsize",),
    "linear:int4-gptq": ("groupsize", *_HINTS),
}
EMBEDDING_OPTIONS = ("bitwidth", "groupsize", "packed")
_IMPLIED_METHODS: dict[str, Method] = {
    "linear:hqq": "search",
    "linear:int4-gptq": "gptq",
    "embedding": "nearest",
}
_MAX_GROUP_SIZE = 65536


@dataclass(frozen=True)
class Scheme:
    """Equal schemes store alike, and share compiled code: the method is no part of equality or `repr`."""

    bits: int
    group_size: int | None  # 0: a scale for each row. None: chosen to suit the model.
    symmetric: bool
    int8_activations: bool = False  # rounded, with a scale for each token
    floating: bool = False  # e4m3
    asked_method: Method | None = field(default=None, compare=False, repr=False)

    @property
    def method(self) -> Method:
        """A search gains little where one scale serves a whole row."""
        return self.asked_method or ("nearest" if self.group_size == 0 else "search")

    @property
    def linear_key(self) -> str:
        if self.floating:
            return "linear:fp8"
        if self.int8_activations:
            return "linear:a8w8" if self.bits == 8 else "linear:a8w4dq"
        return "linear:int8" if self.symmetric else "linear:int4"

    def linear_options(self) -> dict[str, Any]:
        options = {"bitwidth": self.bits, "groupsize": self.group_size, "method": self.asked_method}
        return without_absent({name: options.get(name) for name in LINEAR_OPTIONS[self.linear_key]})


def parse_scheme(options: Options) -> Scheme:
    key = options.key
    for hint in "packed", "padding_allowed":
        options.choice(hint, (True, False, "True", "False", "true", "false"))
    options.choice("inner_k_tiles", (2, 4, 8))
    method = _IMPLIED_METHODS.get(key) or options.choice("method", get_args(Method))
    if key == "linear:fp8":
        return Scheme(8, 0, symmetric=True, floating=True)
    if key in ("linear:int4", "linear:hqq", "linear:int4-gptq"):
        return Scheme(4, options.choice("groupsize", (32, 64, 128, 256)), False, asked_method=method)
    bits, usual_size = (4, 256) if key == "linear:a8w4dq" else (options.choice("bitwidth", (8, 4)) or 8, 0)
    group_size = options.whole_number("groupsize", 0, _MAX_GROUP_SIZE) or 0
    group_size = group_size if "groupsize" in options.given else usual_size
    return Scheme(bits, group_size, True, key.startswith("linear:a8"), asked_method=method)
