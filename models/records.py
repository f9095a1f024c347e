"""Rebuilds dataclasses from the JSON that `asdict` gave, checking each value against its annotation."""

import reprlib
from dataclasses import is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, cast, get_args, get_origin, get_type_hints


def read_record[Record](cls: type[Record], stored: object) -> Record:
    """Raises `TypeError` for a field that is unknown, missing with no default, or of another type."""
    return cast(Record, _read(cls, stored, cls.__name__))


def _read(annotation: Any, value: Any, path: str) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is Any or (origin is Literal and value in arguments):
        return value
    if annotation in (bool, str, NoneType) and type(value) is annotation:
        return value
    if annotation in (int, float) and type(value) in (int, annotation) and abs(value) < 2**127:
        return annotation(value)
    if origin in (Union, UnionType):
        faults = []
        for choice in arguments:
            try:
                return _read(choice, value, path)
            except TypeError as fault:
                faults.append(fault)
        raise faults[0]
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(_read(arguments[0], item, path) for item in value)
    if isinstance(value, dict):
        if isinstance(annotation, type) and is_dataclass(annotation):
            fields = get_type_hints(annotation)
            return annotation(
                **{key: _read(fields.get(key, Any), item, f"{path}.{key}") for key, item in value.items()}
            )
        if isinstance(origin, type) and issubclass(dict, origin):
            return {key: _read(arguments[1], item, f"{path}.{key}") for key, item in value.items()}
    raise TypeError(f"{path} cannot be {reprlib.repr(value)}")
