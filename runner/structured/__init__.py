"""Output of a set form, enforced by llguidance: JSON that fits a schema, and calls of tools."""

from torchchat.runner.structured.schemas import json_object_constraint, json_schema_constraint

__all__ = ["json_object_constraint", "json_schema_constraint"]
