"""JSON schemas as grammars."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torchchat.runner.engine import Constraint, Engine
from torchchat.runner.structured.grammar import GrammarError, compile_grammars

Schema = Mapping[str, Any]

ANY_OBJECT: Schema = {"type": "object"}
MAX_SCHEMA_DEPTH = 32  # of its JSON's objects and arrays
MAX_SCHEMA_BYTES = 64 * 1024

# One space at most, after a comma or a colon: a model that likes whitespace cannot run on in it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_BEST_EFFORT = {"lenient": True, "coerce_one_of": True}
_NAMED_SCHEMAS = ("properties", "$defs", "definitions")
_INNER_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf")
_SHAPING = {"type", "properties", "items", "prefixItems", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}
_OPEN = {"additionalProperties", "patternProperties", "minProperties"}


def json_schema_constraint(engine: Engine, schema: Schema) -> Callable[[], Constraint]:
    """The factory for `Request.constraint`. Refuses a schema that cannot be enforced in full."""
    return compile_grammars(engine, [f"start: {json_rule(schema)}"])


def json_rule(schema: Schema, strict: bool = True) -> str:
    """A Lark rule's body. Unless `strict`, keywords that llguidance lacks are passed over."""
    if not isinstance(schema, Mapping):
        raise GrammarError('A JSON schema must be an object, such as {"type": "object"}.')
    if nests_past(schema, MAX_SCHEMA_DEPTH):
        raise GrammarError(f"The JSON schema nests deeper than {MAX_SCHEMA_DEPTH} levels. Flatten it.")
    try:
        text = json.dumps(dict(schema), allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise GrammarError(f"The JSON schema is not JSON ({error}). Correct it.") from error
    if len(text) > MAX_SCHEMA_BYTES:
        raise GrammarError(f"The JSON schema has {len(text)} bytes, past {MAX_SCHEMA_BYTES}. Shorten it.")
    if schema and not schema.keys() & _SHAPING:  # unknown keywords are passed over, so any value would fit
        raise GrammarError(
            'The JSON schema has no "type". Give the schema itself, not an example or a wrapper around it, '
            "or {} for any value."
        )
    copy = json.loads(text)
    _close_objects(copy)
    return f"%json {json.dumps(copy | {'x-guidance': _LAYOUT if strict else _LAYOUT | _BEST_EFFORT})}"


def nests_past(value: object, depth: int) -> bool:
    """Whether JSON has more than `depth` levels of objects and arrays."""
    level: list[Any] = [value] if isinstance(value, dict | list) else []
    for _ in range(depth):
        items = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in items if isinstance(item, dict | list)]
    return bool(level)


def _close_objects(schema: dict[str, Any]) -> None:
    """An object that lists its properties gets no others unless it says so: a model would invent them."""
    nodes = list(_walk(schema))
    objects = [node for node in nodes if isinstance(node.get("properties"), dict)]
    # Where several schemas describe one object, each must admit the properties of the others.
    if any("allOf" in node for node in nodes):
        return
    if any(node.keys() & {"$ref", "anyOf", "oneOf"} for node in objects):
        return
    for node in objects:
        names, required = list(node["properties"]), node.get("required", [])
        if not node.keys() & _OPEN and isinstance(required, list) and all(each in names for each in required):
            node["additionalProperties"] = False


def _walk(schema: object) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for each in schema:
            yield from _walk(each)
    elif isinstance(schema, dict):
        yield schema
        yield from _walk([schema.get(keyword) for keyword in _INNER_SCHEMAS])
        for keyword in _NAMED_SCHEMAS:
            if isinstance(named := schema.get(keyword), dict):
                yield from _walk(list(named.values()))
