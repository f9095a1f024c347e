"""A stored matrix as the arguments that every product kernel takes."""

from typing import Any

from torchchat.models.matrix import Matrix
from torchchat.quantize.formats import FloatMatrix, IntegerMatrix
from torchchat.quantize.formats.float8 import Float8Matrix


def stored_arguments(matrix: Matrix) -> dict[str, Any]:
    """A tensor that the format lacks is stood in for by another, which the kernel does not read."""
    shape = {"ROWS": matrix.rows, "COLUMNS": matrix.columns}
    if isinstance(matrix, FloatMatrix):
        tensors = dict.fromkeys(("words", "scales", "zeros"), matrix.values)
        return (
            tensors
            | shape
            | {"PADDED": matrix.columns, "BITS": 16, "GROUP": matrix.columns, "ASYMMETRIC": False}
        )
    if isinstance(matrix, Float8Matrix):
        return shape | {
            "words": matrix.words,
            "scales": matrix.scales,
            "zeros": matrix.scales,
            "PADDED": matrix.padded_columns,
            "BITS": 8,
            "GROUP": matrix.padded_columns,
            "ASYMMETRIC": False,
            "FLOAT8": True,  # for this format alone, so that a kernel which cannot read it refuses it
        }
    assert isinstance(matrix, IntegerMatrix)
    return shape | {
        "words": matrix.words,
        "scales": matrix.scales,
        "zeros": matrix.scales if matrix.zeros is None else matrix.zeros,
        "PADDED": matrix.padded_columns,
        "BITS": matrix.packing.bits,
        "GROUP": matrix.group_size,
        "ASYMMETRIC": matrix.zeros is not None,
    }
