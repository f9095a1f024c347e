"""Checks the values in a recipe's JSON."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torchchat.models.errors import TorchchatError
from torchchat.quantize.recipes.reading import shorten


@dataclass(frozen=True)
class Options:
    """The object under one key. Readers give None for an absent option, and count types: 8.0 is no 8."""

    key: str
    given: Mapping[str, Any]

    @classmethod
    def checked(cls, key: str, given: object, valid: Collection[str]) -> "Options":
        if not isinstance(given, Mapping):
            raise TorchchatError(
                f'"{key}" takes an object of options ({", ".join(valid)}), not {shorten(given)}.'
            )
        for option in given:
            if option not in valid:
                raise unknown(f"{key} option", option, valid)
        return cls(key, given)

    def choice(self, option: str, choices: Collection[object]) -> Any:
        value = self.given.get(option)
        if value is None or any(type(value) is type(choice) and value == choice for choice in choices):
            return value
        raise self._refusal(option, f"one of {', '.join(map(shorten, choices))}")

    def whole_number(self, option: str, least: int, most: int) -> int | None:
        value = self.given.get(option)
        if value is None or (type(value) is int and least <= value <= most):
            return value
        raise self._refusal(option, f"a whole number from {least} to {most}")

    def number(self, option: str, least: float, most: float) -> float | None:
        value = self.given.get(option)
        if value is None or (type(value) in (int, float) and least <= value <= most):
            return value
        raise self._refusal(option, f"a number from {least} to {most}")

    def text(self, option: str) -> str | None:
        value = self.given.get(option)
        if value is None or (isinstance(value, str) and value and value.isprintable()):
            return value
        raise self._refusal(option, "one line of text")

    def name(self, option: str, example: str) -> str:
        if (value := self.text(option)) is None:
            raise TorchchatError(
                f'"{self.key}" needs a name as its "{option}", as in {{"{option}": "{example}"}}.'
            )
        return value

    def _refusal(self, option: str, expected: str) -> TorchchatError:
        return TorchchatError(f"{self.key}: {option} must be {expected}, not {shorten(self.given[option])}.")


def unknown(what: str, name: object, valid: Collection[str]) -> TorchchatError:
    nearest = difflib.get_close_matches(str(name).lower()[:80], valid, n=1, cutoff=0.5)
    hint = f' Did you mean "{nearest[0]}"?' if nearest else ""
    return TorchchatError(f"Unknown {what} {shorten(name)}.{hint} Valid: {', '.join(valid)}.")


def without_absent(options: Mapping[str, Any]) -> dict[str, Any]:
    return {option: value for option, value in options.items() if value is not None}
