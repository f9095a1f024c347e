"""Finds and decodes the JSON that `--quantize` names: text, a file, or a shipped recipe."""

import json
from pathlib import Path
from typing import Any

from torchchat.models.errors import TorchchatError

_SHIPPED = Path(__file__).parent
_MAX_BYTES = 65536
_EXAMPLE = """--quantize '{"linear:int4": {"groupsize": 32}}'"""


def read_recipe_json(spec: str | Path) -> dict[str, Any]:
    # cmd.exe leaves single quotes in place, so those too mark text and not a file's name.
    if isinstance(spec, str) and spec.lstrip()[:1] in ("{", "[", "'", '"', ""):
        remedy = f"JSON needs double quotes. Put single ones around it all, for the shell, as in {_EXAMPLE}"
        return _decode(spec, f"The recipe arrived as `{spec[:200]}`, which", remedy)
    return _decode(_read(Path(spec)), f"The recipe {spec}", f"A recipe looks like {_EXAMPLE}")


def shorten(value: object) -> str:
    """A value as it is quoted in a message."""
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    text = json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."


def _read(path: Path) -> bytes:
    shipped = {file.stem: file for file in sorted(_SHIPPED.glob("*.json"))}
    name = (
        str(path).removeprefix("torchchat/quant_config/").removesuffix(".json")
    )  # pytorch/torchchat's folder
    try:
        if name in shipped and not path.is_file():
            path = shipped[name]
        with path.expanduser().open("rb") as file:
            return file.read(_MAX_BYTES + 1)
    except FileNotFoundError:
        raise TorchchatError(
            f"The recipe file {path} is missing. Give a file, a shipped recipe ({', '.join(shipped)}), "
            f"or JSON in single quotes, as in {_EXAMPLE}"
        ) from None
    except (OSError, ValueError, RuntimeError) as error:
        raise TorchchatError(
            f"Cannot read the recipe file {shorten(str(path))}: {str(error)[:200]}."
        ) from error


def _decode(content: str | bytes, subject: str, remedy: str) -> dict[str, Any]:
    if len(content) > _MAX_BYTES:
        raise TorchchatError(f"{subject} is larger than a recipe can be ({_MAX_BYTES} bytes). {remedy}")
    try:
        recipe = json.loads(content, object_pairs_hook=_without_duplicates)
    except RecursionError:
        raise TorchchatError(f"{subject} is nested too deeply. {remedy}") from None
    except ValueError as error:
        raise TorchchatError(f"{subject} is not valid JSON ({error}). {remedy}") from None
    if not isinstance(recipe, dict):
        raise TorchchatError(f"{subject} is not a JSON object. {remedy}")
    return recipe


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise TorchchatError(f"The recipe gives {shorten(key)} twice. Keep one.")
        content[key] = value
    return content
