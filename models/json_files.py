"""Reads the JSON files of a model folder."""

import json
from pathlib import Path
from typing import Any

from torchchat.models.errors import TorchchatError


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise TorchchatError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_file(path))
    except (ValueError, RecursionError) as error:
        raise TorchchatError(f"{path} is not valid JSON ({error}). Fix it or download it again.") from error
    if not isinstance(content, dict):
        raise TorchchatError(f"{path} must hold a JSON object. Fix it or download it again.")
    return content
