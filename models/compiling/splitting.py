"""Cuts a size into equal parts, in code that is traced."""


def equal_parts(size: int, most: int) -> int:
    """`math.gcd`, which Dynamo cannot trace on Python 3.15, for a `most` that is a power of two."""
    return min(size & -size, most)
