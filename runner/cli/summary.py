"""A model's description, in words and as a table of sizes."""

from torchchat.models.description import Description
from torchchat.models.machine.resources import format_bytes
from torchchat.runner.cli.table import format_table

RANDOM_WEIGHTS = "The weights are random: speeds are real, and text is noise."


def format_sizes(model: Description) -> str:
    def row(part: str, form: str, tensors: int, before: int, after: int) -> tuple[str, ...]:
        return part, form, str(tensors), format_bytes(before), format_bytes(after)

    groups = model.stored
    tensors, before = sum(g.tensors for g in groups), sum(g.unquantized_bytes for g in groups)
    rows = [
        ("Part", "Format", "Tensors", "Before", "After"),
        *(row(g.role, g.format, g.tensors, g.unquantized_bytes, g.stored_bytes) for g in groups),
        row("Weights", "", tensors, before, model.weight_bytes),
        ("Cache", f"{model.context_length} tokens", "", "", format_bytes(model.cache_bytes)),
    ]
    return format_table(rows, text_columns=2)
