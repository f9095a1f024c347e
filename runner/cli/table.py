"""Aligned columns in plain text, the same in a terminal and in a pipe."""

from collections.abc import Sequence
from itertools import zip_longest


def format_table(rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """The first `text_columns` are aligned left, and the figures after them right."""
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    return "\n".join(
        "  ".join(
            cell.ljust(widths[index]) if index < text_columns else cell.rjust(widths[index])
            for index, cell in enumerate(row)
        ).rstrip()
        for row in rows
    )
