"""Output that must fit a grammar: JSON Schemas and tool calls."""
