"""Output of a set form, enforced by llguidance: JSON that fits a schema, and calls of tools."""
