"""Replaces a function of torch's with one that may call it."""

from collections.abc import Callable
from typing import Any


def replace(owner: Any, name: str, replacement: Callable[..., Any]) -> Any:
    """`replacement` is given the original first. Returns the original."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))
    return original
