"""Typed access to a JSON object that anyone may have written."""

import reprlib
from collections.abc import Mapping
from typing import Any

from torchchat.models.errors import TorchchatError

_SMALLEST, _LARGEST = 1e-30, 1e30  # Numbers end up in fp32.


class Settings:
    """A null counts as absent. A setting with neither a value nor a default is an error."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.prefix = prefix  # the path to this object, for messages

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def count(self, key: str, default: int | None = None, least: int = 1, limit: int = 2**31 - 1) -> int:
        value = self._value(key, default)
        if type(value) is not int or not least <= value <= limit:
            raise self.wrong(key, f"a whole number from {least} to {limit}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._value(key, default)
        if not _is_positive(value):
            raise self.wrong(key, "a positive number")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if key in self else None

    def numbers(self, key: str, length: int) -> tuple[float, ...]:
        values = self._value(key, None)
        if not isinstance(values, list) or len(values) != length or not all(map(_is_positive, values)):
            raise self.wrong(key, f"a list of {length} positive numbers")
        return tuple(map(float, values))

    def switch(self, key: str, default: bool = False) -> bool:
        value = self._value(key, default)
        if not isinstance(value, bool):
            raise self.wrong(key, "true or false")
        return value

    def layers_marked(self, key: str, layers: int, mark: object, other: object) -> tuple[int, ...]:
        """The layers whose entry is `mark`, in a list where the others' is `other`."""
        values = self._value(key, None)
        if (
            not isinstance(values, list)
            or len(values) < layers
            or any(v not in (mark, other) for v in values)
        ):
            raise self.wrong(key, f"a list with {mark!r} or {other!r} for each of {layers} layers")
        return tuple(layer for layer in range(layers) if values[layer] == mark)

    def section(self, key: str) -> "Settings":
        value = self._value(key, {})
        if not isinstance(value, Mapping):
            raise self.wrong(key, "an object")
        return Settings(value, f"{self.prefix}{key}.")

    def wrong(self, key: str, expected: str) -> TorchchatError:
        return TorchchatError(
            f"{self.prefix}{key} must be {expected}, not {reprlib.repr(self.values.get(key))}."
        )

    def unsupported(self, key: str, remedy: str) -> TorchchatError:
        return TorchchatError(
            f"{self.prefix}{key} = {reprlib.repr(self.values[key])} is not supported. {remedy}"
        )

    def _value(self, key: str, default: object) -> Any:
        value = self.values.get(key, default)
        if value is None:
            raise TorchchatError(f"{self.prefix}{key} is missing. Add it.")
        return value


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and _SMALLEST <= value <= _LARGEST
