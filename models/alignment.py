"""Rounds sizes and offsets up."""


def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple
