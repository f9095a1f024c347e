"""Reads `--prompt-file` and `--schema`."""

import json
from pathlib import Path
from typing import Any

from torchchat.models.errors import TorchchatError
from torchchat.models.json_files import read_json_object
from torchchat.models.machine.resources import format_bytes

_MAX_CHARACTERS = 4_000_000  # about a million tokens


def read_prompt(name: str, noun: str = "prompt") -> str:
    """The text as it is, but for a byte order mark and Windows line ends."""
    source, subject = (0, f"The {noun} on stdin") if name == "-" else (Path(name), f"The {noun} file {name}")
    try:
        with open(source, encoding="utf-8-sig", closefd=name != "-") as file:
            text = file.read(_MAX_CHARACTERS + 1)
    except OSError as error:
        raise TorchchatError(f"{subject} cannot be read: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise TorchchatError(f"{subject} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    if len(text) > _MAX_CHARACTERS:
        raise TorchchatError(f"{subject} is larger than {format_bytes(_MAX_CHARACTERS)}. Shorten it.")
    if "\0" in text:
        raise TorchchatError(f"{subject} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text


def read_schema(spec: str) -> dict[str, Any]:
    """JSON text, or a file of it."""
    if not spec.lstrip().startswith(("{", "'")):
        return read_json_object(Path(spec).expanduser())
    try:
        schema: dict[str, Any] = json.loads(spec)
    except (ValueError, RecursionError) as error:
        raise TorchchatError(
            f"--schema arrived as `{spec[:200]}`, which is not valid JSON ({error}). "
            """JSON needs double quotes: put single ones around it all, as in '{"type": "object"}'."""
        ) from None
    return schema
